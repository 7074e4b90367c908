"""Runs with a fault in the optimizer or its schedule."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

from scorecard.architectures import (
    Denoiser,
    RecurrentLanguageModel,
    Seq2Seq,
    UNet,
    VisionTransformer,
    pretrained,
)
from scorecard.data import chain, digits, loaders, ring, strokes, time_major, topics, waves
from scorecard.losses import classify, denoise, segment
from scorecard.modules import Classifier, FineTuner, ManualTask, Task
from scorecard.networks import mlp, tiny_bert
from scorecard.registry import case, make_run


@case("not-in-optimizer", "net.decoder")
def groups_chosen_by_stale_names(mended=False):
    """Parameter groups are picked by name, and one layer has since been renamed."""

    class Model(Task):
        def configure_optimizers(self):
            def named(*prefixes):
                return [p for n, p in self.net.named_parameters() if n.startswith(prefixes)]

            recurrent = named("encoder", "decoder" if mended else "generator")
            return Adam([{"params": recurrent}, {"params": named("embed", "head")}], self.lr)

    source = torch.randint(1, 12, (2000, 3))
    target = source.roll(1, 1)
    data = loaders(source, F.pad(target, (1, -1)), target)
    return make_run(Model(Seq2Seq(), classify, lr=1e-2), data, 150)


@case("unregistered-parameter", "net.convs")
def kernels_of_several_widths_in_a_tuple(mended=False):
    """A 1-D network keeps its convolutions, one per kernel width, in a tuple."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            convs = tuple(nn.Conv1d(1, 3, width) for width in (3, 5, 7))
            self.convs = nn.ModuleList(convs) if mended else convs
            self.head = nn.Linear(9, 4)

        def forward(self, x):
            return self.head(torch.cat([F.relu(conv(x)).mean(2) for conv in self.convs], 1))

    return make_run(Classifier(Net(), lr=2e-2), loaders(*waves()), 150)


@case("weights-frozen", also_fair=("lr-too-low", "lr-schedule"))
def warmup_by_integer_division(mended=False):
    """A hand-written warm-up divides with //, so the rate is zero on every step."""

    class Model(Task):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            done = min(self.global_step + 1, 20)
            for group in optimizer.param_groups:
                group["lr"] = self.lr * done / 20 if mended else self.lr * done // 20
            optimizer.step(closure)

    image, mask = strokes()
    data = loaders(image=image, mask=mask, batch_size=16)
    return make_run(Model(UNet(), segment, lr=1e-2), data, 120)


@case("updates-rounded-away", "net", also_fair=("lr-too-low",))
def bf16_checkpoint_tuned_with_sgd(mended=False):
    """A pretrained network is tuned in pure bfloat16 by SGD steps too small to register."""
    x, y = digits()
    net = pretrained(mlp(64, 48, 10), classify, x, y)
    model = Classifier(net, SGD, lr=5e-4)
    precision = "32-true" if mended else "bf16-true"
    return make_run(model, loaders(x + 0.6 * torch.randn(64), y), 400, precision=precision)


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


@case("lr-too-high")
def weight_decay_and_rate_swapped(mended=False):
    """AdamW is given the weight decay as its rate, and the rate as its weight decay."""
    lr, decay = (5e-3, 0.5) if mended else (0.5, 5e-3)
    model = Task(Denoiser(), denoise, partial(AdamW, weight_decay=decay), lr=lr)
    return make_run(model, loaders(ring(), batch_size=64))


@case("lr-too-low")
def fine_tuning_rate_from_scratch(mended=False):
    """A freshly initialised BERT is trained at a rate meant for the end of a fine-tune."""
    x, y = topics()
    model = FineTuner(tiny_bert(), lr=2e-3 if mended else 2e-6)
    return make_run(model, loaders(input_ids=x, labels=y, batch_size=16), 120)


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
