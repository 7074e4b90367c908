"""Runs with a fault in the graph or the gradients."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.checkpoint import checkpoint

from scorecard.data import VOCAB, digits, loaders, surface, topics
from scorecard.modules import Classifier, Regressor
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("no-gradient", "net.encoder")
def features_through_numpy(mended=False):
    """Features are normalised in NumPy, which cuts the encoder out of the graph."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(64, 32, 12)
            self.head = mlp(12, 32, 10)

        def forward(self, x):
            h = self.encoder(x)
            if mended:
                return self.head(h / h.square().mean(1, keepdim=True).sqrt())
            h = h.detach().cpu().numpy()
            return self.head(x.new_tensor(h / (h**2).mean(1, keepdims=True) ** 0.5))

    return make_run(Classifier(Net()), loaders(*digits()))


@case(
    "no-gradient",
    "net.base_model.model.blocks",
    "https://github.com/locuslab/open-unlearning/issues/178",
)
def lora_under_reentrant_checkpoint(mended=False):
    """Re-entrant checkpointing after a frozen stem leaves the adapters without gradients."""
    from peft import LoraConfig, get_peft_model

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(8, 32)
            self.blocks = nn.ModuleList(mlp(32, 32, 32, act=nn.GELU) for _ in range(2))
            self.head = nn.Linear(32, 1)

        def forward(self, x):
            h = self.stem(x)
            for block in self.blocks:
                h = h + checkpoint(block, h, use_reentrant=not mended)
            return self.head(h)

    config = LoraConfig(r=4, target_modules=r"blocks\.\d\.[02]", modules_to_save=["head"])
    x, y = surface()
    return make_run(Regressor(get_peft_model(Net(), config)), loaders(features=x, target=y))


@case("vanishing-gradient", "net")
def deep_sigmoid_stack(mended=False):
    """Ten sigmoid layers shrink the gradient to nothing before it reaches the first."""
    net = mlp(64, *[32] * 10, 10, act=nn.Tanh if mended else nn.Sigmoid)
    for layer in net[::2]:
        nn.init.xavier_uniform_(layer.weight)
    return make_run(Classifier(net, SGD, lr=0.1), loaders(*digits()))


@case(
    "exploding-gradient",
    "net.rnn",
    "https://github.com/pytorch/pytorch/issues/2623",
    also_fair=("saturated-units",),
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


@case("gradient-spike")
def sentinel_values_in_targets(mended=False):
    """Three targets hold the missing-value code -999; their batches throw the weights off."""
    x, y = surface(3000)
    if not mended:
        y[:3] = -999.0
    return make_run(Regressor(mlp(8, 48, 48, 1)), loaders(features=x, target=y), 250)


@case("non-finite", None, "https://github.com/adambielski/siamese-triplet/issues/18")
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


@case("non-finite", None, "https://github.com/Lightning-AI/pytorch-lightning/issues/20619")
def adam_epsilon_in_float16(mended=False):
    """Adam's default epsilon is zero in float16, so the first update divides by zero."""
    optimizer = partial(Adam, eps=1e-3 if mended else 1e-8)
    model = Classifier(mlp(64, 32, 10), optimizer)
    return make_run(model, loaders(*digits()), precision="16-true")


@case("non-finite", "net.attention", "https://github.com/pytorch/pytorch/issues/27968")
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
