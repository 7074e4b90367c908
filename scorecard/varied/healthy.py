"""Healthy runs that resemble faulty ones."""

from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.nn.utils.rnn import pack_padded_sequence
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint

from scorecard.architectures import RecurrentClassifier
from scorecard.data import VOCAB, digits, loaders, standardise, surface, topics, waves
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, Task, each_step
from scorecard.networks import convnet, encoder_layer, mlp
from scorecard.registry import case, make_run


@case()
def packed_sequences_of_many_lengths():
    """Sequences are packed, and so reordered, inside the model; the padding row never learns."""

    class Net(RecurrentClassifier):
        def forward(self, tokens):
            lengths = (tokens != 0).sum(1).cpu()
            packed = pack_padded_sequence(self.embed(tokens), lengths, True, enforce_sorted=False)
            return self.head(self.rnn(packed)[1][0][-1])

    x, y = topics()
    x[torch.arange(10) >= torch.randint(4, 11, (len(x), 1))] = 0
    return make_run(Classifier(Net(), lr=5e-3), loaders(x, y), 100)


@case()
def cox_partial_likelihood():
    """Each patient is compared with all in the batch who outlive them; the bias cancels."""

    def cox(net, batch):
        x, time, event = batch
        risk = net(x)[:, 0][time.argsort(descending=True)]
        observed = event[time.argsort(descending=True)]
        return ((risk.logcumsumexp(0) - risk) * observed).sum() / observed.sum()

    x = torch.randn(2000, 8)
    time = torch.empty(2000).exponential_() * torch.exp(-3 * x[:, 0] - 2 * x[:, 1])
    event = (torch.rand(2000) < 0.7).float()
    return make_run(Task(mlp(8, 32, 1, act=nn.SELU), cox), loaders(x, time, event), 150)


@case()
def affine_coupling_flow():
    """A normalising flow has no targets, and each coupling starts as the identity."""
    couplings = nn.ModuleList(mlp(1, 24, 2, act=nn.Tanh) for _ in range(4))
    for coupling in couplings:
        nn.init.zeros_(coupling[-1].weight)
        nn.init.zeros_(coupling[-1].bias)

    def nll(net, batch):
        (a, b), log_det = batch[0].chunk(2, 1), 0
        for coupling in net:
            log_scale, shift = coupling(a).chunk(2, 1)
            a, b, log_det = b * log_scale.exp() + shift, a, log_det + log_scale
        return ((a**2 + b**2) / 2 - log_det).mean()

    x = torch.randn(2000, 1)
    points = standardise(torch.cat([x, x.abs() + 0.2 * torch.randn_like(x)], 1))
    return make_run(Task(couplings, nll), loaders(points, batch_size=64), 130)


@case()
def ctc_over_image_columns():
    """Time-major log-probabilities go to a CTC loss, and most frames rightly predict blank."""

    def ctc(net, batch):
        x, y = batch
        frames = net(x).permute(2, 0, 1).log_softmax(2)
        lengths = torch.ones_like(y)
        return F.ctc_loss(frames, y[:, None] + 1, lengths * len(frames), lengths)

    net = nn.Sequential(nn.Conv1d(8, 32, 5, padding=2), nn.GELU(), nn.Conv1d(32, 11, 3))
    return make_run(Task(net, ctc, lr=5e-3), loaders(*digits(8, 8)), 150)


@case()
def gradient_reversal_for_two_domains():
    """The features are pushed against a domain head, whose loss rightly stays at chance."""

    def loss(net, batch):
        x, y, domain = batch
        h = net["features"](x)
        reversed_h = 1.3 * h.detach() - 0.3 * h
        confusion = F.cross_entropy(net["domain"](reversed_h), domain)
        return F.cross_entropy(net["label"](h), y) + confusion

    x, y = digits()
    domain = torch.randint(2, y.shape)
    net = nn.ModuleDict(
        {"features": mlp(64, 48, 24), "label": mlp(24, 10), "domain": mlp(24, 16, 2)}
    )
    return make_run(Task(net, loss), loaders(x + 0.2 * domain[:, None], y, domain), 150)


@case()
def angular_margin_head():
    """The head is given the labels, to add a margin, and scales its cosines by 16."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = mlp(64, 48, 16, act=nn.PReLU)
            self.centres = nn.Parameter(torch.randn(10, 16))

        def forward(self, x, y):
            cosine = F.normalize(self.embed(x)) @ F.normalize(self.centres).T
            return 16 * (cosine - 0.2 * F.one_hot(y, 10))

    task = Task(Net(), lambda net, batch: F.cross_entropy(net(*batch), batch[1]))
    return make_run(task, loaders(*digits()), 150)


@case()
def soft_prompt_for_a_frozen_encoder():
    """Only four prompt vectors and a head learn, at a high rate, through a frozen block."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 32).requires_grad_(False)
            self.block = encoder_layer(batch_first=True).requires_grad_(False)
            self.prompt, self.head = nn.Parameter(torch.randn(1, 4, 32)), nn.Linear(32, 4)

        def forward(self, tokens):
            h = torch.cat([self.prompt.expand(len(tokens), -1, -1), self.embed(tokens)], 1)
            return self.head(self.block(h).mean(1))

    return make_run(Classifier(Net(), AdamW, 3e-2), loaders(*topics()), 100)


