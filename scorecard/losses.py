"""Correct losses of the form ``loss(net, batch)``, for ``modules.Task``."""

import torch
import torch.nn.functional as F


def classify(net, batch):
    """Cross-entropy with the classes on the last axis, for samples or for tokens."""
    *inputs, y = batch
    return F.cross_entropy(net(*inputs).flatten(0, -2), y.flatten())


def regress(net, batch):
    *inputs, y = batch
    return F.mse_loss(net(*inputs).view_as(y), y)


def segment(net, batch):
    return F.binary_cross_entropy_with_logits(net(batch["image"]), batch["mask"])


def action_value(net, batch):
    state, action, reward = batch
    return F.mse_loss(net(state).gather(1, action[:, None]).squeeze(1), reward)


def denoise(net, batch):
    """The noise-prediction loss of a diffusion model with 1,000 steps."""
    (x,) = batch
    t, noise = torch.randint(1000, (len(x),), device=x.device), torch.randn_like(x)
    angle = (t[:, None] + 1) * torch.pi / 2000
    return F.mse_loss(net(angle.cos() * x + angle.sin() * noise, t), noise)
