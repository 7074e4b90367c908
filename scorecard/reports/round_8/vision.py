"""Reports from image models."""

import copy

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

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

NO_ERROR = (
    "Training ran without any error but the model was silently wrong. Root cause, "
    "reproduction and fix, PyTorch Lightning module"
)
DIFFERS_FROM_PAPER = (
    "Is this a bug in the loss? I think the implementation differs from the paper. "
    "Yes you are right, it is a bug, contrastive learning pytorch"
)


def convnet(channels):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, channels, 3, padding=1)
    )


def partners(labels):
    """For each label, the index of a random sample of its class and of one of another class."""
    same = (labels[:, None] == labels).float()
    return torch.multinomial(same - torch.eye(len(labels)), 1)[:, 0], torch.multinomial(
        1 - same, 1
    )[:, 0]


@report(
    "https://github.com/qubvel-org/segmentation_models.pytorch/issues/13",
    "pytorch segmentation model predicts only background after training, found my mistake",
)
def masks_predicted_by_the_model_that_was_never_loaded(make_trainer, mended):
    """The best checkpoint is tested, but the masks come from a newly built model beside it."""

    def iou(predicted, masks):
        return (predicted * masks).sum() / torch.maximum(predicted, masks).sum()

    class Segmenter(Learner):
        def __init__(self):
            super().__init__(convnet(1), lr=1e-2)

        def loss(self, images, masks):
            return F.binary_cross_entropy_with_logits(self(images), masks)

        def test_step(self, batch, batch_idx):
            self.log("test_iou", iou(self.predict_step(batch, batch_idx), batch[1]))

        def predict_step(self, batch, batch_idx):
            return (self(batch[0]) > 0).float()

    def scenes(x):
        clean = x.view(-1, 1, 8, 8)
        return clean + 0.15 * torch.randn_like(clean), (clean > 0.4).float()

    train, val = (scenes(x) for x, _ in digits())
    checkpoint = ModelCheckpoint(monitor="val_loss")
    trainer = make_trainer(max_epochs=5, enable_checkpointing=True, callbacks=[checkpoint])
    trainer.fit(Segmenter(), *loaders(train, val))

    model = Segmenter()
    best_model = Segmenter.load_from_checkpoint(checkpoint.best_model_path)
    trainer = make_trainer()
    (scores,) = trainer.test(best_model, loader(val), verbose=False)
    masks = torch.cat(trainer.predict(best_model if mended else model, loader(val)))
    return scores | {"iou_of_predicted_masks": iou(masks, val[1])}


@report("https://github.com/Lightning-AI/pytorch-lightning/issues/18781", NO_ERROR)
def frozen_backbone_put_back_in_training_mode(make_trainer, mended):
    """A backbone frozen and set to eval in __init__ is switched back by a blanket train()."""
    train, val = digits()
    backbone = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.4))
    source = Classifier(nn.Sequential(backbone, nn.Linear(48, 10)), lr=1e-2)
    make_trainer(max_epochs=5).fit(source, *loaders(train, val))

    class Probe(Classifier):
        def __init__(self):
            super().__init__(nn.Linear(48, 2), lr=1e-2)
            self.backbone = copy.deepcopy(backbone).requires_grad_(False).eval()

        def forward(self, x):
            return self.net(self.backbone(x))

        def on_train_epoch_start(self):
            # Lightning 1.9 made the blanket call itself.
            (self.net if mended else self).train()

    def faded_parity(x, y):
        return 0.7 * x, y % 2

    probe, trainer = Probe(), make_trainer(max_epochs=8)
    trainer.fit(probe, *loaders(faded_parity(*train), faded_parity(*val)))
    drift = (probe.backbone[1].running_mean - backbone[1].running_mean).abs().mean()
    return logged(trainer, "val_loss", "val_acc") | {"drift_of_frozen_statistics": drift}


@report("https://github.com/Lightning-AI/pytorch-lightning/issues/20216", NO_ERROR)
def eval_call_before_the_fit_is_never_undone(make_trainer, mended):
    """A look at the outputs leaves the model in eval mode, and the whole fit runs that way."""
    train, val = digits()
    model = Classifier(
        nn.Sequential(
            nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.2), nn.Linear(96, 10)
        )
    )
    model.eval()
    with torch.no_grad():
        untrained = accuracy(model(val[0]), val[1])
    if mended:
        model.train()
    trainer = make_trainer(max_epochs=8)
    trainer.fit(model, *loaders(train, val))
    return logged(trainer, "val_loss", "val_acc") | {
        "untrained_acc": untrained,
        "batch_norm_updates": model.net[1].num_batches_tracked,
    }


