"""Healthy runs with unusual models or objectives."""

from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW, RAdam

from scorecard.architectures import TemporalConvNet, pretrained
from scorecard.data import VOCAB, chain, digits, loaders, topics
from scorecard.held_out.parts import Autoencoder, tagged
from scorecard.losses import classify, regress
from scorecard.modules import Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


class Triplet(NamedTuple):
    anchor: torch.Tensor
    positive: torch.Tensor
    negative: torch.Tensor


@case()
def triplets_on_the_unit_sphere():
    """A triplet loss on normalised embeddings, in which most triplets soon contribute nothing."""

    def loss(net, batch):
        return F.triplet_margin_loss(*(F.normalize(net(x)) for x in batch), margin=0.5)

    def collate(samples):
        return Triplet(*map(torch.stack, zip(*samples, strict=True)))

    x, y = digits()
    held_out = torch.arange(len(y)) >= len(y) - 256
    same_split = held_out[:, None] == held_out
    same = (same_split & (y[:, None] == y)).float().fill_diagonal_(0)
    positive = same.multinomial(1)[:, 0]
    negative = (same_split & (y[:, None] != y)).float().multinomial(1)[:, 0]
    data = loaders(x, x[positive], x[negative], collate=collate)
    return make_run(Task(mlp(64, 48, 16), loss), data, 150)


@case()
def prototypes_from_each_episode():
    """Queries are classified by their distance to the class means of a support set."""

    def loss(net, batch):
        prototypes = net(batch["support"]).mean(2)
        logits = -torch.cdist(net(batch["query"]), prototypes).square()
        return F.cross_entropy(logits.flatten(0, 1), batch["answer"].flatten())

    centres = F.pad(torch.randn(1280, 4, 1, 4), (0, 8))
    spread = torch.tensor([0.3] * 4 + [1.5] * 8)
    points = centres + spread * torch.randn(1280, 4, 4, 12)
    answer = torch.rand(1280, 4).argsort(1)
    query = points[torch.arange(1280)[:, None], answer, 3]
    data = loaders(support=points[:, :, :3], query=query, answer=answer, batch_size=16)
    return make_run(Task(mlp(12, 32, 8), loss, lr=5e-3), data)


@case()
def masked_autoregressive_density():
    """MADE predicts its own input, and masks keep each pixel from seeing itself."""

    class Masked(nn.Linear):
        def __init__(self, mask):
            super().__init__(*mask.T.shape)
            self.register_buffer("mask", mask.float())

        def forward(self, x):
            return F.linear(x, self.weight * self.mask, self.bias)

    def loss(net, batch):
        (pixels,) = batch
        return F.binary_cross_entropy_with_logits(net(2 * pixels - 1), pixels)

    order, degree = torch.arange(64), torch.arange(96) % 63
    net = nn.Sequential(
        Masked(degree[:, None] >= order), nn.GELU(), Masked(order[:, None] > degree)
    )
    x, _ = digits()
    return make_run(Task(net, loss, lr=5e-3), loaders((x > 0.3).float()))


@case()
def inpainting_of_hidden_blocks():
    """Random blocks of each image are hidden, and the loss counts only those."""

    def loss(net, batch):
        (image,) = batch
        hidden = F.interpolate((torch.rand(len(image), 1, 4, 4) < 0.4).to(image), scale_factor=2)
        error = (net(image * (1 - hidden)) - image).square()
        return (error * hidden).sum() / hidden.sum()

    x, _ = digits(1, 8, 8)
    return make_run(Task(Autoencoder(16), loss, AdamW), loaders(x), 180)


