"""Gradients that vanish or explode, and tiny or huge ones that do no harm."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, AdamW

from scorecard.architectures import RecurrentClassifier, Residual, UNet, layers_of, wave_convnet
from scorecard.data import bandit, digits, loaders, surface, topics, waves
from scorecard.losses import action_value, classify, regress
from scorecard.modules import Classifier, Task
from scorecard.networks import convnet, mlp
from scorecard.registry import case, make_run


@case("vanishing-gradient", "net", essential=True)
def deep_sigmoid_stack(mended=False):
    """Ten sigmoid layers shrink the gradient to nothing before it reaches the first."""
    net = mlp(64, *[32] * 10, 10, act=nn.Tanh if mended else nn.Sigmoid)
    for layer in net[::2]:
        nn.init.xavier_uniform_(layer.weight)
    return make_run(Classifier(net, SGD, lr=0.1), loaders(*digits()))


@case("vanishing-gradient", "net", also_fair=("activation-scale",))
def deep_stack_without_its_skips(mended=False):
    """Blocks written as residual ones return the branch alone; sixteen plain layers are left."""
    block = Residual if mended else nn.Sequential
    blocks = [block(nn.Linear(24, 24), nn.ELU(), nn.Linear(24, 24)) for _ in range(8)]
    net = nn.Sequential(nn.Linear(64, 24), *blocks, nn.Linear(24, 10))
    return make_run(Classifier(net, SGD, lr=0.05), loaders(*digits()), 150)


@case("vanishing-gradient", "net", also_fair=("activation-scale",))
def gates_multiplied_through_depth(mended=False):
    """Eight gated layers with no carry path each pass a fraction of the gradient."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.gate = nn.Linear(24, 24), nn.Linear(24, 24)

        def forward(self, x):
            gate = self.gate(x).sigmoid()
            out = gate * self.value(x).tanh()
            return out + (1 - gate) * x if mended else out

    net = nn.Sequential(nn.Linear(64, 24), *(Gated() for _ in range(8)), nn.Linear(24, 10))
    model = Classifier(net, partial(SGD, momentum=0.9), lr=0.1)
    return make_run(model, loaders(*digits()), 200)


@case("vanishing-gradient", "net", also_fair=("activation-scale",))
def deep_convolutions_with_small_weights(mended=False):
    """Seven plain convolutions drawn with std 0.01 pass almost nothing, in either direction."""
    net = wave_convnet(depth=7, width=8, act=nn.Tanh)
    for layer in layers_of(net, nn.Conv1d):
        nn.init.normal_(layer.weight, std=0.2 if mended else 0.01)
    model = Task(net, classify, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(*waves(length=16), batch_size=16), 150)


@case(source="https://github.com/milesial/Pytorch-UNet/pull/325", essential=True)
def conv_bias_before_batchnorm():
    """BatchNorm cancels the convolution biases, whose gradients are rounding noise."""
    model = Classifier(convnet(), partial(SGD, momentum=0.9), lr=0.02)
    return make_run(model, loaders(*digits(1, 8, 8)), validate=False)


@case("vanishing-gradient", "net", also_fair=("activation-scale",))
def output_gain_given_to_every_layer(mended):
    """The orthogonal gain of 0.01, meant for a policy's last layer, is used for all five."""
    net = mlp(6, 32, 32, 32, 32, 4, act=nn.Tanh)
    for layer in layers_of(net):
        nn.init.orthogonal_(layer.weight, 1.0 if mended and layer is not net[-1] else 0.01)
        nn.init.zeros_(layer.bias)
    task = Task(net, action_value, partial(SGD, momentum=0.9), 0.02)
    return make_run(task, loaders(*bandit()))


@case()
def layer_scale_starts_tiny():
    """Each branch is multiplied by a gain of 1e-5, so its first gradients are minute."""

    class LayerScale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.full((32,), 1e-5))

        def forward(self, x):
            return self.gain * x

    blocks = [
        Residual(nn.LayerNorm(32), *mlp(32, 48, 32, act=nn.GELU), LayerScale()) for _ in range(3)
    ]
    net = nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10))
    return make_run(Classifier(net, AdamW), loaders(*digits()), 150)


@case("vanishing-gradient", "net.rnn")
def last_state_read_after_long_padding(mended):
    """Short texts are padded on the right, and the last state has forgotten them."""

    class Net(RecurrentClassifier):
        def forward(self, tokens):
            states = self.rnn(self.embed(tokens))[0]
            last = (tokens != 0).sum(1) - 1 if mended else -1
            return self.head(states[torch.arange(len(tokens)), last])

    x, y = topics(length=6)
    data = loaders(nn.functional.pad(x, (0, 34)), y)
    return make_run(Classifier(Net(nn.RNN, width=12)), data, 100)


