"""Gradients that are never cleared, and runs that accumulate or differentiate twice on purpose."""

from functools import partial

import torch
from torch import nn
from torch.optim import SGD, Adam, RMSprop

from scorecard.architectures import RecurrentClassifier, RecurrentLanguageModel, wave_convnet
from scorecard.data import chain, digits, loaders, time_major, topics, waves
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, ManualTask, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case(
    "gradients-not-zeroed",
    None,
    "https://github.com/yastrebksv/TennisCourtDetector/issues/7",
    essential=True,
)
def manual_loop_without_zero_grad(mended=False):
    """Manual optimization never clears the gradients."""

    class Model(Classifier):
        def __init__(self):
            super().__init__(mlp(64, 48, 48, 10))
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            if mended:
                optimizer.zero_grad()
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(loss)
            optimizer.step()
            return loss

    return make_run(Model(), loaders(*digits()), 250)


@case()
def sharpness_aware_steps():
    """Each step runs backward twice, and moves the weights uphill and back in between."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(loss)
            norm = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            uphill = {p: 0.05 * p.grad / norm for p in self.parameters()}
            for parameter, move in uphill.items():
                parameter.data += move
            optimizer.zero_grad()
            self.manual_backward(self.loss(self.net, batch))
            for parameter, move in uphill.items():
                parameter.data -= move
            optimizer.step()
            optimizer.zero_grad()
            return loss

    model = Model(mlp(64, 48, 10), classify, partial(SGD, momentum=0.9), lr=0.05)
    return make_run(model, loaders(*digits()), 150)


@case()
def adversarial_training():
    """Each step first differentiates by the input, then trains on the perturbed batch."""

    def loss(net, batch):
        x, y = batch[0].clone().requires_grad_(), batch[1]
        (slope,) = torch.autograd.grad(classify(net, (x, y)), x)
        return classify(net, (x.detach() + 0.1 * slope.sign(), y))

    task = Task(mlp(64, 64, 10), loss, partial(SGD, momentum=0.9), 0.05, val_loss=classify)
    return make_run(task, loaders(*digits()), 150)


@case("gradients-not-zeroed")
def zero_grad_hook_lacks_its_call(mended=False):
    """An override of optimizer_zero_grad names the method and does not call it."""

    class Model(Task):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad() if mended else optimizer.zero_grad

    model = Model(wave_convnet(), classify, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(*waves()))


@case("gradients-not-zeroed")
def wrong_optimizer_is_cleared(mended=False):
    """Of two optimizers, the first is cleared twice and the second never."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            encoder, decoder = self.optimizers()
            encoder.zero_grad()
            (decoder if mended else encoder).zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            encoder.step()
            decoder.step()

        def configure_optimizers(self):
            return [Adam(half.parameters(), self.lr) for half in self.net]

    x, _ = digits()
    net = nn.Sequential(mlp(64, 32, 12), mlp(12, 32, 64))
    return make_run(Model(net, regress, lr=1e-2), loaders(x, x), 400)


@case("gradients-not-zeroed", "net.0")
def only_the_head_is_cleared(mended):
    """zero_grad is still called on the head alone, as when the body was frozen."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            (self.net if mended else self.net[-1]).zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    return make_run(Model(mlp(64, 32, 10), classify, SGD, lr=0.5), loaders(*digits()), 120)


@case("gradients-not-zeroed")
def gradients_cleared_once_per_epoch(mended=False):
    """zero_grad sits in the epoch loop, not in the batch loop."""

    class Model(ManualTask):
        def on_train_epoch_start(self):
            self.zero_grad()

        def training_step(self, batch, batch_idx):
            if mended:
                self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    data = loaders(chain(), batch_size=16, collate=time_major)
    return make_run(Model(RecurrentLanguageModel(), classify, RMSprop, lr=2e-2), data, 200)


@case(essential=True)
def accumulation_with_short_remainder():
    """Gradients add up over three batches, and each epoch ends on a batch of two samples."""
    data = loaders(*digits(), batch_size=8, n_train=8 * 120 + 2)
    return make_run(Classifier(mlp(64, 48, 10)), data, 150, accumulate_grad_batches=3)


@case("gradients-not-zeroed")
def accumulation_clears_on_an_impossible_remainder(mended):
    """Hand-written accumulation steps every second batch, and its test for clearing never holds."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(self.net, batch) / 2)
            if batch_idx % 2 == 1:
                self.optimizers().step()
            if batch_idx % 2 + 1 == (2 if mended else 0):
                self.optimizers().zero_grad()

    model = Model(RecurrentClassifier(nn.RNN), classify, partial(SGD, momentum=0.9), 0.05)
    return make_run(model, loaders(*topics()), 100)


@case()
def accumulation_by_hand():
    """Gradients are kept across four batches on purpose, then applied and cleared."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx) / 4)
            if batch_idx % 4 == 3:
                self.optimizers().step()
                self.optimizers().zero_grad()

    data = loaders(*digits(), batch_size=8, n_train=1280)
    return make_run(Model(mlp(64, 48, 10), classify, lr=5e-3), data, 100)