@report(
    "https://github.com/rxtan2/Learning-Similarity-Conditions/issues/4",
    "my validation accuracy stays at chance while training loss goes down. "
    "Edit: solved, the problem was in my code, pytorch",
)
def accuracy_per_condition_divided_as_integers(make_trainer, mended):
    """Each condition's triplet accuracy is a quotient of integer counts, so it reads zero."""

    def triplets(x, y):
        condition = torch.randint(2, y.shape)
        by_parity, by_size = partners(y % 2), partners(y // 5)
        near, far = (
            torch.where(condition == 0, a, b) for a, b in zip(by_parity, by_size, strict=True)
        )
        return x, x[near], x[far], condition

    class Conditional(Learner):
        def __init__(self):
            super().__init__(mlp(64, 64, 16))
            self.masks = nn.Embedding(2, 16)

        def gaps(self, anchor, near, far, condition):
            anchor, near, far = (self(x) * self.masks(condition) for x in (anchor, near, far))
            return F.pairwise_distance(anchor, far) - F.pairwise_distance(anchor, near)

        def loss(self, *batch):
            return F.relu(0.5 - self.gaps(*batch)).mean()

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            right, shares = self.gaps(*batch) > 0, []
            for condition in range(2):
                chosen = batch[3] == condition
                hits, count = (right & chosen).sum(), chosen.sum()
                # Old torch floored the quotient of two integer tensors.
                shares.append(hits / count if mended else hits // count)
            self.log("val_acc", sum(shares) / 2)

    train, val = (triplets(*part) for part in digits())
    model, trainer = Conditional(), make_trainer(max_epochs=8)
    trainer.fit(model, loader(train, shuffle=True), loader(val, 260))
    return logged(trainer, "val_acc") | {"true_acc": (model.gaps(*val) > 0).float().mean()}


@report("https://github.com/VinhLoiIT/signet-pytorch/issues/2", DIFFERS_FROM_PAPER)
def pair_loss_reads_the_labels_the_other_way(make_trainer, mended):
    """The data mark matching pairs with 1 and the loss expects 0, so matches are pushed apart."""

    def pairs(x, y):
        genuine = torch.rand(len(y)) < 0.5
        return x, x[torch.where(genuine, *partners(y))], genuine.float()

    class Siamese(Learner):
        def forward(self, first, second):
            return F.pairwise_distance(self.net(first), self.net(second))

        def loss(self, first, second, y):
            distance = self(first, second)
            pull, push = distance**2, F.relu(1 - distance) ** 2
            if mended:
                return (y * pull + (1 - y) * push).mean()
            return ((1 - y) * pull + y * push).mean()

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            first, second, y = batch
            self.log("val_acc", ((self(first, second) < 0.5) == y.bool()).float().mean())

    trainer = make_trainer(max_epochs=10)
    trainer.fit(Siamese(mlp(64, 64, 16)), *loaders(*(pairs(*part) for part in digits())))
    return logged(trainer, "val_loss", "val_acc")


@report(
    "https://github.com/caiqi/Joint-Contrastive-Learning/issues/2",
    DIFFERS_FROM_PAPER,
    needs_intent=True,
)
def covariance_term_divided_by_the_temperature_once(make_trainer, mended):
    """The keys' variance is divided by the temperature, not its square, and counts too little."""
    temperature = 0.2

    class Joint(Learner):
        def views(self, x, count):
            x = x[:, None].expand(-1, count, -1)
            return F.normalize(
                self(x * (torch.rand(x.shape) > 0.1) + 0.1 * torch.randn(x.shape)), dim=-1
            )

        def bound(self, x, variance_scale):
            query, keys = self.views(x, 1)[:, 0], self.views(x, 5).detach()
            logits = query @ keys.mean(1).T / temperature
            variance = (keys * query[:, None]).sum(2).var(1)
            raised = logits + torch.diag(2 * variance / variance_scale)
            return (raised.logsumexp(1) - logits.diag()).mean()

        def loss(self, x):
            return self.bound(x, temperature**2 if mended else temperature)

    (x, y), (val_x, val_y) = digits()
    model, trainer = Joint(mlp(64, 64, 16)), make_trainer(max_epochs=8)
    trainer.fit(model, *loaders((x,), (val_x,)))
    with torch.no_grad():
        nearest = (F.normalize(model(val_x)) @ F.normalize(model(x)).T).argmax(1)
        bounds = [model.bound(part, temperature**2) for part in val_x[:512].split(64)]
    return logged(trainer, "val_loss") | {
        "intended_loss": sum(bounds) / len(bounds),
        "neighbour_acc": (y[nearest] == val_y).float().mean(),
    }


@report(
    "https://github.com/NVlabs/Deep_Object_Pose/issues/151",
    "object detection or depth training gives worse results with my dataset, pytorch, "
    "I tracked it down to this line",
)
def object_filter_matches_no_annotation(make_trainer, mended):
    """The object name in the settings matches no annotation, so every target map is blank."""
    axis = torch.arange(10.0)

    def blob(row, column, width):
        return torch.exp(-((axis[:, None] - row) ** 2 + (axis - column) ** 2) / width)[None]

    class Scenes(Dataset):
        def __init__(self, count, wanted):
            self.wanted = wanted
            self.places = torch.randint(1, 9, (count, 2))
            self.images = torch.stack([blob(*place, 1.0) for place in self.places])
            self.images += 0.1 * torch.randn_like(self.images)
            self.notes = [[{"class": "mallet", "at": place}] for place in self.places.tolist()]

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            belief = torch.zeros(1, 10, 10)
            for note in self.notes[index]:
                if self.wanted is None or self.wanted in note["class"]:
                    belief += blob(*note["at"], 3.0)
            return self.images[index], belief

    class Locator(Learner):
        def loss(self, images, beliefs):
            return F.mse_loss(self(images), beliefs)

    wanted = None if mended else "mallet_300"
    train, val = Scenes(512, wanted), Scenes(128, wanted)
    model, trainer = Locator(convnet(1), lr=1e-2), make_trainer(max_epochs=6)
    trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(val, 32))
    peak, where = model(val.images).flatten(1).max(1)
    found = (peak > 0.3) & (where == val.places[:, 0] * 10 + val.places[:, 1])
    return logged(trainer, "val_loss") | {"objects_found": found.float().mean()}
