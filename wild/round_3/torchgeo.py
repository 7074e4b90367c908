"""TorchGeo's tasks, on its own small network and generated multispectral tiles."""

from functools import partial

import torch
from lightning import seed_everything
from torch.utils.data import DataLoader, StackDataset
from torchgeo.trainers import ChangeDetectionTask, PixelwiseRegressionTask, SemanticSegmentationTask

from ._data import land, smooth_fields
from ._training import accuracy, fit, split, squared_error

NETWORK = {"model": "fcn", "num_filters": 16}


def scaled(bands):
    return (bands - bands.mean((0, 2, 3), keepdim=True)) / bands.std((0, 2, 3), keepdim=True)


def train(task, images, masks, epochs=10):
    (x, y), held_out = split(images, masks)
    training = DataLoader(StackDataset(image=x, mask=y), 16, shuffle=True)
    validation = DataLoader(StackDataset(image=held_out[0], mask=held_out[1]), 16)
    fit(task, training, validation, epochs=epochs)
    return held_out


def land_cover(lr=1e-3):
    seed_everything(0)
    bands, cover = land(480)
    task = SemanticSegmentationTask(**NETWORK, in_channels=4, num_classes=3, lr=lr)
    x, y = train(task, scaled(bands), cover)
    return accuracy(task(x).argmax(1), y)


def canopy_height():
    seed_everything(1)
    bands, cover = land(480)
    height = torch.tensor([0.0, 2.0, 0.5])[cover] + 0.2 * torch.rand(cover.shape)
    task = PixelwiseRegressionTask(**NETWORK, in_channels=4)
    x, y = train(task, scaled(bands), height)
    return squared_error(task(x), y)


def change():
    seed_everything(2)
    (before, old), (other, new) = land(480), land(480)
    redrawn = smooth_fields(480, 1, 16) > 0.3
    after = torch.where(redrawn, other, before + 100 * torch.randn_like(before))
    pairs = torch.stack([scaled(before), scaled(after)], 1)
    task = ChangeDetectionTask(**NETWORK, in_channels=4)
    x, y = train(task, pairs, (redrawn & (old != new).unsqueeze(1)).long(), epochs=14)
    return accuracy(task(x.flatten(1, 2)) > 0, y)


HEALTHY = {"land_cover": land_cover, "canopy_height": canopy_height, "change": change}
PLANTED = {"land_cover_high_rate": (("lr-too-high",), partial(land_cover, lr=0.3))}
