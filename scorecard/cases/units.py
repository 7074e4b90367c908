"""Dead, saturated and identical units, and sparse, clipped or constant ones that do no harm."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.optim import SGD

from scorecard.architectures import Denoiser, UNet, layers_of
from scorecard.data import (
    diabetes,
    digits,
    loaders,
    ring,
    standardise,
    strokes,
    surface,
    topics,
    waves,
)
from scorecard.losses import denoise, regress, segment
from scorecard.modules import Classifier, Regressor, Task
from scorecard.networks import convnet, mlp
from scorecard.registry import case, make_run


@case(
    "dead-units",
    "net.5",
    "https://github.com/ProteomicsML/ProteomicsML/pull/203",
    also_fair=("no-gradient",),
    essential=True,
)
def relu_on_regression_output(mended=False):
    """The output ReLU starts below zero for every sample, so it passes no gradient."""
    x, y = diabetes()
    net = mlp(10, 32, 32, 1).append(nn.Softplus() if mended else nn.ReLU())
    nn.init.uniform_(net[4].weight, -0.2, 0.05)
    nn.init.zeros_(net[4].bias)
    return make_run(Regressor(net, lr=3e-3), loaders(features=x, target=y - y.min()))


@case("output-range", "net")
def relu_after_the_class_scores(mended):
    """A loop puts a ReLU after every layer, the last included, and a few classes never score."""
    net = mlp(64, 48, 10)
    if not mended:
        net.append(nn.ReLU())
    return make_run(Classifier(net, lr=1e-2), loaders(*digits()), 120)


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


@case()
def relu_units_for_rare_words():
    """Inputs are sparse counts and the biases negative, so each unit fires for few samples."""
    tokens, y = topics(4000, length=4, vocab=64, signal=0.8)
    net = mlp(64, 64, 4)
    nn.init.constant_(net[0].bias, -0.25)
    counts = F.one_hot(tokens, 64).sum(1).float()
    return make_run(Classifier(net), loaders(counts, y, batch_size=8), 300)


@case("dead-units", "net", also_fair=("no-gradient",))
def mean_subtracted_again_in_the_bias(mended):
    """An input mean is folded into the first bias of a network whose inputs are centred."""
    net = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU6(inplace=True), nn.MaxPool2d(2), nn.Flatten(), mlp(72, 10)
    )
    if not mended:
        net[0].bias.data -= 4.9 * net[0].weight.data.abs().sum((1, 2, 3))
    return make_run(Classifier(net), loaders(*digits(1, 8, 8)), 120)


@case("dead-units", "net", also_fair=("no-gradient",))
def uniform_weights_below_zero(mended=False):
    """An initialiser subtracts 1 in place of 0.5, so one layer has no positive weight."""
    net = nn.Sequential(*mlp(64, 48, 48, 32, 10, act=partial(nn.ReLU, inplace=True)))
    net[2].weight.data = 0.4 * (torch.rand(48, 48) - (0.5 if mended else 1))
    return make_run(Classifier(net), loaders(*digits()), 150)


@case(essential=True)
def sparse_relu_autoencoder():
    """An L1 penalty makes most ReLU outputs zero, and the target is the input."""

    class Model(Regressor):
        def compute_loss(self, batch):
            (x,) = batch
            code = self.net[:2](x)
            return F.mse_loss(self.net[2](code), x) + 0.5 * code.mean()

    x, _ = digits()
    return make_run(Model(mlp(64, 48, 64), lr=3e-3), loaders(x - x.mean(0)), 300)


@case("dead-units", "net", also_fair=("no-gradient", "activation-scale"))
def zero_gain_outside_a_residual_branch(mended=False):
    """The zero-gain trick is applied where no skip goes round it, so the ReLU never opens."""
    net = convnet()
    if not mended:
        nn.init.zeros_(net[4].weight)
    return make_run(Classifier(net), loaders(*digits(1, 8, 8)), 120)


@case(source="https://github.com/ckczzj/PDAE/issues/3", essential=True)
def zero_gamma_residual_blocks():
    """Each block's last norm gain starts at zero, so the block has no gradient at first."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1 = nn.Linear(32, 32, bias=False)
            self.bn1 = nn.BatchNorm1d(32)
            self.fc2 = nn.Linear(32, 32, bias=False)
            self.bn2 = nn.BatchNorm1d(32)
            nn.init.zeros_(self.bn2.weight)

        def forward(self, x):
            return F.relu(x + self.bn2(self.fc2(F.relu(self.bn1(self.fc1(x))))))

    net = nn.Sequential(nn.Linear(64, 32), *(Block() for _ in range(4)), nn.Linear(32, 10))
    model = Classifier(net, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(*digits(), batch_size=48))


