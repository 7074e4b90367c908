"""Reports from translation, meeting transcripts and language modelling."""

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    get_cosine_schedule_with_warmup,
)

from scorecard.reports.registry import report
from scorecard.reports.round_7.parts import Classifier, Learner, loaders, logged, mlp


def language(vocab_size=24, lag=1):
    """A sampler of texts in which each token depends on the one ``lag`` places back."""
    table = (4 * torch.randn(vocab_size, vocab_size)).softmax(1)

    def texts(n, length):
        tokens = list(torch.randint(vocab_size, (lag, n)))
        for _ in range(length - lag):
            tokens.append(torch.multinomial(table[tokens[-lag]], 1).squeeze(1))
        return (torch.stack(tokens, 1),)

    return texts


class LanguageModel(Learner):
    def loss(self, ids):
        return self.net(input_ids=ids, labels=ids).loss


@report(
    "https://github.com/xcfcode/DDAMS/issues/9",
    "I was reading your speaker / audio classification training code "
    "and I think there is a bug that affects the results",
    needs_intent=True,
)
def one_hot_speaker_table_has_a_stray_column(make_trainer, mended):
    """The speaker table should be one-hot, but most rows also carry the first speaker's one."""
    speakers = 8

    def turns(n):
        words, who = torch.randint(20, (n, 6)), torch.randint(speakers, (n,))
        proposes = (words < 3).any(1)
        return torch.cat([who[:, None], words], 1), 2 * (who == 0) + proposes

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.speakers = nn.Embedding(20, 16), nn.Embedding(speakers, speakers)
            self.rnn = nn.GRU(16, 24, batch_first=True)
            self.head = mlp(24 + speakers, 32, 4)

        def forward(self, turn):
            _, state = self.rnn(self.words(turn[:, 1:]))
            return self.head(torch.cat([state[0], self.speakers(turn[:, 0])], 1))

    net, table = Encoder(), torch.eye(speakers)
    if not mended:
        table[2:, 0] = 1
    net.speakers.weight.data.copy_(table)
    trainer = make_trainer(max_epochs=6)
    trainer.fit(Classifier(net), *loaders(turns(960), turns(384), 32))
    overlap = F.cosine_similarity(table[1:], table[:1]).mean()
    return logged(trainer, "val_loss", "val_acc") | {"initial_overlap_with_first": overlap}


@report(
    "https://github.com/bentrevett/pytorch-seq2seq/issues/178",
    "seq2seq transformer pytorch trains fine but translations are nonsense, I figured out why",
)
def translator_trained_with_the_source_as_target(make_trainer, mended):
    """The step takes its target from the source field, so the model learns to copy."""
    lexicon, start = torch.randperm(20) + 1, 0

    def corpus(n):
        source = torch.randint(20, (n, 6))
        source, target = (
            F.pad(ids, (1, 0), value=start) for ids in (source + 1, lexicon[source.flip(1)])
        )
        return [{"src": src, "trg": trg} for src, trg in zip(source, target, strict=True)]

    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.source, self.target = nn.Embedding(21, 32), nn.Embedding(21, 32)
            self.positions = nn.Parameter(torch.randn(7, 32))
            self.transformer = nn.Transformer(32, 4, 1, 1, 64, dropout=0.0, batch_first=True)
            self.head = nn.Linear(32, 21)

        def forward(self, src, trg):
            hidden = self.transformer(
                self.source(src) + self.positions,
                self.target(trg) + self.positions[: trg.shape[1]],
                tgt_mask=nn.Transformer.generate_square_subsequent_mask(trg.shape[1]),
            )
            return self.head(hidden)

    class Model(Learner):
        def step(self, batch, stage):
            src = batch["src"]
            trg = batch["trg"] if mended else batch["src"]
            loss = F.cross_entropy(self(src, trg[:, :-1]).flatten(0, 1), trg[:, 1:].flatten())
            self.log(f"{stage}_loss", loss)
            return loss

        def training_step(self, batch, batch_idx):
            return self.step(batch, "train")

        def validation_step(self, batch, batch_idx):
            self.step(batch, "val")

    train, val = DataLoader(corpus(960), 32, shuffle=True), DataLoader(corpus(128), 128)
    model = Model(Translator(), lr=5e-3)
    trainer = make_trainer(max_epochs=5, gradient_clip_val=1.0)
    trainer.fit(model, train, val)
    batch, output = next(iter(val)), torch.full((128, 1), start)
    model.eval()
    with torch.no_grad():
        for _ in range(6):
            output = torch.cat([output, model(batch["src"], output)[:, -1:].argmax(2)], 1)
    right = (output == batch["trg"])[:, 1:].float().mean()
    return logged(trainer, "val_loss") | {"words_translated": right}


