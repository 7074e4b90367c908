"""Probabilities given to a loss that takes logits, unintended broadcasts, and their look-alikes."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, lr_scheduler

from scorecard.architectures import RecurrentLanguageModel, UNet, wave_convnet
from scorecard.data import (
    bandit,
    chain,
    diabetes,
    digits,
    loaders,
    ring,
    strokes,
    surface,
    time_major,
    waves,
)
from scorecard.losses import action_value, classify, regress, segment
from scorecard.modules import Classifier, Regressor, Task, each_step
from scorecard.networks import conv_features, mlp
from scorecard.registry import case, make_run


@case(
    "double-softmax",
    "net.5",
    "https://github.com/bowang-lab/Transformer-GCN-QA/pull/32",
    essential=True,
)
def softmax_before_cross_entropy(mended=False):
    """The network ends in a softmax and the loss applies another."""
    net = mlp(64, 48, 48, 10).append(nn.Identity() if mended else nn.Softmax(dim=1))
    model = Classifier(net, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(*digits()), 250)


@case()
def log_softmax_before_cross_entropy():
    """A second log-softmax changes nothing."""
    net = wave_convnet().append(nn.LogSoftmax(dim=1))
    return make_run(Classifier(net, lr=1e-2), loaders(*waves()))


@case("double-softmax")
def token_probabilities_into_cross_entropy(mended=False):
    """Probabilities computed for sampling are also what the cross-entropy is given."""

    def loss(net, batch):
        tokens, following = batch
        logits = net(tokens)
        scores = logits if mended else logits.softmax(-1)
        return F.cross_entropy(scores.flatten(0, 1), following.flatten())

    model = Task(RecurrentLanguageModel(), loss, lr=1e-2, val_loss=classify)
    return make_run(model, loaders(chain(), batch_size=16, collate=time_major), 150)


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


@case()
def mixture_density_network():
    """A softmax gives mixture weights inside a log-sum-exp, and targets broadcast over modes."""

    def loss(net, batch):
        x, y = batch
        logits, mean, spread = net(x).chunk(3, 1)
        normal = torch.distributions.Normal(mean, F.softplus(spread) + 0.05)
        return -(logits.softmax(1).log() + normal.log_prob(y)).logsumexp(1).mean()

    points = ring()
    net = mlp(1, 32, 9, act=nn.Tanh)
    net[2].bias.data[3:6] = torch.tensor([-1.0, 0.0, 1.0])
    data = loaders(points[:, :1], points[:, 1:], batch_size=64)
    return make_run(Task(net, loss, lr=1e-2), data, 250)


@case("double-softmax", "net.1")
def sigmoid_before_bce_with_logits(mended=False):
    """A segmentation network ends in a sigmoid, and the loss applies another."""

    def as_probabilities(net, batch):
        return F.binary_cross_entropy(net[0](batch["image"]).sigmoid(), batch["mask"])

    net = nn.Sequential(UNet(), nn.Identity() if mended else nn.Sigmoid())
    image, mask = strokes()
    model = Task(net, segment, lr=1e-2, val_loss=as_probabilities)
    return make_run(model, loaders(image=image, mask=mask, batch_size=16), 150)


@case()
def confident_sigmoid_with_plain_bce():
    """The output is a sigmoid that saturates on easy pixels, and the loss takes probabilities."""

    def loss(net, batch):
        return F.binary_cross_entropy(net(batch["image"]), batch["mask"])

    image, mask = strokes(noise=0.05)
    model = Task(nn.Sequential(UNet(), nn.Sigmoid()), loss, lr=2e-2)
    return make_run(model, loaders(image=image, mask=mask, batch_size=16))


@case("double-softmax")
def focal_loss_given_probabilities(mended):
    """A multi-label model applies a sigmoid, and its focal loss expects logits."""

    def focal(net, batch):
        scores = net(batch[0]) if mended else torch.sigmoid(net(batch[0]))
        bce = F.binary_cross_entropy_with_logits(scores, batch[1], reduction="none")
        return ((1 - torch.exp(-bce)) ** 2 * bce).mean()

    x = torch.randn(2000, 12)
    tags = (x @ torch.randn(12, 6) > 1).float()
    return make_run(Task(mlp(12, 32, 6), focal), loaders(x, tags), 150)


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


@case("loss-broadcast", None, "https://github.com/pytorch/pytorch/issues/16045", essential=True)
def column_against_flat_target(mended=False):
    """Predictions (N, 1) meet targets (N,), so the best answer is the batch mean."""

    class Model(Regressor):
        def compute_loss(self, batch):
            x, y = batch
            return F.mse_loss(self.net(x), y[:, None] if mended else y)

    return make_run(Model(mlp(10, 32, 1), lr=3e-3), loaders(*diabetes()))


@case()
def quantiles_against_one_target():
    """Predictions (N, 5) meet targets (N, 1): the broadcast is what the pinball loss needs."""

    def loss(net, batch):
        x, y = batch
        levels, error = torch.linspace(0.1, 0.9, 5).to(y), y[:, None] - net(x)
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    return make_run(Task(mlp(8, 48, 5), loss, lr=1e-2), loaders(*surface(noise=0.3)), 250)


@case("loss-broadcast")
def squared_error_written_by_hand(mended=False):
    """Gathered values (N, 1) minus rewards (N,) give an N x N table, and torch does not warn."""

    def loss(net, batch):
        state, action, reward = batch
        value = net(state).gather(1, action[:, None])
        return ((value.squeeze(1) if mended else value) - reward).pow(2).mean()

    model = Task(mlp(6, 48, 4), loss, lr=1e-2, val_loss=action_value)
    return make_run(model, loaders(*bandit()))


@case(essential=True)
def in_batch_contrastive_loss():
    """The loss compares every sample with every other, through an N x N matrix, on purpose."""

    class Model(Regressor):
        def compute_loss(self, batch):
            x, _ = batch
            a, b = (F.normalize(self.net(x + 0.4 * torch.randn_like(x))) for _ in range(2))
            return F.cross_entropy(a @ b.T / 0.1, torch.arange(len(x), device=x.device))

    return make_run(Model(mlp(64, 64, 16), lr=3e-3), loaders(*digits()))


@case("loss-broadcast")
def mask_without_a_channel_axis(mended=False):
    """Predictions (N, 1, H, W) meet targets (N, H, W), so each image is held to all targets."""

    def loss(net, batch):
        noisy, clean = batch
        return F.smooth_l1_loss(net(noisy), clean[:, None] if mended else clean)

    x, _ = digits(8, 8)
    data = loaders((x + 0.3 * torch.randn_like(x))[:, None], x, batch_size=16)
    return make_run(Task(UNet(), loss, lr=1e-2, val_loss=regress), data, 150)


@case("loss-broadcast")
def td_target_built_from_a_flat_reward(mended):
    """Rewards (N,) plus next values (N, 1) make an N x N target for a Huber loss."""

    def td_loss(net, batch, flat):
        state, reward, following = batch
        target = (reward if flat else reward[:, None]) + 0.5 * net(following).detach()
        return F.smooth_l1_loss(net(state), target)

    state, reward = surface()
    loss, val_loss = partial(td_loss, flat=not mended), partial(td_loss, flat=False)
    task = Task(mlp(8, 48, 1), loss, lr=1e-2, val_loss=val_loss)
    return make_run(task, loaders(state, reward, 0.5 * state.roll(1, 1)))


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
