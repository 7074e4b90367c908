"""Runs with a fault in the loss."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.architectures import RecurrentLanguageModel, UNet
from scorecard.data import bandit, chain, digits, loaders, strokes, time_major
from scorecard.losses import action_value, classify, regress, segment
from scorecard.modules import Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("double-softmax", "net.1")
def sigmoid_before_bce_with_logits(mended=False):
    """A segmentation network ends in a sigmoid, and the loss applies another."""

    def as_probabilities(net, batch):
        return F.binary_cross_entropy(net[0](batch["image"]).sigmoid(), batch["mask"])

    net = nn.Sequential(UNet(), nn.Identity() if mended else nn.Sigmoid())
    image, mask = strokes()
    model = Task(net, segment, lr=1e-2, val_loss=as_probabilities)
    return make_run(model, loaders(image=image, mask=mask, batch_size=16), 150)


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


@case("loss-broadcast")
def squared_error_written_by_hand(mended=False):
    """Gathered values (N, 1) minus rewards (N,) give an N x N table, and torch does not warn."""

    def loss(net, batch):
        state, action, reward = batch
        value = net(state).gather(1, action[:, None])
        return ((value.squeeze(1) if mended else value) - reward).pow(2).mean()

    model = Task(mlp(6, 48, 4), loss, lr=1e-2, val_loss=action_value)
    return make_run(model, loaders(*bandit()))


@case("loss-broadcast")
def mask_without_a_channel_axis(mended=False):
    """Predictions (N, 1, H, W) meet targets (N, H, W), so each image is held to all targets."""

    def loss(net, batch):
        noisy, clean = batch
        return F.smooth_l1_loss(net(noisy), clean[:, None] if mended else clean)

    x, _ = digits(8, 8)
    data = loaders((x + 0.3 * torch.randn_like(x))[:, None], x, batch_size=16)
    return make_run(Task(UNet(), loss, lr=1e-2, val_loss=regress), data, 150)
