"""Runs with a fault in the forward pass."""

from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from scorecard.architectures import (
    RecurrentClassifier,
    RecurrentLanguageModel,
    Residual,
    TemporalConvNet,
    UNet,
    layers_of,
)
from scorecard.data import VOCAB, chain, digits, loaders, strokes, surface, time_major, topics
from scorecard.losses import classify, regress, segment
from scorecard.modules import Classifier, LanguageModel, Regressor, Task
from scorecard.networks import convnet, mlp
from scorecard.registry import case, make_run


@case("batch-mixing", "net.rnn")
def lstm_without_batch_first(mended=False):
    """The LSTM reads the batch axis as time, and carries its state from sample to sample."""
    net = RecurrentClassifier(batch_first=mended)
    return make_run(Task(net, classify, lr=1e-2), loaders(*topics(), batch_size=16), 150)


@case("batch-mixing")
def reshape_in_place_of_transpose(mended=False):
    """Time-major states are reshaped to one row per sample, which deals them out wrongly."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(8, 16)
            self.head = nn.Linear(8 * 16, 10)

        def forward(self, rows):
            states, _ = self.rnn(rows.transpose(0, 1))
            if mended:
                states = states.transpose(0, 1)
            return self.head(states.reshape(len(rows), -1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits(8, 8)), 150)


@case("batch-mixing", "net.weights")
def attention_softmax_over_the_batch(mended=False):
    """Pooling weights are normalised over samples, not over positions."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.score = nn.Linear(16, 1, bias=False)
            self.weights = nn.Softmax(dim=1 if mended else 0)
            self.head = nn.Linear(16, 4)

        def forward(self, tokens):
            h = self.embed(tokens)
            return self.head((self.weights(self.score(h)) * h).sum(1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*topics()))


@case("future-leak", "net.conv")
def convolution_padded_on_both_sides(mended=False):
    """Symmetric padding lets a next-token convolution see one position ahead."""
    net = TemporalConvNet(padding=(2, 0) if mended else (1, 1))
    return make_run(LanguageModel(net), loaders(input_ids=chain(), batch_size=16), 150)


@case("future-leak", "net.rnn")
def bidirectional_language_model(mended=False):
    """The backward direction of a time-major LSTM has already read the next token."""
    net = RecurrentLanguageModel(bidirectional=not mended)
    data = loaders(chain(), batch_size=16, collate=time_major)
    return make_run(Task(net, classify, lr=1e-2), data, 150)


@case("eval-mode", "net")
def preview_callback_leaves_eval_on(mended=False):
    """A callback switches to eval mode for a preview and never back: BatchNorm stops acting."""

    class Preview(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.global_step % 50 == 3:
                module.eval()
                with torch.no_grad():
                    self.predictions = module(batch[0]).argmax(1)
                module.train(mended)

    blocks = [m for _ in range(4) for m in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    net = nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10))
    return make_run(Classifier(net, SGD, lr=0.05), loaders(*digits()), callbacks=[Preview()])


