"""Mistakes in tokens, scores and frozen parts, planted in fine-tunes of real pretrained models.

Not part of the tests: the models are downloaded.
Usage: python -m scorecard.real_subjects [FAULT ...]
"""

import copy
import random
import sys
from pydoc_data.topics import topics as python_manual

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC
from torchmetrics.functional.classification import multiclass_f1_score

import lightning_nndebug as nnd
from scorecard.data import digits
from scorecard.fitting import fit
from scorecard.registry import Run
from scorecard.scoring import unheard

IN_TOKENS = {
    "shifted-twice": "label-shift", "padding-counts": "padding-in-loss",
    "end-masked": "end-token", "rows-empty": "rows-without-labels",
    "mask-inverted": "padding-mask", "mask-ignored": "padding-mask", "packed": "packed-attention",
    "start-doubled": "doubled-start", "new-token": "frozen-tokens",
    "uneven-means": "token-averaging", "perplexity-by-batch": "wrong-score",
    "live-reference": "copy-is-live",
}  # fmt: skip
IN_IMAGES = {
    "metric-shared": "stale-metric", "f1-by-batch": "wrong-score", "hard-auroc": "wrong-score",
    "all-pairs": "score-formula", "rows-dropped": "rows-dropped",
    "stops-at-worst": "monitor-direction",
    "validation-unscaled": "validation-scale", "validation-augmented": "validation-changes",
    "validation-in-train-mode": "eval-mode", "splits-overlap": "target-leak",
    "raw-pixels": "statistics-misfit", "statistics-drift": "frozen-statistics",
    "flag-only": "freeze-without-effect", "live-snapshot": "copy-is-live",
    "focal-after-mean": "weights-after-mean",
}  # fmt: skip
STEPS = 10


def distilgpt2_lora(fault):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    side = "left" if fault == "mask-ignored" else "right"
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>", padding_side=side)
    base = AutoModelForCausalLM.from_pretrained(name)
    start = tokenizer.bos_token * 2 * (fault == "start-doubled")
    tag = "<answer>" * (fault == "new-token")
    if tag:
        tokenizer.add_tokens([tag])
        base.resize_token_embeddings(len(tokenizer))
    lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)

    def collate(rows):
        if fault == "uneven-means":
            rows = [" ".join(rows[: random.choice([1, 1, 4])])]
        rows = [start + row + tag + tokenizer.eos_token for row in rows]
        batch = dict(tokenizer(rows, padding=True, return_tensors="pt"))
        ids, mask = batch["input_ids"], batch["attention_mask"]
        labels = ids.masked_fill(mask == 0, -100)
        if fault == "packed":
            batch = {"input_ids": ids[mask == 1][None], "labels": ids[mask == 1][None]}
            batch["position_ids"] = (mask.cumsum(1) - 1)[mask == 1][None]
            return batch | {"attention_mask": torch.ones_like(batch["labels"])}
        labels = {
            "shifted-twice": F.pad(labels[:, 1:], (0, 1), value=-100),
            "padding-counts": ids,
            "end-masked": ids.masked_fill(ids == tokenizer.pad_token_id, -100),
            "rows-empty": labels.index_fill(0, torch.arange(0, len(ids), 2), -100),
        }.get(fault, labels)
        mask = 1 - mask if fault == "mask-inverted" else mask
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    class Tuner(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = get_peft_model(base, lora).train()
            self.reference = self.net if fault == "live-reference" else None
            self.losses = []

        def training_step(self, batch):
            mask = None if fault == "mask-ignored" else batch["attention_mask"]
            return self.net(**batch | {"attention_mask": mask}).loss

        def validation_step(self, batch):
            loss, count = self.training_step(batch), (batch["labels"][:, 1:] >= 0).sum()
            self.losses.append(torch.stack([loss, count]))
            self.log("val_loss", loss, batch_size=count)

        def on_validation_epoch_end(self):
            (losses, counts), self.losses = torch.stack(self.losses).T, []
            whole = (losses @ counts / counts.sum()).exp()
            self.log("val_ppl", losses.exp().mean() if fault == "perplexity-by-batch" else whole)

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 2e-4)

    lines = {line.strip() for text in python_manual.values() for line in text.splitlines()}
    lines = random.sample(sorted(line for line in lines if len(line.split()) > 4), 200)
    train, val = (DataLoader(part, 4, collate_fn=collate) for part in (lines[24:], lines[:24]))
    options = {"accumulate_grad_batches": 2 if fault == "uneven-means" else 1}
    return Tuner(), train, val, options