@case()
def preferences_against_a_frozen_reference():
    """Direct preference optimisation, whose loss starts at exactly log 2."""

    def likelihood(net, tokens):
        return -F.cross_entropy(net(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none").sum(1)

    def loss(net, batch):
        chosen, rejected = (
            likelihood(net["policy"], batch[key]) - likelihood(net["reference"], batch[key])
            for key in ("chosen", "rejected")
        )
        return -F.logsigmoid(0.2 * (chosen - rejected)).mean()

    tokens = chain(3200, 9)
    policy = pretrained(TemporalConvNet(), classify, tokens[:, :-1], tokens[:, 1:], steps=40)
    reference = deepcopy(policy).requires_grad_(False).eval()
    pairs = tokens.view(-1, 2, 9)
    best = (pairs[..., 1:] < VOCAB // 2).sum(2).argmax(1)
    rows = torch.arange(len(pairs))
    data = loaders(chosen=pairs[rows, best], rejected=pairs[rows, 1 - best], batch_size=24)
    net = nn.ModuleDict({"policy": policy, "reference": reference})
    return make_run(Task(net, loss, AdamW), data, 120)


@case()
def redundancy_reduction_between_two_views():
    """Barlow Twins pulls the cross-correlation of two noisy views towards the identity."""

    def loss(net, batch):
        (x,) = batch
        a, b = (net(x + 0.3 * torch.randn_like(x)) for _ in range(2))
        error = (a.T @ b / len(x) - torch.eye(12).to(x)).square()
        return error.trace() + 0.1 * (error.sum() - error.trace())

    net = nn.Sequential(
        nn.Linear(64, 48, bias=False),
        nn.BatchNorm1d(48),
        nn.ReLU(),
        nn.Linear(48, 12, bias=False),
        nn.BatchNorm1d(12, affine=False),
    )
    x, _ = digits()
    return make_run(Task(net, loss), loaders(x, batch_size=64, n_train=1536), 150)


@case()
def vector_field_fitted_through_a_solver():
    """A neural ODE learns a damped pendulum through four midpoint steps."""

    def solve(field, state):
        for _ in range(4):
            state = state + 0.25 * field(state + 0.125 * field(state))
        return state

    def pendulum(state):
        angle, speed = state.unbind(1)
        return torch.stack([speed, -2 * angle.sin() - 0.2 * speed], 1)

    def loss(net, batch):
        start, end = batch
        return F.l1_loss(solve(net, start), end)

    start = torch.randn(1600, 2)
    model = Task(mlp(2, 32, 2, act=nn.Tanh), loss, lr=1e-2)
    return make_run(model, loaders(start, solve(pendulum, start)), 150)


@case()
def hypernetwork_writes_a_linear_model():
    """One network turns a context into the weights that are applied to the features."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.writer = mlp(3, 32, 7, act=nn.SiLU)

        def forward(self, context, x):
            weight, bias = self.writer(context).split([6, 1], 1)
            return (weight * x).sum(1, keepdim=True) + bias

    context, x = torch.randn(2000, 3), torch.randn(2000, 6)
    y = ((context @ torch.randn(3, 6)).tanh() * x).sum(1) / 2 + 0.2 * torch.randn(2000)
    return make_run(Task(Net(), regress, RAdam, lr=2e-2), loaders(context, x, y))


@case()
def attention_pooling_over_padded_bags():
    """A softmax pools bags of tokens, with -inf on the padding, before a cross-entropy."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16, padding_idx=0)
            self.score = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
            self.head = nn.Linear(16, 4)

        def forward(self, tokens):
            h = self.embed(tokens)
            scores = self.score(h).masked_fill((tokens == 0)[..., None], -torch.inf)
            return self.head((scores.softmax(1) * h).sum(1))

    x, y = topics(length=16)
    x = x * (torch.arange(16) < torch.randint(4, 17, (len(x), 1)))
    return make_run(Task(Net(), classify, lr=1e-2), loaders(x, y))


@case()
def focal_loss_from_logits_with_a_prior():
    """A focal loss takes a sigmoid for its weights only, and the bias starts at the prior."""

    def loss(net, batch):
        x, tags = batch
        logits = net(x)
        missed = (logits.sigmoid() - tags).square()
        return (missed * F.binary_cross_entropy_with_logits(logits, tags, reduction="none")).mean()

    net = mlp(12, 32, 6, act=nn.Hardswish)
    nn.init.constant_(net[-1].bias, -1.1)
    return make_run(Task(net, loss, AdamW), loaders(*tagged(), batch_size=48))
