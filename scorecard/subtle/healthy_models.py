"""Healthy runs whose forward pass or loss looks like a fault."""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from scorecard.architectures import RecurrentLanguageModel
from scorecard.data import VOCAB, chain, digits, loaders
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case()
def validation_averages_dropout_draws():
    """Validation switches dropout back on, and averages five Monte Carlo draws."""

    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            x, y = batch
            self.net[2].train()
            mean = torch.stack([self(x).softmax(1) for _ in range(5)]).mean(0)
            self.log("val_loss", F.nll_loss(mean.log(), y))

    net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10))
    return make_run(Model(net, lr=1e-2), loaders(*digits()), 60)


@case()
def corpus_cut_into_time_major_slices():
    """The loader deals out 16 moments of a corpus at a time, and its columns are the samples."""
    corpus = chain(24, 640).T
    moments = list(pairwise(corpus))
    data = DataLoader(moments[:576], 16), DataLoader(moments[576:], 16)
    return make_run(Task(RecurrentLanguageModel(), classify, lr=2e-2), data, 60)


@case()
def patch_pasted_from_the_next_image():
    """CutMix pastes a patch of another image into each, and weighs both labels by area."""

    def loss(net, batch):
        x, y = batch
        top, left = torch.randint(5, (2,)).tolist()
        patch = (..., slice(top, top + 4), slice(left, left + 4))
        mixed = x.clone()
        mixed[patch] = x.roll(1, 0)[patch]
        logits = net(mixed)
        return 0.75 * F.cross_entropy(logits, y) + 0.25 * F.cross_entropy(logits, y.roll(1, 0))

    net = nn.Sequential(nn.Flatten(), *mlp(64, 32, 10))
    return make_run(Task(net, loss, lr=1e-2, val_loss=classify), loaders(*digits(8, 8)), 60)


@case()
def experts_drop_samples_over_capacity():
    """Each expert takes the first samples that choose it, so one sample can displace another."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.router = nn.Linear(64, 24), nn.Linear(24, 4)
            self.experts = nn.ModuleList(mlp(24, 24, 24) for _ in range(4))
            self.head = nn.Linear(24, 10)

        def forward(self, x):
            h = self.stem(x)
            gates = self.router(h).softmax(1)
            chosen = F.one_hot(gates.argmax(1), 4)
            admitted = chosen * (chosen.cumsum(0) <= max(len(x) // 4, 1))
            outputs = torch.stack([expert(h) for expert in self.experts], 1)
            return self.head(h + ((gates * admitted)[..., None] * outputs).sum(1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits()), 50)


@case()
def sentence_decoded_from_a_sampled_latent():
    """A VAE's encoder reads the whole sentence, so its latent rightly tells the decoder the end."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.encoder = nn.GRU(16, 32, batch_first=True)
            self.decoder = nn.GRU(16, 16, batch_first=True)
            self.posterior, self.head = nn.Linear(32, 32), nn.Linear(16, VOCAB)

        def forward(self, tokens):
            h = self.embed(tokens)
            mean, log_std = self.posterior(self.encoder(h)[1]).chunk(2, -1)
            latent = mean + log_std.exp() * torch.randn_like(mean)
            divergence = ((mean**2 + (2 * log_std).exp() - 1) / 2 - log_std).mean()
            start = latent.transpose(0, 1)
            return self.head(self.decoder(h[:, :-1] + start, latent)[0]), divergence

    def loss(net, batch):
        (tokens,) = batch
        logits, divergence = net(tokens)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) + 0.1 * divergence

    return make_run(Task(Net(), loss, lr=2e-2), loaders(chain(length=8)), 50)


@case()
def contrast_against_a_queue_of_keys():
    """As in MoCo, the right key is class 0, and the loss rises as real keys fill the queue."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.query = mlp(64, 48, 32)
            self.key = copy.deepcopy(self.query).requires_grad_(False)
            self.register_buffer("queue", F.normalize(torch.randn(256, 32)))

        def forward(self, x):
            query = F.normalize(self.query(x + 0.3 * torch.randn_like(x)))
            key = F.normalize(self.key(x + 0.3 * torch.randn_like(x)))
            logits = torch.cat([(query * key).sum(1, keepdim=True), query @ self.queue.T], 1)
            if self.training:
                self.queue = torch.cat([key, self.queue])[:256]
            return logits / 0.1, query @ key.T / 0.1

    class Model(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            for key, query in zip(
                self.net.key.parameters(), self.net.query.parameters(), strict=True
            ):
                key.lerp_(query.detach(), 0.05)

    def loss(net, batch):
        logits, _ = net(*batch)
        return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))

    def within_the_batch(net, batch):
        _, logits = net(*batch)
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    x, _ = digits()
    return make_run(Model(Net(), loss, lr=1e-3, val_loss=within_the_batch), loaders(x), 120)


@case()
def trend_and_season_start_as_averages():
    """As in DLinear, two output layers side by side start with every weight at 1 / length."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.season, self.trend = nn.Linear(24, 6), nn.Linear(24, 6)
            for layer in (self.season, self.trend):
                nn.init.constant_(layer.weight, 1 / 24)

        def forward(self, x):
            trend = F.avg_pool1d(x, 5, 1, 2, count_include_pad=False)
            return self.season(x - trend) + self.trend(trend)

    angle = 0.5 * torch.arange(30) + 2 * torch.pi * torch.rand(1500, 1, 1)
    series = angle.sin() + 0.5 * torch.randn(1500, 1, 1) + 0.3 * torch.randn(1500, 1, 30)
    return make_run(Task(Net(), regress, lr=1e-2), loaders(*series.split([24, 6], 2)), 60)
