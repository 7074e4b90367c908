"""The little of Lightning that a library without its own module needs, and held-out scores.

A run returns its score on held-out data beside that of guessing, to show that it learns.
"""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Plain(lightning.LightningModule):
    """A subclass gives ``loss``, which takes the parts of a batch."""

    def __init__(self, model, lr=1e-3):
        super().__init__()
        self.model, self.lr = model, lr

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def split(*tensors):
    """The first four fifths of each tensor, and the last fifth."""
    cut = len(tensors[0]) * 4 // 5
    return [t[:cut] for t in tensors], [t[cut:] for t in tensors]


def loaders(train, held_out, batch_size):
    return (
        DataLoader(TensorDataset(*train), batch_size, shuffle=True),
        DataLoader(TensorDataset(*held_out), batch_size),
    )


def fit(module, *data, epochs, **settings):
    """Leaves the module ready to be scored."""
    trainer = lightning.Trainer(max_epochs=epochs, enable_checkpointing=False, **QUIET, **settings)
    trainer.fit(module, *data)
    module.eval()


def accuracy(predicted, labels):
    commonest = labels.long().flatten().bincount().max() / labels.numel()
    return {"accuracy": (predicted == labels).float().mean().item(), "guessing": commonest.item()}


def squared_error(predicted, targets):
    error = (predicted.reshape(targets.shape) - targets).square().mean()
    return {"squared error": error.item(), "guessing": targets.var(0).mean().item()}
