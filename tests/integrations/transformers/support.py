"""A small language model and a small classifier under transformers' Trainer."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.support import blobs, mlp, random_state

VOCABULARY, END, WIDTH = 40, 1, 16


def language_model(lora=False):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=32, n_embd=16, n_layer=1, n_head=2,
        bos_token_id=END, eos_token_id=END, pad_token_id=END,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    options = {"r": 4, "lora_dropout": 0.1, "target_modules": ["c_attn"], "fan_in_fan_out": True}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))


def sentences(count=96, held_out=False):
    """Each counts up in threes from some token. No two have the same start and length."""
    kinds = torch.randperm(38 * 9, generator=torch.Generator().manual_seed(0)).tolist()
    rows = []
    for kind in kinds[-count:] if held_out else kinds[:count]:
        first, length = kind % 38, 5 + kind // 38
        words = 2 + (first + 3 * torch.arange(length)) % (VOCABULARY - 2)
        ids = F.pad(words, (0, WIDTH - length), value=END)  # As for GPT-2, that also pads.
        mask = (torch.arange(WIDTH) <= length).long()
        rows.append(
            {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
        )
    return rows


class Classifier(nn.Module):
    """An MLP with BatchNorm and dropout."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def points(count=128, seed=0):
    return [{"x": x, "labels": y} for x, y in zip(*blobs(count, seed), strict=True)]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def arguments(kind=transformers.TrainingArguments, **options):
    defaults = {
        "output_dir": "out",
        "use_cpu": True,
        "max_steps": 12,
        "learning_rate": 3e-3,
        "per_device_train_batch_size": 8,
        "save_strategy": "no",
        "logging_steps": 4,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(**{**defaults, **options})


def make_trainer(model, data, callbacks=(), kind=transformers.Trainer, given=None, **options):
    """``given`` goes to the Trainer, and ``options`` to its arguments."""
    args = arguments(**options)
    return kind(model, args, train_dataset=data, callbacks=list(callbacks), **(given or {}))


def train(*args, checkpoint=None, **options):
    trainer = make_trainer(*args, **options)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


def weights_and_moments(trainer):
    return [dict(trainer.model.state_dict()), trainer.optimizer.state_dict()["state"]]


def outcome(trainer):
    """All that watching must leave as it is: weights, moments, random streams and the history."""
    timed = ("runtime", "per_second", "preparation_time")
    history = [
        {key: repr(value) for key, value in row.items() if not key.endswith(timed)}
        for row in trainer.state.log_history
    ]
    return [*weights_and_moments(trainer), random_state(), history]


class Snapshots(transformers.TrainerCallback):
    """The weights, buffers and optimizer state after each step."""

    def __init__(self):
        self.after = []

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        held = dict(model.state_dict()), optimizer.state_dict()["state"]
        self.after.append(torch.utils._pytree.tree_map(torch.clone, held))


def spoil(module, calls):
    """Make the module's output NaN in these of its training calls, and in any on a copy of it."""
    count, real = iter(range(10**6)), id(module)

    def hook(called, args, output):
        is_bad = called.training and (id(called) != real or next(count) in calls)
        return output * torch.nan if is_bad else output

    module.register_forward_hook(hook)
