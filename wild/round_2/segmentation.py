"""segmentation-models-pytorch, with its own losses, Adam at 2e-4 and a cosine schedule."""

from functools import partial

import lightning as L
import segmentation_models_pytorch as smp
import torch

from wild import data


class Segmenter(L.LightningModule):
    def __init__(self, network, criterion):
        super().__init__()
        self.network, self.criterion = network, criterion

    def training_step(self, batch):
        return self.criterion(self.network(batch[0]).contiguous(), batch[1])

    def validation_step(self, batch):
        scores, masks = self.network(batch[0]).contiguous(), batch[1]
        found = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0
        accuracy = (found == masks).float().mean()
        self.log_dict({"val_loss": self.criterion(scores, masks), "val_accuracy": accuracy})

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters(), lr=2e-4)
        steps = self.trainer.estimated_stepping_batches
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps, eta_min=1e-5)
        return [adam], [{"scheduler": cosine, "interval": "step"}]


def fit(architecture, criterion, classes, **options):
    L.seed_everything(0)
    network = architecture(encoder_weights=None, classes=classes, **options)
    loaders = [data.batches(*data.scenes(n, 32, max(classes, 2)), size=8) for n in (320, 32)]
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False}
    L.Trainer(max_epochs=3, accelerator="cpu", **quiet).fit(Segmenter(network, criterion), *loaders)


unet = partial(
    fit,
    smp.Unet,
    smp.losses.DiceLoss("multiclass"),
    4,
    encoder_name="resnet18",
    encoder_depth=3,
    decoder_channels=(64, 32, 16),
)
fpn = partial(
    fit,
    smp.FPN,
    smp.losses.FocalLoss("binary"),
    1,
    encoder_name="tu-mobilenetv3_small_050",
    decoder_pyramid_channels=64,
    decoder_segmentation_channels=32,
)

HEALTHY = {"unet_dice": unet, "fpn_focal": fpn}
PLANTED = {"unet_softmax": (("double-softmax",), partial(unet, activation="softmax2d"))}
