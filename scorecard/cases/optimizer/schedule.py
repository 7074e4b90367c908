"""Schedules that hold the learning rate near zero, and sound ones that pass through it."""

import math
from functools import partial

from torch.optim import SGD, AdamW, lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from scorecard.architectures import RecurrentClassifier, VisionTransformer, wave_convnet
from scorecard.data import chain, digits, loaders, topics, waves
from scorecard.losses import classify
from scorecard.modules import Classifier, LanguageModel, Task, each_step
from scorecard.networks import CausalTransformer, mlp
from scorecard.registry import case, make_run


@case(
    "lr-schedule",
    None,
    "https://github.com/ace-step/ACE-Step/pull/198",
    also_fair=("lr-too-low",),
    essential=True,
)
def warmup_stepped_per_epoch(mended=False):
    """A warm-up counted in steps advances once per epoch, Lightning's default interval."""

    class Model(LanguageModel):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            warmup = lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 80))
            return [optimizer], [{"scheduler": warmup, "interval": "step"} if mended else warmup]

    data = loaders(input_ids=chain(1200), batch_size=16)
    return make_run(Model(CausalTransformer(), lr=5e-3), data)


@case(essential=True)
def warmup_from_zero_then_decay():
    """The rate starts at zero and ends at zero; the loss levels off at the chain's entropy."""

    class Model(LanguageModel):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            ramp = lr_scheduler.LambdaLR(optimizer, lambda i: min(i / 60, (200 - i) / 140))
            return [optimizer], [{"scheduler": ramp, "interval": "step"}]

    data = loaders(input_ids=chain(), batch_size=16)
    return make_run(Model(CausalTransformer()), data, gradient_clip_val=1.0)


@case("lr-schedule", also_fair=("lr-too-low",))
def warmup_longer_than_the_run(mended=False):
    """A warm-up of 10,000 steps was copied from a far longer run."""
    warmup = each_step(lr_scheduler.LinearLR, 1e-3, total_iters=20 if mended else 10_000)
    model = Task(wave_convnet(), classify, lr=1e-2, schedule=warmup)
    return make_run(model, loaders(*waves()))


@case("lr-schedule")
def own_warmup_counts_epochs_for_steps(mended):
    """A hand-written warm-up of 100 steps is driven by current_epoch."""

    class Model(Task):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            done = self.global_step if mended else epoch
            for group in optimizer.param_groups:
                group["lr"] = self.lr * min(1, (done + 1) / 100)
            optimizer.step(closure)

    return make_run(Model(mlp(64, 32, 10), classify, lr=2e-2), loaders(*digits()), 150)


@case(
    "lr-schedule",
    None,
    "https://github.com/Lornatang/SRGAN-PyTorch/issues/1",
    also_fair=("lr-too-low",),
    essential=True,
)
def epoch_decay_stepped_per_batch(mended=False):
    """A decay meant for every third epoch fires every third batch."""

    class Model(Classifier):
        def configure_optimizers(self):
            optimizer = SGD(self.parameters(), lr=0.05, momentum=0.9)
            decay = lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.3)
            return [optimizer], [{"scheduler": decay, "interval": "epoch" if mended else "step"}]

    return make_run(Model(mlp(64, 48, 48, 10)), loaders(*digits()))


@case("lr-schedule", also_fair=("lr-too-low",))
def exponential_decay_stepped_by_hand_too(mended=False):
    """A decay that Lightning steps each epoch is also stepped by hand after every batch."""

    class Model(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if not mended:
                self.lr_schedulers().step()

    decay = partial(lr_scheduler.ExponentialLR, gamma=0.9)
    model = Model(VisionTransformer(), classify, lr=5e-3, schedule=decay)
    return make_run(model, loaders(*digits(1, 8, 8)), 150)


@case("lr-schedule", also_fair=("lr-too-low", "weights-frozen"))
def linear_decay_given_the_epoch_count(mended=False):
    """The schedule is told the number of epochs for its number of steps, and soon hits zero."""
    decay = each_step(lr_scheduler.PolynomialLR, total_iters=150 if mended else 3)
    model = Task(RecurrentClassifier(), classify, lr=1e-2, schedule=decay)
    return make_run(model, loaders(*topics()), 150)


@case()
def cosine_with_warm_restarts():
    """The rate reaches almost zero every 50 steps and jumps back."""
    restarts = each_step(lr_scheduler.CosineAnnealingWarmRestarts, 50)
    model = Task(wave_convnet(), classify, lr=1e-2, schedule=restarts)
    return make_run(model, loaders(*waves()))


@case("lr-schedule", also_fair=("lr-too-low",))
def lambda_returns_the_rate_itself(mended):
    """LambdaLR multiplies by what its function returns, and the function returns a whole rate."""
    lr = 5e-3

    def cosine(step):
        return (1 if mended else lr) * (1 + math.cos(math.pi * step / 150)) / 2

    task = Task(wave_convnet(), classify, AdamW, lr, each_step(lr_scheduler.LambdaLR, cosine))
    return make_run(task, loaders(*waves()), 150)


@case("lr-schedule", also_fair=("lr-too-low",))
def plateau_scheduler_in_the_wrong_mode(mended=False):
    """The scheduler waits for the loss to rise, so every improvement cuts the rate."""

    def schedule(optimizer):
        mode = "min" if mended else "max"
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.3, patience=1)
        return {"scheduler": plateau, "monitor": "val_loss"}

    model = Task(mlp(64, 48, 10), classify, lr=2e-3, schedule=schedule)
    return make_run(model, loaders(*digits(), batch_size=64, n_train=768), 240)


@case()
def plateau_scheduler_on_accuracy():
    """The scheduler maximises, rightly, and cuts the rate once accuracy has levelled off."""

    class Model(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.3, patience=1)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_acc"}]

    return make_run(Model(mlp(64, 48, 10), lr=1e-2), loaders(*digits(), batch_size=96), 280)


@case("lr-schedule")
def plateau_scheduler_fed_every_batch(mended):
    """ReduceLROnPlateau watches each batch's loss, and takes its noise for a plateau."""

    def schedule(optimizer):
        return {
            "scheduler": ReduceLROnPlateau(optimizer, patience=3),
            "monitor": "train_loss",
            "interval": "epoch" if mended else "step",
        }

    model = Task(mlp(64, 32, 10), classify, schedule=schedule)
    return make_run(model, loaders(*digits(), batch_size=16), 150)
