"""Healthy runs whose data or loss looks like a fault."""

import math

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader

from scorecard.architectures import (
    GraphNet,
    RecurrentLanguageModel,
    Seq2Seq,
    UNet,
    VisionTransformer,
    wave_convnet,
)
from scorecard.data import (
    VOCAB,
    chain,
    communities,
    digits,
    loaders,
    shuffled,
    standardise,
    strokes,
    surface,
    time_major,
    topics,
    waves,
)
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, FineTuner, Task
from scorecard.networks import convnet, mlp, tiny_bert
from scorecard.registry import case, make_run


@case()
def raw_pixels_rescaled_in_the_model():
    """Batches hold bytes in 0..255, and the model's first step rescales them."""

    class Net(VisionTransformer):
        def forward(self, image):
            return super().forward(image / 127.5 - 1)

    x, y = digits(1, 8, 8)
    return make_run(Classifier(Net(), lr=5e-3), loaders(((x + 0.6) * 127).byte(), y), 150)


@case()
def raw_columns_into_batchnorm():
    """Columns reach the thousands, and the first layer normalises them."""
    net = nn.Sequential(nn.BatchNorm1d(30), *mlp(30, 16, 2))
    return make_run(Classifier(net), loaders(*shuffled(load_breast_cancer()), batch_size=24), 100)


@case()
def positive_always_at_index_zero():
    """Each row of logits has its positive first, so the target is zero for every sample."""

    def loss(net, batch):
        query, keys = F.normalize(net(batch["query"])), F.normalize(net(batch["keys"]), dim=2)
        return F.cross_entropy(10 * torch.einsum("nd,nkd->nk", query, keys), batch["label"])

    x, _ = digits()
    others = x[torch.randint(len(x), (len(x), 5))]
    keys = torch.cat([(x + 0.9 * torch.randn_like(x))[:, None], others], 1)
    data = loaders(query=x, keys=keys, label=torch.zeros(len(x), dtype=torch.long))
    return make_run(Task(mlp(64, 48, 16), loss), data, 150)


@case()
def rare_positives():
    """Three samples in a hundred are positive: many batches have one label, and others jolt."""

    def loss(net, batch):
        x, y = batch
        return F.binary_cross_entropy_with_logits(net(x).squeeze(1), y)

    x = torch.randn(6000, 8)
    y = (x[:, 0] + x[:, 1] + 0.3 * torch.randn(6000) > 2.7).float()
    return make_run(Task(mlp(8, 24, 1), loss, lr=1e-2), loaders(x, y, batch_size=16), 300)


@case()
def forecast_of_a_persistent_series():
    """The last value of the window correlates with the target at 0.99, legitimately."""
    series = torch.randn(2000, 1) + 0.12 * torch.randn(2000, 9).cumsum(1)
    return make_run(Task(mlp(8, 24, 1), regress), loaders(series[:, :-1], series[:, -1]))


@case()
def full_batch_graph_training():
    """Every step sees the same whole graph, as does validation; only the chosen nodes differ."""

    def loss(net, batch):
        logits = net(batch["x"], batch["adjacency"])
        return F.cross_entropy(logits[batch["nodes"]], batch["y"][batch["nodes"]])

    x, adjacency, y = communities()
    graph = {"x": x, "adjacency": adjacency, "y": y}
    chosen = torch.arange(len(x)) < 200
    data = [DataLoader([{**graph, "nodes": nodes}], batch_size=None) for nodes in (chosen, ~chosen)]
    return make_run(Task(GraphNet(), loss, lr=1e-2), data, 60, check_val_every_n_epoch=5)


@case()
def weak_signal_in_noisy_labels():
    """Half of the labels are random, so the loss ends not far below chance."""
    x, y = digits()
    y = torch.where(torch.rand(len(y)) < 0.45, torch.randint_like(y, 10), y)
    return make_run(Classifier(nn.Linear(64, 10), lr=5e-3), loaders(x, y, batch_size=64))


@case()
def mixup_in_the_training_step():
    """Samples and their labels are blended with others of the batch, on purpose."""

    def loss(net, batch):
        x, y = batch
        share, partner = torch.distributions.Beta(0.4, 0.4).sample(), torch.randperm(len(x))
        logits = net(share * x + (1 - share) * x[partner])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(
            logits, y[partner]
        )

    return make_run(Task(convnet(), loss, val_loss=classify), loaders(*digits(1, 8, 8)))


@case()
def time_major_language_model():
    """The first axis is time, so one row does change later rows; the batch is square, too."""
    data = loaders(chain(length=17), batch_size=16, collate=time_major)
    return make_run(Task(RecurrentLanguageModel(), classify, lr=1e-2), data, 150)


@case()
def masked_language_model():
    """Attention looks both ways, and most targets are the ignore index."""
    from transformers import BertForMaskedLM

    config = tiny_bert().config
    config.vocab_size = VOCAB + 1
    tokens = topics(signal=0.95)[0]
    hidden = torch.rand(tokens.shape) < 0.2
    inputs, labels = tokens.masked_fill(hidden, VOCAB), tokens.masked_fill(~hidden, -100)
    data = loaders(input_ids=inputs, labels=labels)
    return make_run(FineTuner(BertForMaskedLM(config), lr=5e-3), data, 120)


@case()
def teacher_forced_translation():
    """The decoder's input is the shifted target, and the encoder rightly sees the whole source."""
    source = torch.randint(1, 12, (2000, 4))
    data = loaders(source, F.pad(source + 12, (1, -1)), source + 12)
    return make_run(Task(Seq2Seq(), classify, lr=1e-2), data, 120)


@case()
def log_softmax_before_cross_entropy():
    """A second log-softmax changes nothing."""
    net = wave_convnet().append(nn.LogSoftmax(dim=1))
    return make_run(Classifier(net, lr=1e-2), loaders(*waves()))


@case()
def confident_sigmoid_with_plain_bce():
    """The output is a sigmoid that saturates on easy pixels, and the loss takes probabilities."""

    def loss(net, batch):
        return F.binary_cross_entropy(net(batch["image"]), batch["mask"])

    image, mask = strokes(noise=0.05)
    model = Task(nn.Sequential(UNet(), nn.Sigmoid()), loss, lr=2e-2)
    return make_run(model, loaders(image=image, mask=mask, batch_size=16))


@case()
def quantiles_against_one_target():
    """Predictions (N, 5) meet targets (N, 1): the broadcast is what the pinball loss needs."""

    def loss(net, batch):
        x, y = batch
        levels, error = torch.linspace(0.1, 0.9, 5).to(y), y[:, None] - net(x)
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    return make_run(Task(mlp(8, 48, 5), loss, lr=1e-2), loaders(*surface(noise=0.3)), 250)


@case()
def missing_targets_and_illegal_actions():
    """The batch holds NaN and the logits hold -inf; both are masked before they can do harm."""

    def loss(net, batch):
        x, legal, y, ink = batch
        out = net(x)
        known = ~ink.isnan()
        logits = out[:, :10].masked_fill(~legal, -math.inf)
        return F.cross_entropy(logits, y) + F.mse_loss(out[known, 10], ink[known])

    x, y = digits()
    legal = (torch.rand(len(y), 10) < 0.7) | F.one_hot(y).bool()
    ink = standardise(x.mean(1)).masked_fill(torch.rand(len(y)) < 0.2, math.nan)
    return make_run(Task(mlp(64, 48, 11), loss), loaders(x, legal, y, ink, batch_size=48))