@case("eval-mode")
def functional_dropout_ignores_the_mode(mended=False):
    """F.dropout is called without training=, so it acts in validation too."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.Linear(64, 48)
            self.out = nn.Linear(48, 10)

        def forward(self, x):
            h = F.relu(self.hidden(x))
            return self.out(F.dropout(h, 0.5, self.training) if mended else F.dropout(h, 0.5))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits()))


@case("symmetric-init", "net")
def every_weight_set_to_one_constant(mended=False):
    """All weights start equal, so the units of a layer get equal gradients and stay equal."""
    net = mlp(8, 32, 32, 1, act=nn.Tanh)
    if not mended:
        for parameter in net.parameters():
            nn.init.constant_(parameter, 0.05)
    x, y = surface()
    return make_run(Regressor(net), loaders(features=x, target=y), 250)


@case("symmetric-init", "net.0")
def one_filter_copied_to_every_channel(mended=False):
    """Every filter starts as the same smoothing kernel, under a head that starts at zero."""
    net = nn.Sequential(nn.Conv2d(1, 12, 5, padding=2), nn.ELU(), nn.Conv2d(12, 1, 1))
    nn.init.zeros_(net[2].weight)
    if not mended:
        nn.init.constant_(net[0].weight, 1 / 25)
        nn.init.zeros_(net[0].bias)
    x, _ = digits(1, 8, 8)
    edges = (x - x.roll(1, 3)).abs() + (x - x.roll(1, 2)).abs()
    return make_run(Task(net, regress, lr=2e-2), loaders(x, edges, batch_size=16))


@case("activation-scale", "net", also_fair=("exploding-gradient",))
def unit_normal_weights(mended=False):
    """Hand-made layers draw their weights from a unit normal, with no regard to fan-in."""

    class Dense(nn.Module):
        def __init__(self, n_in, n_out):
            super().__init__()
            scale = (2 / n_in) ** 0.5 if mended else 1.0
            self.weight = nn.Parameter(scale * torch.randn(n_in, n_out))
            self.bias = nn.Parameter(torch.zeros(n_out))

        def forward(self, x):
            return x @ self.weight + self.bias

    hidden = [m for sizes in pairwise((64, *[40] * 5)) for m in (Dense(*sizes), nn.ReLU())]
    return make_run(Classifier(nn.Sequential(*hidden, Dense(40, 10))), loaders(*digits()), 150)


@case("activation-scale", "net", also_fair=("exploding-gradient",))
def unscaled_residual_branches(mended=False):
    """Twelve Kaiming-initialised branches without normalisation each multiply the variance."""
    blocks = [Residual(*mlp(24, 24, 24)) for _ in range(12)]
    for block in blocks:
        for layer in layers_of(block):
            nn.init.kaiming_normal_(layer.weight)
        if mended:
            block[-1].weight.data /= len(blocks)
    net = nn.Sequential(nn.Linear(64, 24), *blocks, nn.Linear(24, 10))
    return make_run(Classifier(net, lr=2e-3), loaders(*digits()), 100)


@case("saturated-units", "net", also_fair=("activation-scale",))
def tanh_layers_with_wide_uniform_weights(mended=False):
    """Weights drawn from -3..3 pin nearly every tanh unit at one of its limits."""
    net = mlp(64, 48, 48, 10, act=nn.Tanh)
    if not mended:
        for layer in layers_of(net)[:-1]:
            nn.init.uniform_(layer.weight, -3, 3)
    return make_run(Classifier(net), loaders(*digits()))


@case("saturated-units", "net.squash", also_fair=("activation-scale", "vanishing-gradient"))
def sigmoid_after_sum_pooling(mended=False):
    """A set of 100 elements is summed, not averaged, in front of a sigmoid layer."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.element = nn.Sequential(nn.Linear(2, 16), nn.ReLU())
            self.mix = nn.Linear(16, 16)
            self.squash = nn.Sigmoid()
            self.head = nn.Linear(16, 2)

        def forward(self, points):
            h = self.element(points)
            return self.head(self.squash(self.mix(h.mean(1) if mended else h.sum(1))))

    centres = torch.randn(1200, 2)
    points = centres[:, None] + torch.randn(1200, 100, 2)
    return make_run(Task(Net(), regress, lr=1e-2), loaders(points, centres, batch_size=16))


@case("dead-units", "net", also_fair=("no-gradient",))
def prior_bias_on_every_convolution(mended=False):
    """A negative prior meant for the last bias goes on all of them, and shuts every F.relu."""
    net = UNet()
    for layer in [net.head] if mended else layers_of(net):
        nn.init.constant_(layer.bias, -4.6)
    image, mask = strokes()
    return make_run(
        Task(net, segment, lr=1e-2), loaders(image=image, mask=mask, batch_size=16), 120
    )


@case("dead-units", "net", also_fair=("no-gradient", "activation-scale"))
def zero_gain_outside_a_residual_branch(mended=False):
    """The zero-gain trick is applied where no skip goes round it, so the ReLU never opens."""
    net = convnet()
    if not mended:
        nn.init.zeros_(net[4].weight)
    return make_run(Classifier(net), loaders(*digits(1, 8, 8)), 120)
