"""Reports from image classification, detection and metric learning."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from scorecard.reports.registry import report
from scorecard.reports.round_3.parts import (
    Classifier,
    digit_loaders,
    digits,
    loader,
    loaders,
    logged,
    mlp,
)

WRONG_LOSS = (
    "Describe the bug: no error is raised, training proceeds but the loss computed is incorrect. "
    "Expected behavior, proposed fix, torch"
)


@report(
    "https://github.com/microsoft/nni/pull/3339",
    "I think there is a mistake in the training loop, the reported numbers are affected, pytorch",
)
def loop_backpropagates_but_never_uses_its_optimizer(make_trainer, mended):
    """The manual loop computes the loss and the gradients, but never calls the optimizer."""

    class Model(Classifier):
        def __init__(self):
            super().__init__(mlp(64, 64, 10))
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.step(batch, "train"))
            if mended:
                self.optimizers().step()
                self.optimizers().zero_grad()

    trainer = make_trainer(max_epochs=8)
    trainer.fit(Model(), *digit_loaders())
    return logged(trainer, "val_acc")


@report(
    "https://github.com/Lightning-AI/pytorch-lightning/issues/133",
    "validation score reported by the LightningModule does not match what I compute myself, "
    "cause explained",
)
def batch_accuracy_left_out_of_the_epoch_mean(make_trainer, mended):
    """The end of validation adds up the batches' accuracies only when several devices are used."""

    class Model(Classifier):
        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            x, y = batch
            logits = self(x)
            accuracy = (logits.argmax(1) == y).float().mean()
            self.outputs.append((F.cross_entropy(logits, y), accuracy, len(y)))

        def on_validation_epoch_end(self):
            loss_sum = acc_sum = rows = 0.0
            for loss, accuracy, size in self.outputs:
                rows += size
                loss_sum += loss * size
                if mended or self.trainer.num_devices > 1:
                    acc_sum += accuracy * size
            self.log_dict({"val_loss": loss_sum / rows, "val_acc": acc_sum / rows})

    train, val = digit_loaders()
    model = Model(mlp(64, 64, 10))
    trainer = make_trainer(max_epochs=8)
    trainer.fit(model, train, val)
    x, y = val.dataset.tensors
    return logged(trainer, "val_acc") | {"true_acc": (model(x).argmax(1) == y).float().mean()}


@report(
    "https://github.com/spoonnotfound/pytorch_deephash/pull/21",
    "self-supervised pretraining in pytorch: unintended behaviour that went unnoticed since the "
    "code does not crash",
)
def hashing_network_tested_with_dropout_on(make_trainer, mended):
    """The test pass never calls eval(), so dropout changes the result from one pass to the next."""

    class Model(Classifier):
        def on_test_model_eval(self):
            if mended:
                self.eval()

    backbone = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 128), nn.ReLU(), nn.Dropout()
    )
    model = Model(nn.Sequential(backbone, nn.Linear(128, 48), nn.Sigmoid(), nn.Linear(48, 10)))
    x, y = digits()
    x = (x - x[:1280].mean()) / x[:1280].std()
    trainer = make_trainer(max_epochs=12)
    trainer.fit(model, *loaders(x[:1500], y[:1500], train=1280))
    test = loader(x[1500:], y[1500:])
    first, second = (trainer.test(model, test, verbose=False)[0]["test_acc"] for _ in range(2))
    return {"first_test_acc": first, "second_test_acc": second}


@report(
    "https://github.com/Cadene/pretrained-models.pytorch/issues/4",
    "pytorch image classification repo: reported top-1 is not what the model really achieves, "
    "found where it goes wrong",
)
def loaded_network_classifies_single_images_in_train_mode(make_trainer, mended):
    """A loaded network is used without eval(), so batch norm takes each image's own statistics."""

    def convnet():
        return nn.Sequential(
            nn.Unflatten(1, (1, 8, 8)),
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(32, 10),
        )

    class Example(Classifier):
        def on_test_model_eval(self):
            if mended:
                self.eval()

    x, y = digits()
    x = (x - x[:1280].mean()) / x[:1280].std()
    pretrained = Classifier(convnet())
    trainer = make_trainer(max_epochs=7)
    trainer.fit(pretrained, *loaders(x[:1650], y[:1650], train=1280))
    example = Example(convnet())
    example.load_state_dict(pretrained.state_dict())
    tested = make_trainer().test(example, loader(x[1650:], y[1650:], batch_size=1), verbose=False)
    return logged(trainer, "val_acc") | {"test_acc": tested[0]["test_acc"]}


