"""Lightning modules that several cases share."""

import lightning as L
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam, AdamW


class Classifier(L.LightningModule):
    def __init__(self, net, optimizer=Adam, lr=3e-3, criterion=None):
        super().__init__()
        self.net = net
        self.criterion = criterion or nn.CrossEntropyLoss()
        self.optimizer_class = optimizer
        self.lr = lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = self.criterion(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log("val_loss", self.criterion(logits, y))
        self.log("val_acc", (logits.argmax(-1) == y).float().mean())

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=self.lr)


class Regressor(L.LightningModule):
    def __init__(self, net, optimizer=Adam, lr=1e-2):
        super().__init__()
        self.net = net
        self.optimizer_class = optimizer
        self.lr = lr

    def compute_loss(self, batch):
        return F.mse_loss(self.net(batch["features"]).squeeze(-1), batch["target"])

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.compute_loss(batch))

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=self.lr)


class LanguageModel(L.LightningModule):
    def __init__(self, net, lr=1e-2):
        super().__init__()
        self.net = net
        self.lr = lr

    def compute_loss(self, batch):
        tokens = batch["input_ids"]
        logits = self.net(tokens[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.compute_loss(batch))

    def configure_optimizers(self):
        return AdamW(self.parameters(), lr=self.lr)


class FineTuner(L.LightningModule):
    def __init__(self, model, lr=3e-3):
        super().__init__()
        self.model = model
        self.lr = lr

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss)

    def configure_optimizers(self):
        return AdamW([p for p in self.parameters() if p.requires_grad], lr=self.lr)


class Task(L.LightningModule):
    """Minimises ``loss(net, batch)``.

    Args:
        schedule: Maps the optimizer to Lightning's scheduler configuration.
        val_loss: Replaces ``loss`` in validation, where the mistake would distort the measure.
    """

    def __init__(self, net, loss, optimizer=Adam, lr=3e-3, schedule=None, val_loss=None):
        super().__init__()
        self.net = net
        self.loss = loss
        self.val_loss = val_loss or loss
        self.optimizer_class = optimizer
        self.lr = lr
        self.schedule = schedule

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.net, batch)
        self.log("train_loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.val_loss(self.net, batch), batch_size=1)

    def configure_optimizers(self):
        optimizer = self.optimizer_class(self.parameters(), lr=self.lr)
        if self.schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.schedule(optimizer)}


class ManualTask(Task):
    """A task whose subclass steps the optimizers in ``training_step``."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False


def each_step(scheduler, *args, **kwargs):
    """A ``schedule`` for ``Task`` that advances with every optimizer step."""
    return lambda optimizer: {
        "scheduler": scheduler(optimizer, *args, **kwargs),
        "interval": "step",
    }
