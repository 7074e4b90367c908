"""The models that are timed. Each function returns a network and a list of batches."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from scorecard.architectures import Residual


class Timed(L.LightningModule):
    def __init__(self, net, lr=1e-3):
        super().__init__()
        self.net, self.lr = net.train(), lr

    def forward(self, x):
        output = self.net(x)
        return getattr(output, "logits", output)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x).flatten(0, -2), y.flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr)


class Scored(Timed):
    def validation_step(self, batch, batch_idx):
        scores, y = self(batch[0]).flatten(0, -2), batch[1].flatten()
        self.log("val_loss", F.cross_entropy(scores, y))
        self.log("val_acc", (scores.argmax(1) == y).float().mean())


def labelled(batch_size, *shape, batches=200):
    """Learnable but noisy, so that the loss neither stalls nor reaches zero."""
    centres = torch.randn(10, *shape)
    labels = torch.randint(10, (batches, batch_size))
    noisy = torch.where(torch.rand(labels.shape) < 0.2, torch.randint_like(labels, 10), labels)
    return [
        (0.5 * centres[y] + torch.randn(batch_size, *shape), z)
        for y, z in zip(labels, noisy, strict=True)
    ]


def tokens(batch_size, length, vocabulary=256, batches=200):
    steps = torch.randint(1, 4, (batches, batch_size, length + 1))
    steps[..., 0] = torch.randint(vocabulary, (batches, batch_size))
    return [(rows[:, :-1].clone(), rows[:, 1:].clone()) for rows in steps.cumsum(2) % vocabulary]


def _mlp(width, depth, batch_size):
    hidden = [m for _ in range(depth - 1) for m in (nn.Linear(width, width), nn.ReLU())]
    net = nn.Sequential(nn.Linear(256, width), nn.ReLU(), *hidden, nn.Linear(width, 10))
    return Timed(net), labelled(batch_size, 256)


def _resnet(width, blocks, side):
    def unit(inputs):
        return nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()

    body = [Residual(*unit(width), *unit(width)) for _ in range(blocks)]
    net = nn.Sequential(
        *unit(3), *body, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 10)
    )
    return Timed(net), labelled(32, 3, side, side)


def gpt2(width, depth, **options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": width, "n_layer": depth, "n_head": 4}
    config = GPT2Config(**sizes | options, bos_token_id=0, eos_token_id=0, use_cache=False)
    return GPT2LMHeadModel(config)


def _with_lora(net, targets):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(net, LoraConfig(r=4, target_modules=targets, fan_in_fan_out=True))


def _distilgpt2():
    from transformers import AutoModelForCausalLM

    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return Timed(_with_lora(net, ["c_attn"]), 2e-4), tokens(2, 16)


# Name: the builder, and the steps that are timed.
WORKLOADS = {
    "mlp": (lambda: _mlp(256, 3, 96), 1500),
    "resnet": (lambda: _resnet(16, 4, 16), 300),
    "gpt": (lambda: (Timed(gpt2(96, 4)), tokens(8, 32)), 300),
    "lora": (
        lambda: (Timed(_with_lora(gpt2(32, 24), ["c_attn", "c_fc", "c_proj"])), tokens(4, 16)),
        300,
    ),
    # These check that the tuning carries over.
    "distilgpt2": (_distilgpt2, 100),
    "wide-mlp": (lambda: _mlp(1024, 3, 64), 300),
    "deep-resnet": (lambda: _resnet(8, 20, 8), 300),
}
WITH_ALL_ARMS = ("mlp", "resnet")


def _gpt2_small(batch_size=8, length=1024, device="cuda"):
    from transformers import GPT2Config, GPT2LMHeadModel

    def batches():
        while True:
            rows = torch.randint(1, 4, (batch_size, length + 1), device=device).cumsum(1) % 256
            yield rows[:, :-1].clone(), rows[:, 1:].clone()

    return Timed(GPT2LMHeadModel(GPT2Config(use_cache=False)), 1e-4), batches


def _resnet50(batch_size=128, side=224, device="cuda"):
    from transformers import ResNetConfig, ResNetForImageClassification

    centres = torch.randn(1000, 3, 7, 7, device=device)

    def batches():
        while True:
            y = torch.randint(1000, (batch_size,), device=device)
            x = F.interpolate(centres[y], side)
            yield (x + torch.randn_like(x)).to(memory_format=torch.channels_last), y

    net = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return Timed(net.to(memory_format=torch.channels_last)), batches


# Their batches are made on the device, so that no loader hides what is added.
GPU_WORKLOADS = {"gpt2-small": _gpt2_small, "resnet-50": _resnet50}
