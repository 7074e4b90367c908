"""NaN in the loss, the gradients or the weights, and non-finite values that never get there."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import Adam

from scorecard.architectures import UNet
from scorecard.data import VOCAB, digits, loaders, standardise, strokes, surface, topics
from scorecard.modules import Classifier, Regressor, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case(
    "non-finite", None, "https://github.com/adambielski/siamese-triplet/issues/18", essential=True
)
def sqrt_of_zero_distance(mended=False):
    """A pair of identical samples has distance zero, where the square root's gradient is NaN."""

    class Model(Regressor):
        def compute_loss(self, batch):
            squared = (self.net(batch["left"]) - self.net(batch["right"])).square().sum(1)
            distance = (squared + 1e-9).sqrt() if mended else squared.sqrt()
            return torch.where(batch["same"], squared, F.relu(1 - distance).square()).mean()

    x, y = digits()
    others = torch.randperm(len(x))
    alike = torch.empty_like(others)
    alike[y.argsort()] = y.argsort().roll(1)
    partner = torch.where(torch.rand(len(x)) < 0.5, alike, others)
    partner[7] = 7
    data = loaders(left=x, right=x[partner], same=y == y[partner])
    return make_run(Model(mlp(64, 48, 8), lr=3e-3), data)


@case("non-finite")
def unused_branch_of_where(mended=False):
    """torch.where picks the safe branch, but the other one's NaN gradient still comes through."""

    def loss(net, batch):
        out = net(batch["features"]).squeeze(1)
        root = (out.clamp(min=1) if mended else out).sqrt()
        return F.mse_loss(torch.where(out > 1, 2 * root - 1, out), batch["target"])

    x, y = surface()
    return make_run(Task(mlp(8, 32, 1), loss, lr=1e-2), loaders(features=x, target=y), 150)


@case("non-finite")
def dice_loss_without_smoothing(mended):
    """A Dice loss with no smoothing term divides zero by zero for the few empty masks."""

    def dice(net, batch):
        p, mask = net(batch["image"]).sigmoid(), batch["mask"]
        smooth = 1.0 if mended else 0.0
        overlap = (p * mask).sum((1, 2, 3)) + smooth
        recall = overlap / (mask.sum((1, 2, 3)) + smooth)
        precision = overlap / (p.sum((1, 2, 3)) + smooth)
        return (1 - 2 * precision * recall / (precision + recall)).mean()

    image, mask = strokes()
    image[[200, 900]], mask[[200, 900]] = -0.6, 0
    return make_run(Task(UNet(), dice, lr=1e-2), loaders(image=image, mask=mask), 100)


@case(
    "non-finite",
    None,
    "https://github.com/Lightning-AI/pytorch-lightning/issues/20619",
    essential=True,
)
def adam_epsilon_in_float16(mended=False):
    """Adam's default epsilon is zero in float16, so the first update divides by zero."""
    optimizer = partial(Adam, eps=1e-3 if mended else 1e-8)
    model = Classifier(mlp(64, 32, 10), optimizer)
    return make_run(model, loaders(*digits()), precision="16-true")


@case(source="https://github.com/facebookresearch/swav/issues/47", essential=True)
def grad_scaler_early_overflows():
    """The loss scale starts too high, so the first few steps overflow and are skipped."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    return make_run(Classifier(mlp(64, 32, 10)), loaders(*digits()), plugins=[plugin])


@case(
    "non-finite", "net.attention", "https://github.com/pytorch/pytorch/issues/27968", essential=True
)
def empty_sequence_masks_every_key(mended=False):
    """One sample is all padding, so its attention rows are a softmax over nothing."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16, padding_idx=0)
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
            self.head = nn.Linear(16, 4)

        def forward(self, tokens):
            h = self.embed(tokens)
            mixed, _ = self.attention(h, h, h, key_padding_mask=tokens == 0)
            return self.head((h + mixed).mean(1))

    x, y = topics()
    lengths = torch.randint(5, 11, (len(x), 1))
    lengths[11] = 1 if mended else 0
    return make_run(Classifier(Net(), lr=1e-2), loaders(x * (torch.arange(10) < lengths), y))


@case("non-finite")
def entropy_of_masked_actions(mended=False):
    """The entropy bonus multiplies a masked action's probability, 0, by its logarithm, -inf."""

    def loss(net, batch):
        x, legal, y = batch
        log_p = net(x).masked_fill(~legal, -math.inf).log_softmax(1)
        finite = log_p.masked_fill(~legal, 0) if mended else log_p
        return F.nll_loss(log_p, y) + 0.01 * (log_p.exp() * finite).sum(1).mean()

    x, y = digits()
    legal = (torch.rand(len(y), 10) < 0.8) | F.one_hot(y).bool()
    return make_run(Task(mlp(64, 32, 10), loss), loaders(x, legal, y), 150)


@case("non-finite")
def missing_targets_masked_by_multiplying(mended=False):
    """Errors at missing targets are multiplied by zero, which leaves them NaN."""

    def loss(net, batch):
        x, y = batch
        known = ~y.isnan()
        error = net(x).squeeze(1) - (y.nan_to_num() if mended else y)
        return (error.square() * known).sum() / known.sum()

    x, y = surface()
    y[:5] = math.nan
    return make_run(Task(mlp(8, 48, 1), loss, lr=1e-2), loaders(x, y))


@case()
def missing_targets_and_illegal_actions():
    """The batch holds NaN and the logits hold -inf; both are masked before they can do harm."""

    def loss(net, batch):
        x, legal, y, ink = batch
        out = net(x)
        known = ~ink.isnan()
        logits = out[:, :10].masked_fill(~legal, -math.inf)
        return F.cross_entropy(logits, y) + F.mse_loss(out[known, 10], ink[known])

    x, y = digits()
    legal = (torch.rand(len(y), 10) < 0.7) | F.one_hot(y).bool()
    ink = standardise(x.mean(1)).masked_fill(torch.rand(len(y)) < 0.2, math.nan)
    return make_run(Task(mlp(64, 48, 11), loss), loaders(x, legal, y, ink, batch_size=48))