@case("saturated-units", "net", also_fair=("activation-scale",))
def tanh_layers_with_wide_uniform_weights(mended=False):
    """Weights drawn from -3..3 pin nearly every tanh unit at one of its limits."""
    net = mlp(64, 48, 48, 10, act=nn.Tanh)
    if not mended:
        for layer in layers_of(net)[:-1]:
            nn.init.uniform_(layer.weight, -3, 3)
    return make_run(Classifier(net), loaders(*digits()))


@case("saturated-units", "net", also_fair=("activation-scale",))
def positive_weights_from_rand(mended):
    """Weights come from rand, not randn, so every sum is large and the sigmoids sit at one."""
    net = mlp(64, 64, 64, 10, act=nn.Sigmoid)
    if not mended:
        for layer in layers_of(net):
            layer.weight.data = torch.rand_like(layer.weight)
    x, y = digits()
    return make_run(Classifier(net, lr=5e-3), loaders((x + 0.6) / 2, y))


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


@case("saturated-units", "net", also_fair=("activation-scale",))
def action_limit_applied_before_tanh(mended=False):
    """A policy multiplies by its limit of 100 inside the tanh, where it belongs outside."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(6, 32, 3)
            self.squash = nn.Tanh()

        def forward(self, state):
            return self.squash(self.body(state) * (1 if mended else 100))

    state = torch.randn(2000, 6)
    action = (state @ torch.randn(6, 3) / 3).tanh()
    return make_run(Task(Net(), regress), loaders(state, action))


@case()
def binary_weights_with_straight_through():
    """The forward pass sees only the weights' signs, and a hard tanh clips many units."""

    class Binary(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight + (self.weight.sign() - self.weight).detach())

    net = nn.Sequential(Binary(64, 64, bias=False), nn.BatchNorm1d(64), nn.Hardtanh(), mlp(64, 10))
    return make_run(Classifier(net), loaders(*digits()), 150)


@case("symmetric-init", "net")
def every_weight_set_to_one_constant(mended=False):
    """All weights start equal, so the units of a layer get equal gradients and stay equal."""
    net = mlp(8, 32, 32, 1, act=nn.Tanh)
    if not mended:
        for parameter in net.parameters():
            nn.init.constant_(parameter, 0.05)
    x, y = surface()
    return make_run(Regressor(net), loaders(features=x, target=y), 250)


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


@case("symmetric-init", "net")
def own_dense_layer_filled_with_a_constant(mended):
    """A hand-written layer computes x @ kernel, and every entry of the kernel starts at 0.05."""

    class Dense(nn.Module):
        def __init__(self, inputs, units):
            super().__init__()
            start = torch.randn if mended else torch.ones
            self.kernel = nn.Parameter(0.05 * start(inputs, units))

        def forward(self, x):
            return x @ self.kernel

    net = nn.Sequential(Dense(64, 24), nn.Tanh(), Dense(24, 10))
    return make_run(Classifier(net, lr=1e-2), loaders(*digits()), 80)


@case("symmetric-init", "net")
def factor_tables_filled_with_a_constant(mended=False):
    """Both embedding tables start at one constant, so all factors stay copies of one another."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = nn.Embedding(30, 8), nn.Embedding(30, 8)
            for table in (self.users, self.items):
                nn.init.normal_(table.weight, std=0.1)
                if not mended:
                    nn.init.constant_(table.weight, 0.1)

        def forward(self, user, item):
            return (self.users(user) * self.items(item)).sum(1)

    ratings = torch.randn(30, 3) @ torch.randn(3, 30) / 2
    user, item = torch.randint(30, (2, 3000))
    data = loaders(user, item, ratings[user, item] + 0.2 * torch.randn(3000), batch_size=64)
    return make_run(Task(Net(), regress, lr=3e-2), data)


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


@case()
def diffusion_with_zero_output_layer():
    """The output starts at exactly zero, time runs to 999, and the loss is noisy with a floor."""
    return make_run(Task(Denoiser(), denoise, lr=5e-3), loaders(ring(), batch_size=64), 300)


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


@case("symmetric-init", "net")
def zeros_carried_over_from_logistic_regression(mended):
    """A sigmoid network starts with all weights at zero, so its hidden units stay alike."""
    net = mlp(64, 32, 10, act=nn.Sigmoid)
    if not mended:
        for parameter in net.parameters():
            nn.init.zeros_(parameter)
    return make_run(Classifier(net, lr=1e-2), loaders(*digits()), 150)


@case()
def zero_initialised_linear_model():
    """All weights start equal, which is harmless with no hidden layer."""
    net = nn.Linear(64, 10)
    nn.init.zeros_(net.weight)
    nn.init.zeros_(net.bias)
    return make_run(Classifier(net, SGD, lr=0.5), loaders(*digits()))
