"""MONAI's networks and losses, on generated scans."""

from functools import partial

import torch
from lightning import seed_everything
from monai.losses import BendingEnergyLoss, DiceCELoss, DiceLoss
from monai.networks.blocks import Warp
from monai.networks.nets import DenseNet, LocalNet, SegResNet, UNet
from torch.nn.functional import cross_entropy, mse_loss

from ._data import balls, digits
from ._training import Plain, accuracy, fit, loaders, split


class Supervised(Plain):
    def __init__(self, model, criterion, lr=1e-3):
        super().__init__(model, lr)
        self.criterion = criterion

    def loss(self, images, labels):
        return self.criterion(self.model(images), labels)


class Registration(Plain):
    def __init__(self, model):
        super().__init__(model)
        self.warp, self.bending = Warp(padding_mode="border"), BendingEnergyLoss()

    def loss(self, moving, fixed):
        field = self.model(torch.cat([moving, fixed], 1))
        return mse_loss(self.warp(moving, field), fixed) + 0.1 * self.bending(field)


def scans(n, side, dims):
    shape, _ = balls(n, side, dims)
    return 0.2 + 0.4 * shape + 0.15 * torch.randn_like(shape), (shape > 0.5).float()


def dice(predicted, masks):
    def overlap(guess):
        return (2 * (guess * masks).sum() / (guess + masks).sum()).item()

    return {"dice": overlap(predicted), "guessing": overlap(masks.mean(0) > 0.3)}


def volumes():
    seed_everything(0)
    training, (x, y) = split(*scans(100, 16, dims=3))
    model = UNet(3, 1, 2, channels=(8, 16, 32), strides=(2, 2), num_res_units=2, norm="batch")
    module = Supervised(model, DiceLoss(to_onehot_y=True, softmax=True))
    fit(module, *loaders(training, (x, y), 2), epochs=6)
    return dice(model(x).argmax(1, keepdim=True), y)


def slices():
    seed_everything(1)
    training, (x, y) = split(*scans(400, 24, dims=2))
    model = SegResNet(2, in_channels=1, out_channels=1, blocks_down=(1, 2), blocks_up=(1,))
    module = Supervised(model, DiceCELoss(sigmoid=True))
    fit(module, *loaders(training, (x, y), 4), epochs=4, accumulate_grad_batches=2)
    return dice(model(x) > 0, y)


def densenet(softmax=False):
    seed_everything(2)
    training, (x, y) = split(*digits(side=24))
    model = DenseNet(2, 1, 10, init_features=16, growth_rate=8, block_config=(2, 2))
    if softmax:
        model = torch.nn.Sequential(model, torch.nn.Softmax(1))
    fit(Supervised(model, cross_entropy), *loaders(training, (x, y), 32), epochs=7)
    return accuracy(model(x).argmax(1), y)


def registration():
    seed_everything(3)
    training, held_out = split(balls(600, 16, dims=2)[0], balls(600, 16, dims=2)[0])
    model = LocalNet(2, 2, 8, extract_levels=(2,), out_channels=2, out_kernel_initializer="zeros")
    module = Registration(model)
    fit(module, *loaders(training, held_out, 16), epochs=8)
    return {"loss": module.loss(*held_out).item(), "unmoved": mse_loss(*held_out).item()}


HEALTHY = {"volumes": volumes, "slices": slices, "densenet": densenet, "registration": registration}
PLANTED = {"densenet_softmax": (("double-softmax",), partial(densenet, softmax=True))}
