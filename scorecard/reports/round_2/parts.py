"""Data and models that several programs of this round share."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(*tensors, batch_size=32, shuffle=False):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, shuffle=shuffle)


def split(*tensors, n_train, batch_size=32, val_batch_size=64):
    """A shuffled loader of the first ``n_train`` rows, and an ordered one of the rest."""
    return (
        loader(*(t[:n_train] for t in tensors), batch_size=batch_size, shuffle=True),
        loader(*(t[n_train:] for t in tensors), batch_size=val_batch_size),
    )


def logged(trainer, *names):
    return {name: trainer.callback_metrics[name] for name in names}


def digits(standardise=True):
    """The 8x8 digits in random order, standardised or in [0, 1]."""
    data = load_digits()
    order = torch.randperm(len(data.target))
    images = torch.tensor(data.images, dtype=torch.float32)[order, None] / 16
    return normalise(images) if standardise else images, torch.tensor(data.target)[order]


def normalise(images):
    return (images - 0.305) / 0.376


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


def mlp(inputs, hidden, outputs, dropout=0.0):
    layers = [nn.Linear(inputs, hidden), nn.ReLU()]
    if dropout:
        layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def conv_block(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = conv_block(width, width)

    def forward(self, x):
        return x + self.body(x)


def resnet(outputs=10, dropout=0.0):
    """A small residual network for 8x8 images."""
    layers = [conv_block(1, 8), conv_block(8, 16, 2), Residual(16), nn.Flatten()]
    if dropout:
        layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(256, outputs))


class Learner(L.LightningModule):
    """A network trained with Adam."""

    def __init__(self, net, lr=3e-3):
        super().__init__()
        self.net = net
        self.lr = lr

    def forward(self, *inputs):
        return self.net(*inputs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class Classifier(Learner):
    """Cross-entropy on batches whose last tensor is the label."""

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def step(self, batch, stage):
        *inputs, labels = batch
        logits = self(*inputs)
        loss = F.cross_entropy(logits, labels)
        self.log_dict({f"{stage}_loss": loss, f"{stage}_acc": accuracy(logits, labels)})
        return loss


@torch.no_grad()
def held_out_accuracy(model, val):
    *inputs, labels = val.dataset.tensors
    return accuracy(model.eval()(*inputs), labels)


def rectangles(n):
    """Noisy 16x16 images of one rectangle each, and its (x, y, w, h) as shares of the side."""
    ratio = torch.empty(n).uniform_(-0.45, 0.45).exp()
    scale = torch.empty(n).uniform_(0.3, 0.5)
    size = torch.stack([scale * ratio, scale / ratio], 1)
    centre = size / 2 + torch.rand(n, 2) * (1 - size)
    pixels = (torch.arange(16) + 0.5) / 16
    cover = ((size[..., None] / 2 - (pixels - centre[..., None]).abs()) * 16 + 0.5).clamp(0, 1)
    images = cover[:, 1, :, None] * cover[:, 0, None, :] + 0.1 * torch.randn(n, 16, 16)
    return (images[:, None] - 0.16) / 0.36, torch.cat([centre, size], 1)


def iou(a, b):
    """Intersection over union of (x, y, w, h) boxes, with broadcasting."""
    low = torch.maximum(a[..., :2] - a[..., 2:] / 2, b[..., :2] - b[..., 2:] / 2)
    high = torch.minimum(a[..., :2] + a[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2)
    shared = (high - low).clamp(min=0).prod(-1)
    return shared / (a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - shared)


class Detector(Learner):
    """Predicts ``depth`` numbers for each anchor of a 4x4 grid, and scores its best box."""

    def __init__(self, anchors, depth):
        blocks = [conv_block(1, 8, 2), conv_block(8, 24, 2), conv_block(24, 24)]
        super().__init__(nn.Sequential(*blocks, nn.Conv2d(24, anchors * depth, 3, padding=1)))
        self.depth = depth

    def forward(self, images):
        return self.net(images).permute(0, 2, 3, 1).reshape(len(images), -1, self.depth)

    def detect(self, out):
        """Every anchor's box and score."""
        raise NotImplementedError

    def losses(self, out, truth):
        """The terms of the loss, by name."""
        raise NotImplementedError

    def training_step(self, batch, batch_idx):
        terms = self.losses(self(batch[0]), batch[1])
        loss = sum(terms.values())
        self.log_dict(terms | {"train_loss": loss})
        return loss

    def on_validation_epoch_start(self):
        self.found = []

    def validation_step(self, batch, batch_idx):
        images, truth = batch
        out = self(images)
        self.log("val_loss", sum(self.losses(out, truth).values()))
        boxes, scores = self.detect(out)
        score, best = scores.max(1)
        self.found.append((score, iou(boxes[torch.arange(len(best)), best], truth)))

    def on_validation_epoch_end(self):
        scores, overlaps = map(torch.cat, zip(*self.found, strict=True))
        thresholds = torch.linspace(0.5, 0.95, 10)[:, None]
        hits = (overlaps[scores.argsort(descending=True)] > thresholds).float()
        precision = hits.cumsum(1) / torch.arange(1, len(scores) + 1)
        average = (precision * hits).mean(1)
        self.log_dict({"mAP": average.mean(), "mAP_50": average[0]})
