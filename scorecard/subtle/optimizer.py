"""Runs with a fault in the updates or the schedule."""

from functools import partial

from torch import nn
from torch.optim import Adam, AdamW
from torch.optim.lr_scheduler import ReduceLROnPlateau

from scorecard.data import digits, loaders, topics
from scorecard.losses import classify
from scorecard.modules import Classifier, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("updates-rounded-away", "net")
def bf16_moves_only_the_small_weights(mended):
    """In bfloat16, Adam's steps register in the entries near zero and in no others."""
    net = nn.Sequential(nn.EmbeddingBag(32, 32), nn.Linear(32, 4, bias=False))
    net[1].requires_grad_(False)
    precision = "32-true" if mended else "bf16-true"
    return make_run(Classifier(net, lr=1e-3), loaders(*topics()), 300, precision=precision)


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


@case("loss-diverges")
def optimizer_maximises_a_loss(mended):
    """Adam(maximize=True) has come along from code that climbs a reward."""
    model = Classifier(mlp(64, 32, 10), partial(Adam, maximize=not mended))
    return make_run(model, loaders(*digits()), 60)


@case("weight-scale", "net")
def decoupled_decay_applied_as_a_penalty(mended):
    """A decay that suits AdamW goes to Adam, where it outweighs the loss."""
    optimizer = partial(AdamW if mended else Adam, weight_decay=0.3)
    return make_run(Classifier(mlp(64, 48, 48, 10), optimizer), loaders(*digits()), 220)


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
