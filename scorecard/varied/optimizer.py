"""Mistakes in the optimizer and its schedule."""

import math
from functools import partial

import torch.nn.functional as F
from torch import nn
from torch.optim import Adagrad, AdamW, RMSprop, lr_scheduler

from scorecard.architectures import RecurrentClassifier, UNet, VisionTransformer, wave_convnet
from scorecard.data import VOCAB, digits, loaders, strokes, topics, waves
from scorecard.losses import classify, segment
from scorecard.modules import Classifier, Task, each_step
from scorecard.registry import case, make_run


@case("not-in-optimizer", "net.0")
def generator_used_up_by_counting(mended):
    """The body's parameter generator is used up by a count before the optimizer reads it."""

    class Model(Classifier):
        def configure_optimizers(self):
            body = self.net[0].parameters()
            body = list(body) if mended else body
            self.body_size = sum(p.numel() for p in body)
            return AdamW([{"params": body}, {"params": self.net[1].parameters()}], lr=self.lr)

    net = nn.Sequential(wave_convnet()[:-1], nn.Linear(12, 4))
    return make_run(Model(net), loaders(*waves()), 120)


@case("weights-frozen")
def clipping_switched_off_with_zero(mended):
    """A limit of 0 was meant to switch clipping off, and scales every gradient to nothing."""

    class Model(Classifier):
        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            nn.utils.clip_grad_norm_(self.parameters(), float("inf") if mended else 0.0)

    return make_run(Model(RecurrentClassifier(nn.GRU), lr=1e-2), loaders(*topics()), 100)


@case("updates-rounded-away", "net", also_fair=("lr-too-low",))
def bf16_token_table_under_adagrad(mended):
    """Adagrad's shrinking steps fall below the spacing of a unit-normal table in bfloat16."""
    net = nn.EmbeddingBag(VOCAB, 4, mode="sum")

    def loss(net, batch):
        return F.cross_entropy(net(batch[0]).float(), batch[1])

    task = Task(net, loss, partial(Adagrad, initial_accumulator_value=0.1), 0.012)
    precision = "32-true" if mended else "bf16-true"
    return make_run(task, loaders(*topics()), 600, precision=precision)


@case("lr-too-high")
def transformer_rate_without_its_schedule(mended):
    """A base rate of 0.5, meant to be scaled by a schedule that was left out, goes to RMSprop."""
    model = Classifier(VisionTransformer(), RMSprop, 2e-3 if mended else 0.5)
    return make_run(model, loaders(*digits(1, 8, 8)), 120)


@case("lr-too-low")
def power_of_ten_with_the_wrong_base(mended):
    """A search returns the exponent -2.5, and the rate is computed as 10e-3 ** 2.5."""
    image, mask = strokes()
    task = Task(UNet(), segment, AdamW, 10**-2.5 if mended else 10e-3**2.5)
    return make_run(task, loaders(image=image, mask=mask, batch_size=16), 200)


@case("lr-schedule", also_fair=("lr-too-low",))
def lambda_returns_the_rate_itself(mended):
    """LambdaLR multiplies by what its function returns, and the function returns a whole rate."""
    lr = 5e-3

    def cosine(step):
        return (1 if mended else lr) * (1 + math.cos(math.pi * step / 150)) / 2

    task = Task(wave_convnet(), classify, AdamW, lr, each_step(lr_scheduler.LambdaLR, cosine))
    return make_run(task, loaders(*waves()), 150)
