"""timm's stock models, with its optimizers, schedules, mixup and weight averaging."""

from functools import partial

import lightning as L
import timm
from timm.data import Mixup
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch.nn import functional as F

from wild import data


class Classifier(L.LightningModule):
    def __init__(self, network, recipe, mixes=False, averages=False, has_late_head=False):
        super().__init__()
        self.network, self.recipe, self.has_late_head = network, recipe, has_late_head
        self.mixup = Mixup(0.8, 1.0, num_classes=10) if mixes else None
        self.average = ModelEmaV3(network, use_warmup=True) if averages else None

    def training_step(self, batch):
        images, labels = self.mixup(*batch) if self.mixup else batch
        smoothing = 0.0 if self.mixup else 0.1
        loss = F.cross_entropy(self.network(images), labels, label_smoothing=smoothing)
        self.log("train_loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        if self.average:
            self.average.update(self.network, step=self.global_step)

    def validation_step(self, batch):
        scores = (self.average or self.network)(batch[0])
        accuracy = (scores.argmax(1) == batch[1]).float().mean()
        self.log_dict({"val_loss": F.cross_entropy(scores, batch[1]), "val_accuracy": accuracy})

    def configure_optimizers(self):
        optimizer = create_optimizer_v2(self.network, **self.recipe)
        if self.has_late_head:
            self.network.reset_classifier(10)
        steps = self.trainer.estimated_stepping_batches
        cosine = CosineLRScheduler(optimizer, steps, warmup_t=steps // 10, warmup_lr_init=1e-6)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(self.global_step)


def fit(name, recipe, size, steps, network=None, make=data.photos, clip=None, **options):
    L.seed_everything(0)
    model = Classifier(timm.create_model(name, num_classes=10, **network or {}), recipe, **options)
    training = data.batches(*make(8 * steps, size), size=32)
    held_out = data.batches(*make(128, size, held_out=True), size=64, shuffle=False)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False}
    trainer = L.Trainer(max_epochs=4, gradient_clip_val=clip, accelerator="cpu", **quiet)
    trainer.fit(model, training, held_out)


def as_bytes(*args, **options):
    images, labels = data.colour_digits(*args, **options)
    return 255 * images, labels


SGD = {"opt": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 1e-4}
ADAMW = {"opt": "adamw", "lr": 1e-3, "weight_decay": 0.05}
RMSPROP = {"opt": "rmsproptf", "lr": 0.016, "eps": 1e-3, "momentum": 0.9, "weight_decay": 1e-5}
VIT = {"img_size": 16, "patch_size": 4, "depth": 2, "embed_dim": 96, "drop_path_rate": 0.1}
CONVNEXT = {"depths": (1, 1, 2, 1), "dims": (24, 48, 96, 192), "drop_path_rate": 0.1}
EFFICIENTNET = {"drop_rate": 0.2}

resnet = partial(fit, "resnet18", SGD, 16, 120, {"channels": (16, 32, 64, 128)})
vit = partial(fit, "vit_tiny_patch16_224", ADAMW, 16, 240, VIT, clip=1.0)
mobilenet = partial(fit, "mobilenetv3_small_050", size=32, steps=120)

HEALTHY = {
    "resnet": resnet,
    "vit": vit,
    "convnext_mixup": partial(
        fit, "convnext_atto", ADAMW, 32, 200, CONVNEXT, mixes=True, averages=True
    ),
    "efficientnet": partial(fit, "test_efficientnet", RMSPROP, 32, 160, EFFICIENTNET),
    "mobilenet": partial(mobilenet, {"opt": "lamb", "lr": 5e-3, "weight_decay": 0.02}),
}
PLANTED = {
    "vit_unscaled": (("input-scale",), partial(vit, make=as_bytes)),
    "resnet_late_head": (("not-in-optimizer",), partial(resnet, has_late_head=True)),
    "mobilenet_lr": (("lr-too-high",), partial(mobilenet, ADAMW | {"lr": 0.5})),
}
