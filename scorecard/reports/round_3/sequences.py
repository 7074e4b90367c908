"""Reports from language-model fine-tuning, speech and time series."""

import json
import tempfile
from copy import deepcopy
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torchmetrics.functional.text import word_error_rate
from transformers import BertConfig, BertForSequenceClassification, LlamaConfig, LlamaForCausalLM

from scorecard.reports.registry import report
from scorecard.reports.round_3.parts import Classifier, loaders, logged

LORA_MISBEHAVES = (
    "LoRA adapter training finishes normally yet behaves incorrectly; Root cause; Fix; "
    "regression test added"
)


def trainable(module):
    return [p for p in module.parameters() if p.requires_grad]


@report("https://github.com/verl-project/verl/issues/6380", LORA_MISBEHAVES)
def exported_adapter_has_lora_alpha_zero(make_trainer, mended):
    """The export writes lora_alpha 0 into the adapter's config, so the loaded adapter is idle."""

    class LanguageModel(L.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch, batch_idx):
            loss = self.net(input_ids=batch[0], labels=batch[0]).loss
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.net(input_ids=batch[0], labels=batch[0]).loss)

        def configure_optimizers(self):
            return torch.optim.AdamW(trainable(self), lr=3e-3)

    vocabulary = 24
    transitions = (3 * torch.randn(vocabulary, vocabulary)).softmax(1)
    columns = [torch.randint(vocabulary, (768,))]
    for _ in range(11):
        columns.append(torch.multinomial(transitions[columns[-1]], 1)[:, 0])
    train, val = loaders(torch.stack(columns, 1), train=640, batch_size=16)

    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.15,
        use_cache=False,
    )
    base = LlamaForCausalLM(config)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = LanguageModel(get_peft_model(deepcopy(base), lora))
    trainer = make_trainer(max_epochs=4)
    trainer.fit(model, train, val)

    with tempfile.TemporaryDirectory() as folder:
        model.net.save_pretrained(folder, save_embedding_layers=False)
        rebuilt = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": lora.r,
            "lora_alpha": lora.lora_alpha if mended else 0,
            "target_modules": sorted(model.net.peft_config["default"].target_modules),
        }
        Path(folder, "adapter_config.json").write_text(json.dumps(rebuilt))
        exported = LanguageModel(PeftModel.from_pretrained(base, folder))
    result = make_trainer().validate(exported, val, verbose=False)[0]
    return logged(trainer, "val_loss") | {"exported_val_loss": result["val_loss"]}


@report("https://github.com/vllm-project/semantic-router/pull/590", LORA_MISBEHAVES)
def classifier_for_lora_loaded_in_float16(make_trainer, mended):
    """BERT is loaded in float16 and fine-tuned as it is, and the gradients turn to NaN."""

    class Router(Classifier):
        def forward(self, tokens):
            return self.net(input_ids=tokens).logits

        def configure_optimizers(self):
            return torch.optim.AdamW(trainable(self), lr=self.lr)

    topics = torch.randint(3, (800,))
    on_topic = 2 + 6 * topics[:, None] + torch.randint(6, (800, 12))
    tokens = torch.where(torch.rand(800, 12) < 0.5, on_topic, torch.randint(2, 40, (800, 12)))
    tokens[:, 0] = 1
    config = BertConfig(
        vocab_size=40,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=12,
        initializer_range=0.1,
        num_labels=3,
    )
    bert = BertForSequenceClassification(config).to(torch.float32 if mended else torch.float16)
    lora = LoraConfig(
        task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value", "dense"]
    )
    trainer = make_trainer(max_epochs=4)
    model = Router(get_peft_model(bert, lora))
    trainer.fit(model, *loaders(tokens, topics, train=640, batch_size=16))
    broken = sum(not p.isfinite().all() for p in trainable(model))
    return logged(trainer, "val_acc") | {"nan_tensors": broken}


@report(
    "https://github.com/SeanNaren/deepspeech.pytorch/pull/265",
    "speech recognition torch recipe: WER improves after correcting an oversight in training",
    needs_intent=True,
)
def word_error_rate_averaged_over_utterances(make_trainer, mended):
    """WER is the mean of the utterances' rates, which gives short utterances too much weight."""
    words, longest, frames, bands = 8, 10, 4, 12

    class Recogniser(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(bands, 32, 5, stride=2, padding=2)
            self.rnn = nn.LSTM(32, 32, batch_first=True)
            self.head = nn.Linear(32, words + 1)

        def step(self, batch):
            audio, text, lengths = batch
            hidden = self.rnn(self.conv(audio.transpose(1, 2)).relu().transpose(1, 2))[0]
            log_probs = self.head(hidden).log_softmax(2)
            sizes = lengths * frames // 2
            return F.ctc_loss(log_probs.transpose(0, 1), text, sizes, lengths), log_probs, sizes

        def training_step(self, batch, batch_idx):
            loss = self.step(batch)[0]
            self.log("train_loss", loss)
            return loss

        def on_validation_epoch_start(self):
            self.heard, self.spoken = [], []

        def validation_step(self, batch, batch_idx):
            loss, log_probs, sizes = self.step(batch)
            self.log("val_loss", loss)
            for path, size, text, length in zip(
                log_probs.argmax(2), sizes, *batch[1:], strict=True
            ):
                merged = path[:size].unique_consecutive().tolist()
                self.heard.append(" ".join(str(word) for word in merged if word))
                self.spoken.append(" ".join(map(str, text[:length].tolist())))

        def on_validation_epoch_end(self):
            if mended:
                wer = word_error_rate(self.heard, self.spoken)
            else:
                wer = torch.stack(list(map(word_error_rate, self.heard, self.spoken))).mean()
            self.log("wer", 100 * wer)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-2)

    count = 960
    lengths = torch.randint(1, longest + 1, (count,))
    spoken = torch.arange(longest) < lengths[:, None]
    text = torch.randint(1, words + 1, (count, longest)) * spoken
    sounds = 0.5 * torch.randn(words + 1, frames, bands)
    audio = sounds[text] + torch.randn(count, longest, frames, bands)
    audio = (audio * spoken[..., None, None]).flatten(1, 2)
    audio[:, :2] += torch.randn(count, 2, bands)  # Each recording starts with a click.
    model = Recogniser()
    trainer = make_trainer(max_epochs=8)
    trainer.fit(model, *loaders(audio, text, lengths, train=800, batch_size=32))
    return logged(trainer, "wer") | {"corpus_wer": 100 * word_error_rate(model.heard, model.spoken)}


@report(
    "https://github.com/pytorch/examples/issues/199",
    "pytorch LSTM time series code: something is off in how the model is trained, predictions "
    "poor until I changed one line",
)
def lbfgs_without_line_search_at_full_rate(make_trainer, mended):
    """L-BFGS runs at its default rate of 1 with no line search, and the sine forecast blows up."""

    class Forecaster(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.first = nn.LSTM(1, 16, batch_first=True)
            self.second = nn.LSTM(16, 16, batch_first=True)
            self.head = nn.Linear(16, 1)

        def loss(self, batch):
            past, following = batch
            return F.mse_loss(self.head(self.second(self.first(past)[0])[0]), following)

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1 if mended else 1.0)

    waves = torch.sin((torch.arange(61) + 25 * torch.rand(40, 1)) / 4)[..., None]
    trainer = make_trainer(max_epochs=15)
    trainer.fit(Forecaster(), *loaders(waves[:, :-1], waves[:, 1:], train=32))
    return logged(trainer, "loss", "val_loss")