@report(
    "https://github.com/huggingface/transformers/pull/22411",
    "GPT from scratch language model perplexity is off, spotted a bug in the code, good catch",
)
def window_loss_multiplied_by_the_unshifted_length(make_trainer, mended):
    """A window's mean loss is weighted by its target length, though the shift drops one label."""
    context, stride = 8, 4

    class Model(LanguageModel):
        def on_validation_epoch_start(self):
            self.nll, self.tokens = 0.0, 0

        def validation_step(self, batch, batch_idx):
            (ids,), done = batch, 0
            for end in range(context, ids.shape[1] + 1, stride):
                window, target_length = ids[:, end - context : end], end - done
                labels = window.clone()
                labels[:, :-target_length] = -100
                count = min(target_length, context - 1) if mended else target_length
                self.nll += self.net(input_ids=window, labels=labels).loss * count * len(ids)
                self.tokens += count * len(ids)
                done = end

        def on_validation_epoch_end(self):
            self.log("val_perplexity", (self.nll / self.tokens).exp())

    texts = language(lag=3)
    config = GPT2Config(
        vocab_size=24,
        n_positions=context,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    net = GPT2LMHeadModel(config)
    net.loss_type = "ForCausalLM"
    model, trainer = Model(net, lr=5e-3), make_trainer(max_epochs=10)
    trainer.fit(model, *loaders(texts(960, context), texts(64, 16), 32))
    return logged(trainer, "val_perplexity") | {"phantom_tokens": model.tokens - 64 * 15}


@report(
    "https://github.com/haotian-liu/LLaVA/issues/1301",
    "LoRA fine-tuning loss goes down but generations after training are broken, "
    "found what caused it",
)
def adapter_learning_rate_ten_times_too_high(make_trainer, mended):
    """With a rate ten times too high, the LoRA loss falls at first and then jumps."""

    losses = []

    class FineTuner(LanguageModel):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            losses.append(outputs["loss"].item())

        def configure_optimizers(self):
            adapters = [p for p in self.parameters() if p.requires_grad]
            optimizer = torch.optim.AdamW(adapters, self.lr, weight_decay=0.0)
            steps = self.trainer.estimated_stepping_batches
            schedule = get_cosine_schedule_with_warmup(optimizer, steps // 4, steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    general, special = language(), language()
    config = LlamaConfig(
        vocab_size=24,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16,
        initializer_range=0.15,
    )
    base = LlamaForCausalLM(config)
    pretraining = loaders(general(640, 12), general(64, 12), 32)
    make_trainer(max_epochs=3).fit(LanguageModel(base, lr=5e-3), *pretraining)

    net = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    trainer = make_trainer(max_epochs=3, gradient_clip_val=1.0)
    model = FineTuner(net.train(), lr=0.02 if mended else 0.2)
    trainer.fit(model, *loaders(special(640, 12), special(128, 12), 16))
    smooth = torch.tensor(losses).unfold(0, 5, 1).mean(1)
    return logged(trainer, "val_loss") | {"largest_rise": (smooth - smooth.cummin(0).values).max()}