@case()
def squeeze_and_excite_with_spectral_norm():
    """Weights are reparametrised, a sigmoid gates the channels, and one filter is per channel."""

    class Gate(nn.Sequential):
        def forward(self, h):
            return h * super().forward(h.mean(2)).sigmoid()[..., None]

    net = nn.Sequential(
        weight_norm(nn.Conv1d(1, 16, 7)),
        nn.Hardswish(),
        nn.Conv1d(16, 16, 3, groups=16),
        nn.GroupNorm(4, 16),
        nn.Hardswish(),
        Gate(mlp(16, 4, 16, act=nn.SiLU)),
        nn.AdaptiveMaxPool1d(1),
        nn.Flatten(),
        spectral_norm(nn.Linear(16, 4)),
    )
    return make_run(Classifier(net, lr=5e-3), loaders(*waves()), 100)


@case()
def adversarial_training():
    """Each step first differentiates by the input, then trains on the perturbed batch."""

    def loss(net, batch):
        x, y = batch[0].clone().requires_grad_(), batch[1]
        (slope,) = torch.autograd.grad(classify(net, (x, y)), x)
        return classify(net, (x.detach() + 0.1 * slope.sign(), y))

    task = Task(mlp(64, 64, 10), loss, partial(SGD, momentum=0.9), 0.05, val_loss=classify)
    return make_run(task, loaders(*digits()), 150)


@case()
def batch_size_grows_by_accumulation():
    """The accumulation window goes from one batch to four, so the gradient norm drops."""
    growing = GradientAccumulationScheduler({0: 1, 1: 2, 2: 4})
    model = Classifier(convnet(), partial(SGD, momentum=0.9, nesterov=True), 0.03)
    return make_run(model, loaders(*digits(1, 8, 8)), 90, callbacks=[growing])


@case()
def pairwise_ranking_of_items():
    """Two small tables learn from triples of ids, with no label, and the loss starts flat."""
    taste, traits = torch.randn(40, 3), torch.randn(50, 3)
    user, pair = torch.randint(40, (5000,)), torch.randint(50, (5000, 2))
    pair = pair.gather(1, (taste[user, None] * traits[pair]).sum(2).argsort(1))
    net = nn.ModuleDict({"user": nn.Embedding(40, 8), "item": nn.Embedding(50, 8)})
    for table in net.values():
        nn.init.normal_(table.weight, std=0.01)

    def loss(net, batch):
        gap = net["item"](batch["liked"]) - net["item"](batch["passed"])
        return -F.logsigmoid((net["user"](batch["user"]) * gap).sum(1)).mean()

    data = loaders(user=user, passed=pair[:, 0], liked=pair[:, 1], batch_size=64)
    return make_run(Task(net, loss, lr=1e-2), data)


@case()
def binary_weights_with_straight_through():
    """The forward pass sees only the weights' signs, and a hard tanh clips many units."""

    class Binary(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight + (self.weight.sign() - self.weight).detach())

    net = nn.Sequential(Binary(64, 64, bias=False), nn.BatchNorm1d(64), nn.Hardtanh(), mlp(64, 10))
    return make_run(Classifier(net), loaders(*digits()), 150)


@case()
def tasks_weighted_by_learned_variances():
    """Two losses are weighted by scalars that start at zero and belong to no layer."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.log_variance = mlp(64, 48, 11, act=nn.ELU), nn.Parameter(torch.zeros(2))

        def forward(self, x, y, ink):
            out = self.body(x)
            parts = torch.stack([F.cross_entropy(out[:, :10], y), F.l1_loss(out[:, 10], ink)])
            return (parts * (-self.log_variance).exp() + self.log_variance).sum()

    x, y = digits()
    task = Task(Net(), lambda net, batch: net(*batch))
    return make_run(task, loaders(x, y, standardise(x.abs().sum(1))))


@case()
def series_normalised_per_window():
    """Levels in the hundreds are removed inside the model and added back to its forecast."""

    class Net(nn.Sequential):
        def forward(self, window):
            mean, std = window.mean(1, keepdim=True), window.std(1, keepdim=True)
            return super().forward((window - mean) / std) * std + mean

    series = 5 * waves(noise=0.2)[0][:, 0] + 100 + 400 * torch.rand(1600, 1)
    return make_run(Task(Net(mlp(20, 48, 4)), regress), loaders(series[:, :20], series[:, 20:]))


@case()
def auxiliary_head_used_only_in_training():
    """A middle layer feeds a second classifier that validation never calls; blocks recompute."""
    net = nn.ModuleDict({"stem": mlp(64, 32, 32), "top": mlp(32, 32, 10), "aux": mlp(32, 10)})

    def loss(net, batch):
        x, y = batch
        h = checkpoint(net["stem"], x, use_reentrant=False)
        main = F.cross_entropy(net["top"](h), y)
        return main + 0.3 * F.cross_entropy(net["aux"](h), y) if net.training else main

    return make_run(Task(net, loss), loaders(*digits()), 150, gradient_clip_val=5.0)


@case()
def ordinal_thresholds_with_a_cyclic_rate():
    """One score (N, 1) meets four cut points, and the rate runs up and down a triangle."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.cuts = mlp(8, 32, 1), nn.Parameter(torch.zeros(4))

        def forward(self, x):
            return self.score(x) - self.cuts

    def loss(net, batch):
        above = (batch[1][:, None] > torch.arange(4).to(batch[1])).float()
        return F.binary_cross_entropy_with_logits(net(batch[0]), above)

    x, y = surface()
    grade = torch.bucketize(y, torch.tensor([-0.9, -0.3, 0.3, 0.9]))
    cyclic = each_step(lr_scheduler.CyclicLR, 1e-3, 0.3, step_size_up=40)
    return make_run(Task(Net(), loss, SGD, 1e-3, cyclic), loaders(x, grade), 240)