@case(
    "exploding-gradient",
    "net.rnn",
    "https://github.com/pytorch/pytorch/issues/2623",
    also_fair=("saturated-units",),
    essential=True,
)
def rnn_with_large_recurrent_gain(mended=False):
    """Recurrent weights with a gain well above one blow the gradient up through time."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.RNN(2, 48, batch_first=True)
            self.out = nn.Linear(48, 10)
            nn.init.orthogonal_(self.rnn.weight_hh_l0, gain=1.0 if mended else 3.0)

        def forward(self, x):
            return self.out(self.rnn(x)[0][:, -1])

    return make_run(Classifier(Net(), lr=2e-3), loaders(*digits(32, 2)))


@case("exploding-gradient", "net.rnn")
def relu_recurrence_with_too_much_gain(mended):
    """A ReLU recurrence starts with a gain of 2.5, so its state grows at every one of 24 steps."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.RNN(1, 24, nonlinearity="relu", batch_first=True)
            self.head = nn.Linear(24, 4)
            nn.init.orthogonal_(self.rnn.weight_hh_l0, gain=1.0 if mended else 2.5)

        def forward(self, x):
            return self.head(self.rnn(x.transpose(1, 2))[0][:, -1])

    return make_run(Classifier(Net()), loaders(*waves()), 60)


@case("exploding-gradient", "net", also_fair=("saturated-units",))
def hand_written_recurrence_from_randn(mended):
    """A hand-written recurrence has unscaled weights, and is chaotic over 24 steps."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.head = nn.Linear(1, 32), nn.Linear(32, 4)
            self.recurrent = nn.Parameter(torch.randn(32, 32) * (0.15 if mended else 1.0))

        def forward(self, wave):
            state = wave.new_zeros(len(wave), 32)
            for drive in self.read(wave.transpose(1, 2)).unbind(1):
                state = torch.tanh(drive + state @ self.recurrent)
            return self.head(state)

    return make_run(Classifier(Net(), lr=2e-3), loaders(*waves()), 180)


@case("exploding-gradient", "net")
def sine_network_with_default_init(mended=False):
    """Each layer multiplies by 30 inside a sine, and its weights were not divided to match."""

    class Sine(nn.Module):
        def forward(self, x):
            return torch.sin(30 * x)

    net = mlp(2, *[32] * 5, 1, act=Sine)
    nn.init.uniform_(net[0].weight, -0.2, 0.2)
    if mended:
        for layer in layers_of(net)[1:]:
            nn.init.uniform_(layer.weight, -0.0144, 0.0144)
    xy = 2 * torch.rand(2000, 2) - 1
    brightness = (5 * xy[:, 0]).sin() * (4 * xy[:, 1]).cos()
    return make_run(Task(net, regress, lr=5e-4), loaders(xy, brightness), 150)


@case("exploding-gradient", "net")
def sixty_batchnorm_layers_without_skips(mended=False):
    """Activations stay at unit scale, but each normalised layer amplifies the gradient."""
    block = Residual if mended else nn.Sequential
    blocks = [block(nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 24)) for _ in range(60)]
    net = nn.Sequential(nn.Linear(64, 24), *blocks, nn.Linear(24, 10))
    return make_run(Classifier(net, lr=2e-3), loaders(*digits(), batch_size=48, n_train=1536), 60)


@case("exploding-gradient", "net", also_fair=("activation-scale",))
def rollout_without_its_time_step(mended=False):
    """A learned vector field is integrated over twenty steps, with the factor dt left out."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lift = nn.Linear(8, 16)
            self.field = mlp(16, 16, 16)
            self.head = nn.Linear(16, 1)
            for layer in layers_of(self.field):
                nn.init.xavier_normal_(layer.weight, gain=1.4)

        def forward(self, x):
            h = self.lift(x)
            for _ in range(20):
                h = h + (0.05 if mended else 1.0) * self.field(h)
            return self.head(h)

    return make_run(Task(Net(), regress), loaders(*surface()), 100)


@case()
def summed_loss_under_adam():
    """The loss is summed over pixels and samples; Adam is indifferent to norms in the thousands."""

    def loss(net, batch):
        noisy, clean = batch
        return F.mse_loss(net(noisy), clean, reduction="sum")

    x, _ = digits(1, 8, 8)
    data = loaders(x + 0.3 * torch.randn_like(x), x)
    return make_run(Task(UNet(), loss, lr=5e-3, val_loss=regress), data, 150)
