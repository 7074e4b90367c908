"""Torchvision's architectures, made narrow, with its own augmentation."""

from functools import partial

import torch
from lightning import seed_everything
from torch.nn import functional as F
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.transforms import v2

from ._training import Classifier, classify_photos


class Momentum(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)]


class Mixed(Classifier):
    mix = v2.MixUp(alpha=0.2, num_classes=10)

    def loss(self, x, y):
        if self.training:
            x, y = self.mix(x, y)
        return F.cross_entropy(self.model(x), y, label_smoothing=0.1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=0.05)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [cosine]


def shufflenet(is_training=True, ends_in_softmax=False):
    seed_everything(0)
    model = models.ShuffleNetV2([2, 2, 2], [16, 32, 48, 64, 128], num_classes=10)
    if ends_in_softmax:
        model.fc = torch.nn.Sequential(model.fc, torch.nn.Softmax(1))
    return classify_photos(Momentum(model, 0.05).train(is_training), epochs=3, side=32)


def convnext():
    seed_everything(1)
    stages = [CNBlockConfig(24, 48, 1), CNBlockConfig(48, None, 2)]
    model = models.ConvNeXt(stages, stochastic_depth_prob=0.1, num_classes=10)
    return classify_photos(Mixed(model, 4e-3), epochs=6)


def swin():
    seed_everything(2)
    model = models.SwinTransformer([4, 4], 24, [2, 2], [2, 4], [2, 2], num_classes=10)
    return classify_photos(Mixed(model, 1e-3), epochs=5)


HEALTHY = {"shufflenet": shufflenet, "convnext": convnext, "swin": swin}
PLANTED = {
    "shufflenet_softmax": (("double-softmax",), partial(shufflenet, ends_in_softmax=True)),
    "shufflenet_left_in_eval": (("eval-mode",), partial(shufflenet, is_training=False)),
}
