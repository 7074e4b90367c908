"""Runs with a fault in the initial weights, the forward pass or the loss."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.data import VOCAB, chain, digits, loaders, topics
from scorecard.losses import classify
from scorecard.modules import Classifier, LanguageModel, Task
from scorecard.networks import CausalTransformer, mlp
from scorecard.registry import case, make_run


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


@case("dead-units", "net")
def relu_after_the_class_scores(mended):
    """A loop puts a ReLU after every layer, the last included, and a few classes never score."""
    net = mlp(64, 48, 10)
    if not mended:
        net.append(nn.ReLU())
    return make_run(Classifier(net, lr=1e-2), loaders(*digits()), 120)


@case("double-softmax")
def ctc_given_probabilities(mended):
    """The frames go through softmax, and ctc_loss expects log_softmax."""

    def loss(net, batch, squash=F.log_softmax):
        x, y = batch
        frames = squash(net(x).view(len(x), 4, 11), -1).transpose(0, 1)
        return F.ctc_loss(frames, y[:, None] + 1, [4] * len(x), [1] * len(x))

    train_loss = loss if mended else partial(loss, squash=F.softmax)
    model = Task(mlp(64, 32, 44), train_loss, lr=1e-2, val_loss=loss)
    return make_run(model, loaders(*digits()), 80)


@case("double-softmax")
def soft_margin_loss_after_a_sigmoid(mended):
    """A tagger ends in a sigmoid, and MultiLabelSoftMarginLoss applies its own."""

    def loss(net, batch):
        x, tags = batch
        return F.multilabel_soft_margin_loss(net(x), tags)

    x, y = digits()
    tags = torch.stack([y % 2 == 0, y > 4, y % 3 == 0], 1).float()
    net = mlp(64, 32, 3)
    if not mended:
        net.append(nn.Sigmoid())
    return make_run(Task(net, loss, lr=1e-2), loaders(x, tags), 80)


@case("batch-mixing")
def votes_of_three_heads_viewed_head_first(mended):
    """The last layer's (N, 3 * 10) scores are viewed as (3, N, 10) before they are averaged."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(64, 32, 30)

        def forward(self, x):
            votes = self.body(x)
            return votes.view(-1, 3, 10).mean(1) if mended else votes.view(3, -1, 10).mean(0)

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits()), 60)


@case("eval-mode", "net.2")
def own_dropout_ignores_the_mode(mended):
    """A hand-written dropout never looks at self.training."""

    class FeatureDropout(nn.Module):
        def forward(self, x):
            if mended and not self.training:
                return x
            return x * (torch.rand_like(x) < 0.5) / 0.5

    net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), FeatureDropout(), nn.Linear(32, 10))
    return make_run(Classifier(net, lr=1e-2), loaders(*digits()), 100)


@case("eval-mode", "net")
def attention_dropout_passed_in_every_mode(mended):
    """scaled_dot_product_attention drops whenever dropout_p is given, in validation too."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.query = nn.Parameter(0.1 * torch.randn(1, 1, 16))
            self.key_value = nn.Linear(16, 32)
            self.head = nn.Linear(16, 4)

        def forward(self, tokens):
            key, value = self.key_value(self.embed(tokens)).chunk(2, -1)
            query = self.query.expand(len(tokens), -1, -1)
            rate = 0.0 if mended and not self.training else 0.4
            return self.head(
                F.scaled_dot_product_attention(query, key, value, dropout_p=rate)[:, 0]
            )

    return make_run(Task(Net(), classify, lr=1e-2), loaders(*topics()), 100)


@case("future-leak")
def packing_mask_is_not_causal(mended):
    """The mask keeps packed documents of four tokens apart, and hides nothing within one."""

    class Net(CausalTransformer):
        def attention_mask(self, length):
            document = torch.arange(length) // 4
            allowed = document[:, None] == document
            return ~(allowed.tril() if mended else allowed)

    data = loaders(input_ids=chain(4000, 4).view(-1, 8))
    return make_run(LanguageModel(Net()), data, 100)


@case("batch-mixing")
def flip_for_symmetry_on_the_batch_axis(mended):
    """The scores for an image and for its mirror image are added, but axis 0 is what is flipped."""

    def loss(net, batch):
        x, y = batch
        return F.cross_entropy(net(x) + net(x.flip(-1 if mended else 0)), y)

    net = nn.Sequential(nn.Flatten(), *mlp(64, 32, 10))
    return make_run(Task(net, loss, lr=1e-2), loaders(*digits(1, 8, 8)), 100)
