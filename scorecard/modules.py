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
