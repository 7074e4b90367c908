"""Runs with a fault in the learning rate, its schedule or the length of the run."""

from torch.optim import SGD, AdamW, lr_scheduler

from scorecard.architectures import (
    Denoiser,
    RecurrentClassifier,
    RecurrentLanguageModel,
    UNet,
    VisionTransformer,
    wave_convnet,
)
from scorecard.data import (
    chain,
    diabetes,
    digits,
    loaders,
    ring,
    strokes,
    time_major,
    topics,
    waves,
)
from scorecard.losses import classify, denoise, segment
from scorecard.modules import Classifier, Regressor, Task, each_step
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("lr-too-high")
def adam_with_an_sgd_rate(mended=False):
    """The optimizer was changed to Adam, and the rate of 0.3 was kept."""
    model = Classifier(VisionTransformer(), lr=5e-3 if mended else 0.3)
    return make_run(model, loaders(*digits(1, 8, 8)), 120)


@case("lr-too-high")
def minus_sign_lost_from_the_exponent(mended=False):
    """A rate of 1e2 in place of 1e-2 throws a bounded recurrent model about without a NaN."""
    model = Task(RecurrentLanguageModel(), classify, lr=1e-2 if mended else 1e2)
    return make_run(model, loaders(chain(), batch_size=16, collate=time_major), 150)


@case("lr-too-low")
def sgd_with_an_adam_rate(mended=False):
    """The optimizer was changed to plain SGD, and the rate of 1e-4 was kept."""
    model = Task(UNet(), segment, SGD, lr=0.5 if mended else 1e-4)
    image, mask = strokes()
    return make_run(model, loaders(image=image, mask=mask, batch_size=16), 150)


@case("lr-too-low")
def rate_scaled_by_batch_size_twice(mended=False):
    """A base rate is divided by a reference batch of 4,096 that was already accounted for."""
    model = Task(Denoiser(), denoise, AdamW, lr=5e-3 if mended else 5e-3 / 4096)
    return make_run(model, loaders(ring(), batch_size=64))


@case("lr-schedule", also_fair=("lr-too-low",))
def plateau_scheduler_in_the_wrong_mode(mended=False):
    """The scheduler waits for the loss to rise, so every improvement cuts the rate."""

    def schedule(optimizer):
        mode = "min" if mended else "max"
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.3, patience=1)
        return {"scheduler": plateau, "monitor": "val_loss"}

    model = Task(mlp(64, 48, 10), classify, lr=2e-3, schedule=schedule)
    return make_run(model, loaders(*digits(), batch_size=64, n_train=768), 240)


@case("lr-schedule", also_fair=("lr-too-low",))
def warmup_longer_than_the_run(mended=False):
    """A warm-up of 10,000 steps was copied from a far longer run."""
    warmup = each_step(lr_scheduler.LinearLR, 1e-3, total_iters=20 if mended else 10_000)
    model = Task(wave_convnet(), classify, lr=1e-2, schedule=warmup)
    return make_run(model, loaders(*waves()))


@case("lr-schedule", also_fair=("lr-too-low", "weights-frozen"))
def linear_decay_given_the_epoch_count(mended=False):
    """The schedule is told the number of epochs for its number of steps, and soon hits zero."""
    decay = each_step(lr_scheduler.PolynomialLR, total_iters=150 if mended else 3)
    model = Task(RecurrentClassifier(), classify, lr=1e-2, schedule=decay)
    return make_run(model, loaders(*topics()), 150)


@case("overfitting")
def large_vocabulary_and_few_texts(mended=False):
    """An LSTM learns 200 texts by their rare words."""
    x, y = topics(5000, vocab=120, signal=0.35)
    data = loaders(x, y, n_train=None if mended else 200)
    return make_run(Task(RecurrentClassifier(vocab=120), classify, lr=1e-2), data, 160)


@case("overfitting")
def regression_trained_long_past_its_best(mended=False):
    """A wide network goes on fitting the noise in 350 patients."""
    x, y = diabetes()
    model = Regressor(mlp(10, 96, 96, 1), lr=5e-3)
    return make_run(model, loaders(features=x, target=y, batch_size=64), 18 if mended else 300)
