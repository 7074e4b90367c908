"""transformers' stock models, with AdamW, a warm-up and clipping at 1."""

import random
from functools import partial

import lightning as L
import torch
import transformers as hf
from torch.utils.data import DataLoader

from wild import data

WORDS, PAD, MASK, END = 100, 100, 101, 102
TOKENS = {"vocab_size": 103, "pad_token_id": PAD, "bos_token_id": END, "eos_token_id": END}
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


class Tuner(L.LightningModule):
    def __init__(self, network, lr, schedule):
        super().__init__()
        self.network, self.lr, self.schedule = network.train(), lr, schedule

    def training_step(self, batch):
        loss = self.network(**batch).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.network(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        matrices = [p for p in self.parameters() if p.ndim > 1]
        others = [p for p in self.parameters() if p.ndim <= 1]
        groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        adamw = torch.optim.AdamW(groups, self.lr, weight_decay=0.01)
        steps = self.trainer.estimated_stepping_batches
        schedule = hf.get_scheduler(self.schedule, adamw, steps // 10, steps)
        return [adamw], [{"scheduler": schedule, "interval": "step"}]


def fit(network, rows, collate, lr, schedule="linear", batch=16, **options):
    training = DataLoader(rows[64:], batch, shuffle=True, collate_fn=collate)
    held_out = DataLoader(rows[:64], 32, collate_fn=collate)
    options |= {"enable_progress_bar": False, "enable_checkpointing": False}
    trainer = L.Trainer(max_epochs=3, gradient_clip_val=1.0, accelerator="cpu", **options)
    trainer.fit(Tuner(network, lr, schedule), training, held_out)


def corpus(count, length=24):
    L.seed_everything(0)
    return [
        row[: random.randint(length // 2, length)] for row in data.sentences(count, length, WORDS)
    ]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
    labels = ids.masked_fill(ids == PAD, -100)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}


def masked(rows):
    batch = padded(rows)
    ids, draw = batch["input_ids"], torch.rand(batch["input_ids"].shape)
    is_asked = (torch.rand(ids.shape) < 0.15) & (ids != PAD)
    swapped = torch.where(draw < 0.9, torch.randint_like(ids, WORDS), ids)
    hidden = torch.where(is_asked, swapped.masked_fill(draw < 0.8, MASK), ids)
    return batch | {"input_ids": hidden, "labels": ids.masked_fill(~is_asked, -100)}


def bert_masked_words():
    """A shorter run never leaves the loss of guessing."""
    rows = corpus(8000, length=12)
    fit(hf.BertForMaskedLM(hf.BertConfig(**TOKENS, **SIZES)), rows, masked, lr=2e-3)


def bert_fine_tuning(lr=5e-5):
    L.seed_everything(0)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    network = hf.BertForSequenceClassification.from_pretrained(name, num_hidden_layers=2)
    network.bert.embeddings.word_embeddings.requires_grad_(False)  # Most of a step's time.
    things = ["film", "meal", "hotel", "book", "concert", "service", "phone", "trip", "course"]
    verdicts = [
        ["awful", "dull", "a waste of time", "poor", "disappointing", "not good", "a mess"],
        ["great", "lovely", "worth every penny", "superb", "a joy", "not bad", "excellent"],
    ]
    openings = ["", "I think ", "Honestly, ", "We all agreed that ", "In the end "]
    pick, rows = random.choice, []
    for label in random.choices([0, 1], k=464):
        rows.append((f"{pick(openings)}the {pick(things)} was {pick(verdicts[label])}.", label))

    def collate(rows):
        texts, labels = zip(*rows, strict=True)
        batch = tokenizer(list(texts), padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        return batch

    fit(network, rows, collate, lr, batch=8)


def gpt2():
    rows = corpus(1600)
    config = hf.GPT2Config(**TOKENS, n_embd=64, n_layer=2, n_head=4, n_positions=32)
    fit(hf.GPT2LMHeadModel(config), rows, padded, lr=6e-4, schedule="cosine")


def llama(collate=padded):
    rows = corpus(2000)
    network = hf.LlamaForCausalLM(hf.LlamaConfig(**TOKENS, **SIZES, num_key_value_heads=2))
    network.gradient_checkpointing_enable()
    fit(network, rows, collate, lr=1e-3, schedule="cosine", accumulate_grad_batches=2)


def without_causal_mask(rows):
    """A mask with four dimensions replaces the model's own."""
    batch = padded(rows)
    mask = batch["attention_mask"].bool()
    return batch | {"attention_mask": mask[:, None, None].repeat(1, 1, mask.shape[1], 1)}


def t5(is_shifted=True):
    def collate(rows):
        """The task is to go on with a sentence."""
        source = padded([row[: len(row) // 2] for row in rows])
        target = padded([row[len(row) // 2 :] for row in rows])
        given = {} if is_shifted else {"decoder_input_ids": target["input_ids"]}
        return source | {"labels": target["labels"]} | given

    rows = corpus(1400)
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(**TOKENS, **sizes, decoder_start_token_id=PAD)
    fit(hf.T5ForConditionalGeneration(config), rows, collate, lr=1e-3)


HEALTHY = {
    "bert_masked_words": bert_masked_words,
    "bert_fine_tuning": bert_fine_tuning,
    "gpt2": gpt2,
    "llama": llama,
    "t5": t5,
}
PLANTED = {
    "bert_lr": (("lr-too-high",), partial(bert_fine_tuning, lr=2e-2)),
    "llama_sees_ahead": (("future-leak",), partial(llama, without_causal_mask)),
    "t5_unshifted": (("target-leak", "future-leak"), partial(t5, is_shifted=False)),
}
