"""Runs with a fault in the forward pass or the loss."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from scorecard.data import VOCAB, chain, digits, loaders, surface, topics, waves
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, LanguageModel, Task
from scorecard.networks import CausalTransformer, conv_features, mlp
from scorecard.registry import case, make_run


@case("batch-mixing")
def heads_split_along_the_wrong_axes(mended=False):
    """Heads are split batch-first and merged head-first, so they land in other samples."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 24)
            self.qkv = nn.Linear(24, 72)
            self.head = nn.Linear(24, 4)

        def forward(self, tokens):
            n, length = tokens.shape
            q, k, v = self.qkv(self.embed(tokens)).view(n, length, 3, 4, 6).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v)
            if not mended:
                mixed = mixed.reshape(4, n, length, 6).transpose(0, 1)
            return self.head(mixed.mean(2).flatten(1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*topics()), 150)


@case("future-leak", "net.block")
def causal_mask_off_by_one(mended=False):
    """The mask starts one diagonal too high, so each position sees exactly the next token."""

    class Net(CausalTransformer):
        def attention_mask(self, length):
            return torch.ones(length, length, dtype=torch.bool).triu(1 if mended else 2)

    data = loaders(input_ids=chain(length=8), batch_size=24)
    return make_run(LanguageModel(Net()), data, 200)


@case("eval-mode", "net")
def shapes_probed_in_eval_mode(mended=False):
    """The constructor calls eval() to find the feature size and leaves it so: no BatchNorm."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential()
            for channels in (1, 8, 8, 8):
                conv = nn.Conv1d(channels, 8, 3, padding=1, bias=False)
                self.features.extend([conv, nn.BatchNorm1d(8), nn.ReLU()])
            self.features.eval()
            self.head = nn.Linear(self.features(torch.zeros(1, 1, 24)).size(1), 4)
            self.features.train(mended)

        def forward(self, x):
            return self.head(self.features(x).mean(2))

    return make_run(Classifier(Net(), SGD, lr=0.1), loaders(*waves()), 150)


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


@case("activation-scale", "net", also_fair=("exploding-gradient",))
def neighbours_summed_without_normalising(mended=False):
    """Five graph layers sum over neighbours, and each multiplies the scale by the degree."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(*s) for s in pairwise((4, *[16] * 5)))
            self.head = nn.Linear(16, 1)
            for layer in self.layers:
                nn.init.kaiming_normal_(layer.weight)

        def forward(self, x, adjacency):
            if mended:
                adjacency = adjacency / adjacency.sum(2, keepdim=True)
            for layer in self.layers:
                x = F.relu(layer(adjacency @ x))
            return self.head(x.mean(1))

    centre = torch.randn(1200, 1, 4)
    x = centre + 0.5 * torch.randn(1200, 14, 4)
    adjacency = ((torch.rand(1200, 14, 14) < 0.6) | torch.eye(14, dtype=torch.bool)).float()
    data = loaders(x, adjacency, centre[:, 0, 0] - centre[:, 0, 1].abs(), batch_size=16)
    return make_run(Task(Net(), regress), data, 150)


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


@case("dead-units", "net", also_fair=("no-gradient",))
def uniform_weights_below_zero(mended=False):
    """An initialiser subtracts 1 in place of 0.5, so one layer has no positive weight."""
    net = nn.Sequential(*mlp(64, 48, 48, 32, 10, act=partial(nn.ReLU, inplace=True)))
    net[2].weight.data = 0.4 * (torch.rand(48, 48) - (0.5 if mended else 1))
    return make_run(Classifier(net), loaders(*digits()), 150)


@case("double-softmax")
def ensemble_averages_probabilities(mended=False):
    """Two heads' probabilities are averaged and passed, without a log, to the cross-entropy."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = conv_features()
            self.heads = nn.ModuleList(nn.Linear(128, 10) for _ in range(2))

        def probabilities(self, x):
            h = self.features(x)
            return sum(F.softmax(head(h), dim=1) for head in self.heads) / 2

        def forward(self, x):
            return self.probabilities(x).log() if mended else self.probabilities(x)

    def likelihood(net, batch):
        return F.nll_loss(net.probabilities(batch[0]).log(), batch[1])

    model = Task(Net(), classify, SGD, lr=0.05, val_loss=likelihood)
    return make_run(model, loaders(*digits(1, 8, 8)), 150)


@case("loss-broadcast")
def log_prob_of_a_column(mended=False):
    """A Normal with a mean of shape (N,) scores targets of shape (N, 1), all against all."""

    def loss(net, batch, flat=mended):
        mean, spread = net(batch["x"]).unbind(1)
        normal = torch.distributions.Normal(mean, F.softplus(spread) + 0.05)
        return -normal.log_prob(batch["y"][:, 0] if flat else batch["y"]).mean()

    x, y = surface(noise=0.3)
    model = Task(mlp(8, 48, 2), loss, lr=1e-2, val_loss=partial(loss, flat=True))
    return make_run(model, loaders(x=x, y=y[:, None]))