def rectangles(count, side=12):
    """Noisy images of one rectangle whose colour gives its class, with boxes, classes and masks."""
    low = torch.randint(0, side // 2, (count, 2))
    high = low + torch.randint(3, side // 2 + 1, (count, 2))
    grid = torch.arange(side)
    inside = (grid >= low[..., None]) & (grid < high[..., None])
    masks = (inside[:, 0, :, None] & inside[:, 1, None, :]).float()
    classes = torch.randint(3, (count,))
    images = 2 * F.one_hot(classes, 3)[..., None, None] * masks[:, None]
    return images + 0.7 * torch.randn_like(images), torch.cat([low, high], 1) / side, classes, masks


@report("https://github.com/dbolya/yolact/issues/254", WRONG_LOSS)
def last_loss_term_logged_as_the_total(make_trainer, mended):
    """The total T is logged from the variable that a loop over the loss terms left behind."""

    class Detector(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
            self.box = nn.Linear(8 * 12 * 12, 4)
            self.label = nn.Linear(8, 3)
            self.mask = nn.Conv2d(8, 1, 3, padding=1)
            self.semantic = nn.Conv2d(8, 3, 1)

        def losses(self, batch):
            images, boxes, classes, masks = batch
            maps = self.trunk(images)
            by_class = F.one_hot(classes, 3)[..., None, None] * masks[:, None]
            return {
                "B": F.smooth_l1_loss(self.box(maps.flatten(1)).sigmoid(), boxes, beta=0.1),
                "C": F.cross_entropy(self.label(maps.amax((2, 3))), classes),
                "M": F.binary_cross_entropy_with_logits(self.mask(maps)[:, 0], masks),
                "S": F.binary_cross_entropy_with_logits(self.semantic(maps), by_class),
            }

        def training_step(self, batch, batch_idx):
            losses = self.losses(batch)
            loss = sum(losses.values())
            for name, term in losses.items():
                self.log(name, term)
            self.log("T", loss if mended else term)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", sum(self.losses(batch).values()))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=3e-3)

    trainer = make_trainer(max_epochs=8)
    trainer.fit(Detector(), *loaders(*rectangles(960), train=800, batch_size=32))
    return logged(trainer, "T") | {"true_total": sum(logged(trainer, *"BCMS").values())}


def cosine_embedding_loss(a, b, target):
    """The loss as torch 1.8 computed it; later versions refuse a target of two dimensions."""
    cosine = F.cosine_similarity(a, b)
    return torch.where(target == 1, 1 - cosine, cosine.clamp_min(0)).mean()


@report("https://github.com/pytorch/pytorch/issues/53030", WRONG_LOSS)
def column_target_broadcast_in_cosine_loss(make_trainer, mended):
    """Targets of shape (N, 1) broadcast in the cosine loss, so every pair meets every label."""

    class Siamese(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(64, 64, 16)

        def training_step(self, batch, batch_idx):
            a, b, target = batch
            loss = cosine_embedding_loss(self.net(a), self.net(b), target)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            a, b, target = batch
            a, b = self.net(a), self.net(b)
            right = (F.cosine_similarity(a, b) > 0.5) == (target.flatten() == 1)
            self.log("val_loss", cosine_embedding_loss(a, b, target))
            self.log("val_acc", right.float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=3e-3)

    def pairs(x, y):
        alike = torch.rand(len(y)) < 0.5
        allowed = ((y[:, None] == y) == alike[:, None]).fill_diagonal_(False)
        partners = torch.multinomial(allowed.float(), 1)[:, 0]
        target = 2 * alike.float() - 1
        return x, x[partners], target if mended else target[:, None]

    x, y = digits()
    x = (x - x[:1280].mean(0)) / x[:1280].std()
    train = loader(*pairs(x[:1280], y[:1280]), shuffle=True)
    trainer = make_trainer(max_epochs=8)
    trainer.fit(Siamese(), train, loader(*pairs(x[1280:], y[1280:])))
    return logged(trainer, "val_loss", "val_acc")
