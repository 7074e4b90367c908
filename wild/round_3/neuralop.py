"""NeuralOperator's models with its relative losses, on drift and diffusion."""

import torch
from lightning import seed_everything
from neuralop import H1Loss, LpLoss
from neuralop.models import FNO, TFNO
from neuralop.training import AdamW

from ._data import diffused
from ._training import Plain, fit, loaders, split, squared_error


class Operator(Plain):
    def __init__(self, model, criterion):
        super().__init__(model, lr=8e-3)
        self.criterion = criterion

    def loss(self, start, end):
        return self.criterion(self.model(start), end)

    def configure_optimizers(self):
        optimizer = AdamW(self.parameters(), lr=self.lr, weight_decay=1e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [schedule]


def train(kind, criterion, seed):
    seed_everything(seed)
    training, (x, y) = split(*diffused(400))
    model = kind(n_modes=(8, 8), in_channels=1, out_channels=1, hidden_channels=12, n_layers=2)
    fit(Operator(model, criterion), *loaders(training, (x, y), 16), epochs=10)
    return squared_error(model(x), y)


HEALTHY = {
    "fourier": lambda: train(FNO, H1Loss(d=2), seed=0),
    "factorised": lambda: train(TFNO, LpLoss(d=2, p=2), seed=1),
}
