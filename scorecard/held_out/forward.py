"""Runs with a fault in the forward pass, its initialisation or the loss."""

from collections import OrderedDict
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from scorecard.architectures import UNet, layers_of, pretrained, wave_convnet
from scorecard.data import VOCAB, chain, digits, loaders, surface, waves
from scorecard.held_out.parts import Autoencoder, Forecaster, clouds, seasons
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, LanguageModel, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("batch-mixing")
def backward_reading_flips_the_batch(mended=False):
    """One GRU reads each signal both ways, but the batch-first input is reversed on axis 0."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(1, 16, batch_first=True)
            self.head = nn.Linear(16, 4)

        def forward(self, signal):
            x = signal.mT
            ahead, back = self.rnn(x)[1][0], self.rnn(x.flip(1 if mended else 0))[1][0]
            return self.head(ahead + back)

    return make_run(Classifier(Net(), lr=2e-2), loaders(*waves(length=12, noise=0.3)), 120)


@case("future-leak")
def token_mixing_keeps_the_upper_triangle(mended=False):
    """A next-token model masks its position-mixing matrix with triu where tril is needed."""

    class Net(nn.Module):
        def __init__(self, width=32):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, width)
            self.norm = nn.LayerNorm(width)
            self.mixing = nn.Parameter(0.02 * torch.randn(12, 12))
            self.value = nn.Linear(width, width)
            self.head = mlp(width, 48, VOCAB, act=nn.GELU)

        def forward(self, tokens):
            h = self.embed(tokens)
            mixing = self.mixing.tril() if mended else self.mixing.triu()
            return self.head(h + mixing @ self.value(self.norm(h)))

    return make_run(LanguageModel(Net()), loaders(input_ids=chain()), 150)


@case("eval-mode")
def training_accuracy_measured_in_eval_mode(mended=False):
    """The training step calls eval() to log a clean accuracy, and never switches back."""

    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx % 20 == 5:
                self.eval()
                with torch.no_grad():
                    self.log("train_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())
                if mended:
                    self.train()
            return loss

    net = nn.Sequential()
    for a, b in pairwise((64, 48, 48, 48, 48, 48)):
        net.extend([nn.Linear(a, b, bias=False), nn.BatchNorm1d(b), nn.ReLU(), nn.Dropout(0.1)])
    net.append(nn.Linear(48, 10))
    return make_run(Model(net, SGD, lr=0.05), loaders(*digits()), 150)


@case("symmetric-init")
def lower_bound_lacks_its_minus_sign(mended=False):
    """Weights are drawn uniformly between bound and bound, and the biases start at zero."""
    net = mlp(8, 24, 24, 1, act=nn.SiLU)
    for layer in layers_of(net):
        bound = 1 / layer.in_features**0.5
        nn.init.uniform_(layer.weight, -bound if mended else bound, bound)
        nn.init.zeros_(layer.bias)
    return make_run(Task(net, regress, lr=1e-2), loaders(*surface()))


@case("activation-scale", also_fair=("vanishing-gradient",))
def he_variance_passed_as_the_deviation(mended=False):
    """He initialisation is written by hand without the square root."""
    net = wave_convnet(depth=6, width=10)
    for layer in layers_of(net):
        variance = 2 / layer.weight[0].numel()
        nn.init.normal_(layer.weight, std=variance**0.5 if mended else variance)
        nn.init.zeros_(layer.bias)
    return make_run(Classifier(net, partial(SGD, momentum=0.9), lr=1e-2), loaders(*waves()), 150)


@case("dead-units", "net.head", also_fair=("no-gradient",))
def backbone_keeps_its_log_softmax(mended=False):
    """A reused classifier still ends in LogSoftmax, so the new head's ReLU sees only negatives."""
    x, y = digits()
    backbone = pretrained(mlp(64, 32, 10, act=nn.GELU), classify, x, y).append(nn.LogSoftmax(1))
    head = nn.Sequential(nn.ReLU(), nn.Linear(10, 2))
    net = nn.Sequential(OrderedDict(backbone=backbone[:-1] if mended else backbone, head=head))
    return make_run(Classifier(net), loaders(x, y % 2), 150)


@case("saturated-units", "net.1")
def tanh_output_for_unscaled_pixels(mended=False):
    """A decoder ends in tanh, though its targets are ink levels from 4 to 20."""
    x, _ = digits(1, 8, 8)
    net = nn.Sequential(Autoencoder(), nn.Identity() if mended else nn.Tanh())
    return make_run(Task(net, regress, lr=1e-2), loaders(x, 8 * (x + 0.6) + 4), 150)


@case("double-softmax")
def softmax2d_ends_a_segmentation_network(mended=False):
    """A U-Net ends in Softmax2d, and its output goes to a pixelwise cross-entropy."""

    def loss(net, batch):
        return F.cross_entropy(net(batch["image"]), batch["classes"])

    x, _ = digits(1, 8, 8)
    classes = torch.bucketize(x[:, 0], torch.tensor([-0.4, 0.2, 0.9]))
    net = nn.Sequential(UNet(outputs=4), nn.Identity() if mended else nn.Softmax2d())
    data = loaders(image=x + 0.1 * torch.randn_like(x), classes=classes, batch_size=16)
    return make_run(Task(net, loss, lr=1e-2), data, 150)


@case("double-softmax")
def vote_shares_matched_without_the_logarithm(mended=False):
    """Predicted shares go to kl_div as probabilities, where it expects their logarithms."""

    def divergence(net, batch, normalise=F.log_softmax):
        x, shares = batch
        return F.kl_div(normalise(net(x), dim=1), shares, reduction="batchmean")

    x = torch.randn(2000, 12)
    shares = (x @ torch.randn(12, 6) / 3 + 0.3 * torch.randn(2000, 6)).softmax(1)
    loss = divergence if mended else partial(divergence, normalise=F.softmax)
    model = Task(mlp(12, 32, 6, act=nn.LeakyReLU), loss, val_loss=divergence)
    return make_run(model, loaders(x, shares))


@case("loss-broadcast")
def huber_loss_on_an_unsqueezed_forecast(mended=False):
    """A GRU's (N, 1) forecasts meet (N,) targets in the Huber loss."""

    def loss(net, batch):
        window, following = batch
        return F.huber_loss(net(window).squeeze(1) if mended else net(window), following)

    model = Task(Forecaster(), loss, lr=1e-2, val_loss=regress)
    return make_run(model, loaders(*seasons()), 150)


@case("loss-broadcast")
def pair_distances_keep_their_dimension(mended=False):
    """A contrastive loss multiplies (N, 1) distances by (N,) same-class flags."""

    def contrast(net, batch, keepdim=False):
        left, right, same = batch
        distance = F.pairwise_distance(net(left), net(right), keepdim=keepdim)
        return (same * distance.square() + (1 - same) * F.relu(2 - distance).square()).mean()

    points, y = clouds(3200)
    x = points.square().mean(1).log()
    data = loaders(x[::2], x[1::2], (y[::2] == y[1::2]).float())
    model = Task(mlp(3, 32, 8), partial(contrast, keepdim=not mended), val_loss=contrast)
    return make_run(model, data)
