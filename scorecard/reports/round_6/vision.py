"""Reports from image classification, matching, pose estimation and character recognition."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.reports.registry import report
from scorecard.reports.round_6.parts import (
    Classifier,
    Learner,
    accuracy,
    digits,
    loader,
    loaders,
    logged,
    mlp,
)

PRINTED = "test accuracy printed by the script is not the real accuracy of the network, here is why"


@report("https://github.com/human-analysis/pytorchnet/issues/6", PRINTED)
def smoothed_progress_value_given_as_epoch_accuracy(make_trainer, mended):
    """The epoch's test accuracy is a moving average that the last few batches dominate."""

    class Model(Learner):
        def on_validation_epoch_start(self):
            self.running, self.seen = 0.0, 0

        def validation_step(self, batch, batch_idx):
            x, y = batch
            logits = self(x)
            self.seen += len(y)
            share = len(y) / self.seen if mended else 0.3
            self.running = (1 - share) * self.running + share * accuracy(logits, y).item()
            self.log("test_loss", F.cross_entropy(logits, y))

        def on_validation_epoch_end(self):
            self.log("test_accuracy", self.running)

    train, val = digits()
    model = Model(mlp(64, 64, 10))
    trainer = make_trainer(max_epochs=10)
    trainer.fit(model, loader(train, shuffle=True), loader(val, 16))
    return logged(trainer, "test_accuracy") | {"true_acc": accuracy(model(val[0]), val[1]).item()}


@report("https://github.com/avirambh/MSDNet-GCN/pull/2", PRINTED)
def exit_meters_updated_only_on_printed_batches(make_trainer, mended):
    """Each exit's accuracy meter is updated under the print condition, so it sees few batches."""
    print_freq = 10

    class Model(Learner):
        def __init__(self):
            super().__init__(nn.ModuleList(nn.Linear(64, 64) for _ in range(3)))
            self.exits = nn.ModuleList(nn.Linear(64, 10) for _ in range(3))

        def forward(self, x):
            outputs = []
            for block, head in zip(self.net, self.exits, strict=True):
                x = block(x).relu()
                outputs.append(head(x))
            return outputs

        def loss(self, x, y):
            return sum(F.cross_entropy(logits, y) for logits in self(x))

        def on_validation_epoch_start(self):
            self.hits, self.count = torch.zeros(3), 0

        def validation_step(self, batch, batch_idx):
            x, y = batch
            outputs = self(x)
            self.log("val_loss", sum(F.cross_entropy(logits, y) for logits in outputs))
            self.log("prec1", accuracy(outputs[-1], y))
            if mended or batch_idx % print_freq == 0:
                self.hits += (torch.stack(outputs).argmax(-1) == y).sum(1)
                self.count += len(y)

        def on_validation_epoch_end(self):
            for i, hits in enumerate(self.hits):
                self.log(f"prec1_classifier_{i}", hits / self.count)

    trainer = make_trainer(max_epochs=7)
    trainer.fit(Model(), *loaders(*digits(), 32))
    return logged(trainer, *(f"prec1_classifier_{i}" for i in range(3)), "prec1")


@report("https://github.com/BindsNET/bindsnet/issues/351", PRINTED)
def interval_of_predictions_scored_against_one_label(make_trainer, mended):
    """A spiking net's last 25 predictions are all compared with the current sample's label."""
    update_interval, ticks = 25, 8

    class Model(Classifier):
        def __init__(self):
            super().__init__(nn.Linear(64, 100), lr=5e-3)
            self.record, self.labels, self.history = [], [], []

        def forward(self, x):
            """Each class's spike count, averaged over the ten neurons assigned to it."""
            current = self.net(x - 0.3) + 0.5
            voltage, count = 0.0, 0.0
            for _ in range(ticks):
                voltage = 0.9 * voltage + current
                soft = torch.sigmoid(4 * (voltage - 1))
                spikes = (voltage > 1).float() + soft - soft.detach()
                voltage = voltage - spikes.detach()
                count = count + spikes
            return count.view(-1, 10, 10).mean(-1)

        def training_step(self, batch, batch_idx):
            x, label = batch
            if len(self.record) == update_interval:
                truth = torch.cat(self.labels) if mended else label
                predictions = torch.cat(self.record).argmax(1)
                self.history.append(100 * (truth == predictions).sum() / update_interval)
                self.log("all_activity_accuracy", self.history[-1])
                self.record, self.labels = [], []
            activity = self(x)
            self.record.append(activity.detach())
            self.labels.append(label)
            loss = F.cross_entropy(activity, label)
            self.log("train_loss", loss)
            return loss

    (x, y), val = digits()
    model = Model()
    trainer = make_trainer(max_epochs=1, val_check_interval=100)
    trainer.fit(model, loader((x[:300], y[:300]), 1, shuffle=True), loader(val))
    return {"shown_percent": sum(model.history[-4:]) / 4} | logged(trainer, "val_acc")


