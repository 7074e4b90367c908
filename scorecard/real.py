"""Fine-tunes of real pretrained models and one long run, healthy and with a planted fault.

Not part of the tests: the models are downloaded, and a healthy run takes minutes on a CPU.
Usage: python -m scorecard.real [NAME ...] [--faults FAULT ...]
"""

import argparse
import contextlib
import inspect
import io
from functools import partial
from pydoc_data.topics import topics as python_manual

import torch
import torch.nn.functional as F
from torch.optim import SGD, AdamW, lr_scheduler

import lightning_nndebug as nnd
from scorecard.data import digits, loaders, surface
from scorecard.fitting import fit
from scorecard.losses import regress
from scorecard.modules import Task, each_step
from scorecard.networks import mlp
from scorecard.registry import make_run

# Planted fault: the rule that should come first, and the steps that it gets to show.
FAULTS = {
    "left-out": ("not-in-optimizer", 4),
    "detached": ("no-gradient", 4),
    "softmax": ("double-softmax", 4),
    "eval": ("eval-mode", 4),
    "pixels": ("statistics-misfit", 4),
    "unshifted": ("future-leak", 4),
    "high-rate": ("lr-too-high", 60),
    "low-rate": ("lr-too-low", 110),
    "shuffled": ("labels-unrelated", 160),
}
RATE_FACTORS = {"high-rate": 500, "low-rate": 1e-3}


def token_rows(name, text, length):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    ids = torch.tensor(tokenizer(text[:400_000], add_special_tokens=False)["input_ids"])
    rows = ids[: len(ids) // length * length].view(-1, length).unique(dim=0)
    return rows[torch.randperm(len(rows))]


def fine_tune(net, logits, data, optimizer, lr, fault, cut, **trainer_kwargs):
    """``logits`` maps the network and the inputs to classes; ``cut`` is the module to spoil."""
    net.train(fault != "eval")
    if fault == "detached":
        cut.register_forward_hook(lambda module, args, output: output.detach())

    def loss(net, batch):
        scores = logits(net, batch[0]).flatten(0, -2)
        return F.cross_entropy(
            scores.softmax(1) if fault == "softmax" else scores, batch[1].flatten()
        )

    def make_optimizer(parameters, lr):
        omitted = set(cut.parameters()) if fault == "left-out" else ()
        return optimizer([p for p in parameters if p.requires_grad and p not in omitted], lr=lr)

    x, y = data
    y = y[torch.randperm(len(y))] if fault == "shuffled" else y
    steps = FAULTS[fault][1] if fault else 200
    warm_up = each_step(lr_scheduler.LinearLR, 0.1, total_iters=min(10, steps // 2))
    task = Task(net, loss, make_optimizer, lr * RATE_FACTORS.get(fault, 1), warm_up)
    return make_run(
        task,
        loaders(x, y, batch_size=8),
        steps,
        limit_val_batches=1,
        val_check_interval=50,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        **trainer_kwargs,
    )


def distilgpt2_lora(fault):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    lora = LoraConfig(
        r=8, lora_alpha=16, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True
    )
    net = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
    rows = token_rows(name, " ".join(" ".join(python_manual.values()).split()), 17)
    data = rows[:, :-1], rows[:, :-1] if fault == "unshifted" else rows[:, 1:]
    cut = net.base_model.model.transformer.h[2]
    return fine_tune(
        net, lambda n, x: n(x).logits, data, AdamW, 2e-4, fault, cut, gradient_clip_val=1.0
    )


def distilbert(fault):
    """Tells the Python manual from two kinds of source code."""
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased"
    net = AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
    texts = " ".join(python_manual.values()), inspect.getsource(argparse), inspect.getsource(F)
    parts = [token_rows(name, text, 15)[:700] for text in texts]
    x = F.pad(torch.cat(parts), (1, 0), value=101)
    y = torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])
    order = torch.randperm(len(x))
    cut = net.pre_classifier
    return fine_tune(
        net,
        lambda n, x: n(x).logits,
        (x[order], y[order]),
        AdamW,
        2e-5,
        fault,
        cut,
        gradient_clip_val=1.0,
    )


def resnet50(fault):
    from transformers import AutoModelForImageClassification

    net = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True
    )
    x, y = digits(1, 8, 8)
    x = F.interpolate(x, size=64, mode="bilinear").repeat(1, 3, 1, 1)
    x = (x - x.min()) / (x.max() - x.min()) * 255 if fault == "pixels" else x / x.std()
    optimizer, cut = partial(SGD, momentum=0.9), net.resnet.encoder.stages[1]
    return fine_tune(net, lambda n, x: n(x).logits, (x, y), optimizer, 3e-3, fault, cut)


def long_plateau(fault):
    """Reaches the noise floor in about 2,000 steps, and stays there for 18,000 more."""

    class Model(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if fault == "high-rate" and self.global_step == 15_000:
                self.optimizers().param_groups[0]["lr"] *= RATE_FACTORS[fault]

    data = loaders(*surface(20_000, noise=0.3), batch_size=64)
    return make_run(Model(mlp(8, 64, 64, 1), regress, lr=2e-3), data, 20_000)


RUNS = {
    distilgpt2_lora: ("left-out", "detached", "softmax", "unshifted", "high-rate", "low-rate"),
    distilbert: ("left-out", "detached", "softmax", "eval", "high-rate", "low-rate", "shuffled"),
    resnet50: ("left-out", "detached", "softmax", "eval", "pixels", "high-rate"),
    long_plateau: ("high-rate",),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(build.__name__ for build in RUNS))
    parser.add_argument("--faults", nargs="+", choices=["healthy", *FAULTS])
    args = parser.parse_args()
    for build, faults in RUNS.items():
        for fault in (None, *faults) if not args.names or build.__name__ in args.names else ():
            if args.faults and (fault or "healthy") not in args.faults:
                continue
            torch.manual_seed(0)
            with contextlib.redirect_stdout(io.StringIO()) as console:
                trainer = fit(build(fault), nnd.default_callbacks())
            found = [finding.rule for finding in nnd.findings(trainer) if finding.is_alarm]
            right = found[:1] == ([FAULTS[fault][0]] if fault else [])
            print(
                "ok   " if right else "WRONG", build.__name__, fault or "healthy", found, flush=True
            )
            if not (right and fault):
                print(console.getvalue(), flush=True)


if __name__ == "__main__":
    main()
