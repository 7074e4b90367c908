"""What this round adds to the helpers of round 3, whose runs also return held-out scores."""

import torch
from torch.nn import functional as F

from wild.data import batches, photos
from wild.round_3._training import Plain, accuracy, fit


class Classifier(Plain):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)


class OwnLoss(Plain):
    """For a model that returns its loss."""

    def loss(self, *batch):
        return self.model(*batch)


def feed(training, held_out, size):
    return batches(*training, size=size), batches(*held_out, size=size, shuffle=False)


def classify_photos(module, epochs, side=16, batch_size=32, alter=lambda x, y: (x, y), **settings):
    training, (x, y) = alter(*photos(1600, side)), alter(*photos(192, side, held_out=True))
    fit(module, *feed(training, (x, y), batch_size), epochs=epochs, **settings)
    return accuracy(module.model(x).argmax(1), y)


@torch.no_grad()
def restoration(restored, degraded, clean):
    """Guessing is to hand back the degraded image."""
    return {
        "squared error": F.mse_loss(restored, clean).item(),
        "guessing": F.mse_loss(degraded, clean).item(),
    }
