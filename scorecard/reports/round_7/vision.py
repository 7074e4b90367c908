"""Reports from image classification, super-resolution and self-supervised learning."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from scorecard.reports.registry import report
from scorecard.reports.round_7.parts import (
    Classifier,
    Learner,
    accuracy,
    digits,
    loader,
    loaders,
    logged,
    mlp,
)

LOW_PROBE = (
    "self-supervised pretraining linear probe accuracy is far too low, "
    "I think this line of the pytorch code is wrong"
)
WRONG_METRIC = (
    "lightning module validation metric looks wrong compared with computing it by hand, "
    "turned out to be my code"
)


def augment(x):
    return x * (torch.rand_like(x) > 0.15) + 0.1 * torch.randn_like(x)


@report(
    "https://github.com/clcarwin/sphereface_pytorch/issues/31",
    "pytorch image classifier accuracy stuck at chance level, finally found my mistake",
)
def trained_on_rgb_tested_on_bgr(make_trainer, mended):
    """The training reader gives RGB images and the test reader gives BGR."""
    tints = torch.tensor([0.85, 0.6, 0.4]) + 0.3 * (torch.rand(10, 3) - 0.5)

    def photograph(x, y):
        colour = tints[y] + 0.05 * torch.randn(len(y), 3)
        return (colour[:, :, None] * x[:, None]).view(-1, 3, 8, 8), y

    def read_for_training(images, labels):
        return 2 * images - 1, labels

    def read_for_testing(images, labels):
        images = images.flip(1)  # As OpenCV decodes them.
        if mended:
            images = images[:, [2, 1, 0]]
        return 2 * images - 1, labels

    train, (x, y) = digits()
    train, val = photograph(*train), photograph(x[:256], y[:256])
    test = photograph(x[256:], y[256:])
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.PReLU(16), nn.Flatten(), mlp(576, 64, 10))
    model, trainer = Classifier(net), make_trainer(max_epochs=10)
    trainer.fit(model, *loaders(read_for_training(*train), read_for_training(*val)))
    figures = logged(trainer, "val_acc")
    trainer.test(model, loader(read_for_testing(*test)), verbose=False)
    return figures | logged(trainer, "test_acc")


@report(
    "https://github.com/soapisnotfat/super-resolution/issues/30",
    "image super-resolution or denoising pytorch PSNR lower than reported, "
    "there is an error in the training script",
)
def psnr_taken_from_the_l1_criterion(make_trainer, mended):
    """PSNR is computed from the training criterion, which is L1 and not the squared error."""

    def pairs(x):
        images = x.view(-1, 1, 8, 8)
        return F.avg_pool2d(images, 2), images

    class Model(Learner):
        def loss(self, small, large):
            return F.l1_loss(self(small), large)

        def validation_step(self, batch, batch_idx):
            small, large = batch
            output = self(small)
            loss = F.l1_loss(output, large)
            mse = F.mse_loss(output, large) if mended else loss
            self.log_dict({"val_loss": loss, "val_psnr": 10 * torch.log10(1 / mse)})

    train, val = (pairs(x) for x, _ in digits())
    net = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 4, 3, padding=1),
        nn.PixelShuffle(2),
    )
    trainer = make_trainer(max_epochs=8)
    trainer.fit(Model(net), *loaders(train, val))
    with torch.no_grad():
        true_psnr = -10 * F.mse_loss(net(val[0]), val[1]).log10()
    return logged(trainer, "val_psnr") | {"true_psnr": true_psnr}


@report("https://github.com/open-mmlab/mmselfsup/issues/724", LOW_PROBE)
def linear_probe_tested_without_being_fitted(make_trainer, mended):
    """The pretraining checkpoint goes straight to the probe's test, so the head is random."""

    def network(name, head):
        net = nn.Sequential()
        net.add_module("backbone", nn.Sequential(mlp(64, 128, 64), nn.ReLU()))
        net.add_module(name, head)
        return net

    class SimCLR(Learner):
        def loss(self, x):
            z = F.normalize(self(torch.cat([augment(x), augment(x)])), dim=1)
            scores = (z @ z.T / 0.2).masked_fill(torch.eye(len(z), dtype=torch.bool), -1e4)
            return F.cross_entropy(scores, torch.arange(len(z)).roll(len(x)))

    class Probe(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net.head.parameters(), self.lr)

    train, (x, y) = digits()
    val, test = (x[:256], y[:256]), (x[256:], y[256:])
    trainer = make_trainer(max_epochs=8)
    trainer.fit(SimCLR(network("neck", mlp(64, 64, 32))), *loaders(train[:1], val[:1]))
    path = Path(trainer.default_root_dir) / "pretrained.ckpt"
    trainer.save_checkpoint(path, weights_only=True)

    probe = Probe(network("head", nn.Linear(64, 10)), lr=3e-2)
    probe.load_state_dict(torch.load(path, weights_only=False)["state_dict"], strict=False)
    probe.net.backbone.requires_grad_(False)
    trainer = make_trainer(max_epochs=8)
    if mended:
        trainer.fit(probe, *loaders(train, val))
    trainer.test(probe, loader(test), verbose=False)
    return logged(trainer, "test_acc")