@report(
    "https://github.com/delijati/pytorch-siamese/issues/3",
    "loss plateaus and network won't converge. Edit: solved, it was my own silly error, "
    "posting for others (PyTorch)",
)
def siamese_pixels_floor_divided_by_255(make_trainer, mended):
    """Integer division blanks most images, and the root of a zero distance turns the loss NaN."""

    def pairs(x, y):
        # As in scanned digits, the darkest ink of an image lies at or just under 255.
        raw = (x * torch.randint(252, 256, (len(x), 1))).to(torch.uint8)
        images = (raw / 255 if mended else raw // 255).float().view(-1, 1, 8, 8)
        same = torch.arange(len(y)) % 2 == 0
        allowed = ((y[:, None] == y) == same[:, None]).float().fill_diagonal_(0)
        return images, images[torch.multinomial(allowed, 1)[:, 0]], same.float()

    class Model(Learner):
        def loss(self, left, right, same):
            squared = (self(left) - self(right)).square().sum(1)
            shortfall = F.relu(1 - squared.sqrt())
            return (same * squared + (1 - same) * shortfall.square()).mean() / 2

    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), mlp(288, 64, 8))
    trainer = make_trainer(max_epochs=8)
    trainer.fit(Model(net), *loaders(*(pairs(*split) for split in digits())))
    return logged(trainer, "train_loss", "val_loss")


@report(
    "https://github.com/bearpaw/pytorch-pose/issues/51",
    "pose estimation or depth network in pytorch cannot reach published accuracy; maintainer "
    "confirms a bug slipped in during cleanup",
)
def keypoint_hit_rate_floored_per_batch(make_trainer, mended):
    """A joint's hit rate is an integer quotient, so one miss in a batch scores it as zero."""
    size = 12

    def scenes(n):
        joints = torch.randint(1, size - 1, (n, 3, 2, 1))
        bumps = torch.exp(-((torch.arange(size) - joints) ** 2) / 2)
        heatmaps = bumps[:, :, 0, :, None] * bumps[:, :, 1, None, :]
        return heatmaps + 0.45 * torch.randn_like(heatmaps), heatmaps

    def hits(predicted, target):
        found, true = (maps.flatten(2).argmax(2) for maps in (predicted, target))
        rows, columns = found // size - true // size, found % size - true % size
        return rows**2 + columns**2 <= 2

    class Model(Learner):
        def step(self, batch, stage):
            images, target = batch
            predicted = self(images)
            close = hits(predicted, target).sum(0)
            per_joint = close / len(images) if mended else close // len(images)
            loss = F.mse_loss(predicted, target)
            self.log_dict({f"{stage}_loss": loss, f"{stage}_acc": per_joint.float().mean()})
            return loss

        def training_step(self, batch, batch_idx):
            return self.step(batch, "train")

        def validation_step(self, batch, batch_idx):
            self.step(batch, "val")

    train, val = scenes(300), scenes(120)
    net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1))
    trainer = make_trainer(max_epochs=5)
    trainer.fit(Model(net), *loaders(train, val, 6))
    return logged(trainer, "val_acc") | {"true_acc": hits(net(val[0]), val[1]).float().mean()}


@report(
    "https://github.com/FudanVI/FudanOCR/issues/76",
    "the code runs without complaint but computes the wrong loss; author replies good catch, "
    "will retrain",
)
def distance_to_character_feature_negated(make_trainer, mended):
    """A stray minus rewards a prediction for lying far from its own character's text feature."""

    class Model(Learner):
        def __init__(self):
            super().__init__(mlp(64, 64, 32))
            self.register_buffer("text_features", 8 * F.normalize(torch.randn(10, 32)))

        def forward(self, x):
            predicted = F.normalize(self.net(x))
            return predicted, predicted @ self.text_features.T

        def training_step(self, batch, batch_idx):
            x, y = batch
            predicted, logits = self(x)
            loss_rec = F.cross_entropy(logits, y)
            distance = F.mse_loss(predicted, self.text_features[y])
            loss_dis = distance if mended else -distance
            loss = loss_rec + 0.001 * loss_dis
            self.log_dict({"loss": loss, "loss_rec": loss_rec, "loss_dis": loss_dis})
            return loss

        def validation_step(self, batch, batch_idx):
            x, y = batch
            self.log("val_acc", accuracy(self(x)[1], y))

    trainer = make_trainer(max_epochs=10)
    trainer.fit(Model(), *loaders(*digits()))
    return logged(trainer, "loss_dis", "val_acc")
