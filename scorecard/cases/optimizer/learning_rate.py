"""Learning rates far too high or too low, and extreme ones that suit their run."""

from functools import partial

import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adadelta, Adam, AdamW, RMSprop, lr_scheduler

from scorecard.architectures import (
    Denoiser,
    RecurrentLanguageModel,
    TemporalConvNet,
    UNet,
    VisionTransformer,
    pretrained,
)
from scorecard.data import chain, digits, loaders, ring, strokes, time_major, topics
from scorecard.losses import classify, denoise, segment
from scorecard.modules import Classifier, FineTuner, Task, each_step
from scorecard.networks import mlp, tiny_bert
from scorecard.registry import case, make_run


@case("lr-too-high", None, "https://github.com/huggingface/transformers/issues/735", essential=True)
def bert_collapses_at_high_lr(mended=False):
    """A far too high rate makes BERT give the same logits for every input."""
    x, y = topics()
    model = FineTuner(tiny_bert(), lr=2e-3 if mended else 0.2)
    return make_run(model, loaders(input_ids=x, labels=y, batch_size=16), 150)


@case("lr-too-high")
def adam_with_an_sgd_rate(mended=False):
    """The optimizer was changed to Adam, and the rate of 0.3 was kept."""
    model = Classifier(VisionTransformer(), lr=5e-3 if mended else 0.3)
    return make_run(model, loaders(*digits(1, 8, 8)), 120)


@case()
def one_cycle_with_a_high_peak():
    """The rate climbs to 0.5 and falls to almost nothing, as the schedule intends."""
    cycle = each_step(lr_scheduler.OneCycleLR, 0.5, total_steps=200)
    net = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 10))
    model = Task(net, classify, partial(SGD, momentum=0.9), schedule=cycle)
    return make_run(model, loaders(*digits(), batch_size=64, n_train=1536))


@case("lr-too-high")
def transformer_rate_without_its_schedule(mended):
    """A base rate of 0.5, meant to be scaled by a schedule that was left out, goes to RMSprop."""
    model = Classifier(VisionTransformer(), RMSprop, 2e-3 if mended else 0.5)
    return make_run(model, loaders(*digits(1, 8, 8)), 120)


@case()
def inverse_square_root_schedule():
    """The optimizer's rate is 1.0, which the schedule turns into a small one; bf16 autocast."""
    noam = each_step(
        lr_scheduler.LambdaLR, lambda i: 0.06 * min((i + 1) / 30**1.5, (i + 1) ** -0.5)
    )
    tokens = chain(length=9)
    model = Task(TemporalConvNet(), classify, lr=1.0, schedule=noam)
    data = loaders(tokens[:, :-1], tokens[:, 1:], batch_size=16)
    return make_run(model, data, precision="bf16-mixed")


@case("lr-too-high")
def minus_sign_lost_from_the_exponent(mended=False):
    """A rate of 1e2 in place of 1e-2 throws a bounded recurrent model about without a NaN."""
    model = Task(RecurrentLanguageModel(), classify, lr=1e-2 if mended else 1e2)
    return make_run(model, loaders(chain(), batch_size=16, collate=time_major), 150)


@case("lr-too-high")
def weight_decay_and_rate_swapped(mended=False):
    """AdamW is given the weight decay as its rate, and the rate as its weight decay."""
    lr, decay = (5e-3, 0.5) if mended else (0.5, 5e-3)
    model = Task(Denoiser(), denoise, partial(AdamW, weight_decay=decay), lr=lr)
    return make_run(model, loaders(ring(), batch_size=64))


@case("lr-too-low", essential=True)
def adadelta_with_adam_rate(mended=False):
    """The optimizer was changed to Adadelta but the rate of 1e-3 was kept."""
    model = Classifier(mlp(64, 48, 10), Adadelta, lr=1.0 if mended else 1e-3)
    return make_run(model, loaders(*digits()))


@case("lr-too-low")
def sgd_with_an_adam_rate(mended=False):
    """The optimizer was changed to plain SGD, and the rate of 1e-4 was kept."""
    model = Task(UNet(), segment, SGD, lr=0.5 if mended else 1e-4)
    image, mask = strokes()
    return make_run(model, loaders(image=image, mask=mask, batch_size=16), 150)


@case()
def tiny_rate_for_a_summed_loss():
    """A rate of 8e-5 is right for SGD on a loss that is summed over 2,048 pixels."""

    def loss(net, batch):
        logits = net(batch["image"])
        return F.binary_cross_entropy_with_logits(logits, batch["mask"], reduction="sum")

    image, mask = strokes()
    model = Task(UNet(), loss, partial(SGD, momentum=0.9), lr=8e-5, val_loss=segment)
    return make_run(model, loaders(image=image, mask=mask), 150)


@case("lr-too-low")
def rate_scaled_by_batch_size_twice(mended=False):
    """A base rate is divided by a reference batch of 4,096 that was already accounted for."""
    model = Task(Denoiser(), denoise, AdamW, lr=5e-3 if mended else 5e-3 / 4096)
    return make_run(model, loaders(ring(), batch_size=64))


@case("lr-too-low")
def power_of_ten_with_the_wrong_base(mended):
    """A search returns the exponent -2.5, and the rate is computed as 10e-3 ** 2.5."""
    image, mask = strokes()
    task = Task(UNet(), segment, AdamW, 10**-2.5 if mended else 10e-3**2.5)
    return make_run(task, loaders(image=image, mask=mask, batch_size=16), 200)


@case("lr-too-low")
def fine_tuning_rate_from_scratch(mended=False):
    """A freshly initialised BERT is trained at a rate meant for the end of a fine-tune."""
    x, y = topics()
    model = FineTuner(tiny_bert(), lr=2e-3 if mended else 2e-6)
    return make_run(model, loaders(input_ids=x, labels=y, batch_size=16), 120)


@case("lr-too-low")
def fine_tune_at_a_rate_for_a_far_larger_model(mended):
    """A classifier that knows eight of the digits is to learn the other two at a rate of 1e-7."""
    (x, y), net = digits(), mlp(64, 32, 10)
    known, optimizer = y < 8, Adam(net.parameters(), 1e-2)
    for _ in range(15):
        classify(net, (x[known], y[known])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return make_run(Classifier(net, lr=3e-3 if mended else 1e-7), loaders(x, y), 120)


@case()
def gentle_fine_tuning():
    """A pretrained network adapts to dimmer images at a thirtieth of its first rate."""
    x, y = digits()
    net = pretrained(mlp(64, 64, 10), classify, x, y)
    return make_run(Classifier(net, AdamW, lr=3e-4), loaders(0.7 * x + 0.1, y), 250)
