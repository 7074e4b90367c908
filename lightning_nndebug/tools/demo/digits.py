"""A classifier for scikit-learn's handwritten digits, and six ways to get it wrong."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

Batch = tuple[Tensor, Tensor]

_VALIDATION_SAMPLES = 357
_BATCH_SIZE = 32
_DAMAGED_SAMPLE = 700


def digit_loaders(missing_pixel: bool = False) -> tuple[DataLoader, DataLoader]:
    """Training and validation loaders. With ``missing_pixel``, one training image holds a NaN."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(pixels).float()[order] / 8 - 0.6, torch.tensor(labels)[order]
    if missing_pixel:
        x[_DAMAGED_SAMPLE, 0] = torch.nan
    train = TensorDataset(x[:-_VALIDATION_SAMPLES], y[:-_VALIDATION_SAMPLES])
    validation = TensorDataset(x[-_VALIDATION_SAMPLES:], y[-_VALIDATION_SAMPLES:])
    return DataLoader(train, _BATCH_SIZE, shuffle=True), DataLoader(validation, _VALIDATION_SAMPLES)


class DigitClassifier(LightningModule):
    """Three linear layers with nothing wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
        self.hidden = nn.Sequential(nn.Linear(64, 48), nn.ReLU())
        self.head = nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(self.encoder(x)))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        logits, labels = self(batch[0]), batch[1]
        self.log("val_loss", F.cross_entropy(logits, labels))
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


class DetachedEncoder(DigitClassifier):
    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(self.encoder(x).detach()))


class ForgottenLayer(DigitClassifier):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([*self.encoder.parameters(), *self.head.parameters()], lr=3e-3)


class NegativeBiases(DigitClassifier):
    def __init__(self) -> None:
        super().__init__()
        nn.init.normal_(self.get_parameter("hidden.0.bias"), mean=-5.0, std=1.0)


class ComparesAllPairs(DigitClassifier):
    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        logits, labels = self(batch[0]), batch[1]
        self.log("val_loss", F.cross_entropy(logits, labels))
        self.log("val_accuracy", (logits.argmax(1, keepdim=True) == labels).float().mean())


class KeepsLiveWeights(DigitClassifier):
    def on_validation_epoch_end(self) -> None:
        self.best_weights = self.state_dict()