@report("https://github.com/lucidrains/byol-pytorch/issues/16", LOW_PROBE, needs_intent=True)
def self_supervision_starts_from_supervised_weights(make_trainer, mended):
    """BYOL starts from a backbone trained on the labels, which inflates its label-free score."""

    def backbone():
        return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 16))

    def head(width):
        return nn.Sequential(nn.Linear(width, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 32))

    class BYOL(Learner):
        def __init__(self, encoder):
            super().__init__(nn.Sequential(encoder, head(16)), lr=1e-3)
            self.predictor = head(32)
            self.target = copy.deepcopy(self.net).requires_grad_(False)

        def loss(self, x):
            views = torch.cat([augment(x), augment(x)])
            with torch.no_grad():
                targets = self.target(views).roll(len(x), 0)
            return 2 - 2 * F.cosine_similarity(self.predictor(self(views)), targets).mean()

        @torch.no_grad()
        def on_train_batch_end(self, outputs, batch, batch_idx):
            for slow, fast in zip(self.target.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast, 0.02)

        def configure_optimizers(self):
            return torch.optim.Adam([*self.net.parameters(), *self.predictor.parameters()], self.lr)

    train, val = digits()
    pretrained = backbone()
    supervised = Classifier(nn.Sequential(pretrained, nn.ReLU(), nn.Linear(16, 10)))
    make_trainer(max_epochs=6).fit(supervised, *loaders(train, val))

    encoder = backbone()
    if not mended:
        encoder.load_state_dict(pretrained.state_dict())
    make_trainer(max_epochs=8).fit(BYOL(encoder), *loaders(train[:1], val[:1]))
    with torch.no_grad():
        known, unknown = encoder.eval()(train[0]), encoder(val[0])
    centres = torch.stack([known[train[1] == label].mean(0) for label in range(10)])
    return {"label_free_acc": accuracy(-torch.cdist(unknown, centres), val[1])}


@report(
    "https://github.com/privacytrustlab/ml_privacy_meter/issues/95",
    "mistake in the pytorch tutorial notebook: the model trains but the result is not correct, "
    "should be",
)
def probabilities_fed_to_cross_entropy(make_trainer, mended):
    """The network ends in a softmax, and cross-entropy with one-hot targets applies another."""

    class Model(Learner):
        def validation_step(self, batch, batch_idx):
            x, y = batch
            output = self(x)
            self.log("val_loss", F.cross_entropy(output, y))
            self.log("val_acc", accuracy(output, y.argmax(1)))

    train, val = ((x.view(-1, 1, 8, 8), F.one_hot(y, 10).float()) for x, y in digits())
    net = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), mlp(144, 64, 10)
    )
    if not mended:
        net.append(nn.Softmax(dim=1))
    trainer = make_trainer(max_epochs=12)
    trainer.fit(Model(net, lr=5e-3), *loaders(train, val))
    with torch.no_grad():
        train_acc = accuracy(net(train[0]), train[1].argmax(1))
    return logged(trainer, "val_loss", "val_acc") | {"train_acc": train_acc}


@report("https://github.com/Lightning-AI/torchmetrics/issues/597", WRONG_METRIC)
def epoch_accuracy_computed_and_never_reset(make_trainer, mended):
    """The metric is computed by hand and never reset, so each epoch's figure holds all others."""

    class Model(Learner):
        def __init__(self, net):
            super().__init__(net)
            self.val_accuracy = MulticlassAccuracy(10, average="micro")

        def validation_step(self, batch, batch_idx):
            x, y = batch
            logits = self(x)
            self.log("val_loss", F.cross_entropy(logits, y))
            self.log("val_acc_of_batches", self.val_accuracy(logits.argmax(1), y))

        def on_validation_epoch_end(self):
            self.log("val_acc", self.val_accuracy.compute())
            if mended:
                self.val_accuracy.reset()

    trainer = make_trainer(max_epochs=10)
    trainer.fit(Model(mlp(64, 64, 10)), *loaders(*digits()))
    return logged(trainer, "val_acc", "val_acc_of_batches")


@report("https://github.com/Erlemar/pytorch_tempest/pull/51", WRONG_METRIC)
def training_step_logs_the_loss_and_returns_nothing(make_trainer, mended):
    """The step logs its loss and metric but does not return the loss, so nothing is optimised."""

    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            x, y = batch
            logits = self(x)
            loss = F.cross_entropy(logits, y)
            self.log("train_loss", loss, on_step=True, on_epoch=True)
            self.log("train_acc", accuracy(logits, y), on_step=True, on_epoch=True)
            if mended:
                return loss
            return None

    trainer = make_trainer(max_epochs=8)
    trainer.fit(Model(mlp(64, 64, 10, dropout=0.1)), *loaders(*digits()))
    return logged(trainer, "val_loss", "val_acc")