class Shaken(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.roll(int(torch.randint(-4, 5, ())), -1), label


def resnet50(fault):
    from transformers import AutoModelForImageClassification

    net = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True
    ).train()
    if fault == "statistics-drift":
        net.resnet.requires_grad_(False)
    if fault == "flag-only":
        net.resnet.requires_grad = False

    class Tuner(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.auroc = net, MulticlassAUROC(10)
            self.train_acc = MulticlassAccuracy(10)
            self.val_acc = self.train_acc if fault == "metric-shared" else MulticlassAccuracy(10)
            keep = dict if fault == "live-snapshot" else copy.deepcopy
            self.best_head = keep(net.classifier.state_dict())

        def training_step(self, batch):
            logits = self.net(batch[0]).logits
            self.train_acc.update(logits, batch[1])
            loss = F.cross_entropy(logits, batch[1])
            return (1 - (-loss).exp()) ** 2 * loss if fault == "focal-after-mean" else loss

        def validation_step(self, batch):
            if fault == "validation-in-train-mode":
                self.net.train()
            logits, labels = self.net(batch[0]).logits, batch[1]
            said = logits.argmax(1)
            self.val_acc.update(logits, labels)
            self.auroc.update(
                F.one_hot(said, 10).float() if fault == "hard-auroc" else logits, labels
            )
            self.log("val_loss", F.cross_entropy(logits, labels))
            self.log_dict({"val_acc": self.val_acc, "val_auroc": self.auroc})
            if fault == "f1-by-batch":
                self.log("val_f1", multiclass_f1_score(logits, labels, 10))
            if fault == "all-pairs":
                self.log("val_accuracy", (said[:, None] == labels).float().mean())

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-3)

    x, y = (part[:260] for part in digits(1, 8, 8))
    x = F.interpolate(x, size=64, mode="bilinear").repeat(1, 3, 1, 1)
    pixels, x = (x - x.min()) / (x.max() - x.min()) * 255, (x - x.mean()) / x.std()
    inputs = pixels if fault == "raw-pixels" else x
    held = slice(60) if fault == "splits-overlap" else slice(200, None)
    kind = Shaken if fault == "validation-augmented" else TensorDataset
    val = kind((pixels if fault == "validation-unscaled" else inputs)[held], y[held])
    options = {"callbacks": [EarlyStopping("val_acc")] * (fault == "stops-at-worst")}
    train = DataLoader(TensorDataset(inputs[:160], y[:160]), 16, shuffle=True)
    return Tuner(), train, DataLoader(val, 16, drop_last=fault == "rows-dropped"), options


def main():
    for build, faults in (distilgpt2_lora, IN_TOKENS), (resnet50, IN_IMAGES):
        for fault in ("healthy", *faults):
            if sys.argv[1:] and fault not in sys.argv[1:]:
                continue
            L.seed_everything(0, verbose=False)
            with unheard():
                model, train, val, options = build(fault)
                batches = STEPS * options.get("accumulate_grad_batches", 1)
                options |= {"max_epochs": 1, "limit_train_batches": batches}
                suite = nnd.default_callbacks(preflight=fault == "healthy")
                trainer = fit(Run(model, train, val, options), suite)
            found = [f for f in nnd.findings(trainer) if f.is_alarm]
            is_right = [f.rule for f in found[:1]] == ([faults[fault]] if fault in faults else [])
            listed = ", ".join(f"{f.rule} (step {f.step})" for f in found)
            print("ok   " if is_right else "WRONG", build.__name__, fault, listed, flush=True)


if __name__ == "__main__":
    main()
