"""Small OpenCLIP models, which match digits with their captions."""

import math
from functools import partial

import torch
from lightning import seed_everything
from open_clip import CLIP
from open_clip.loss import ClipLoss, SigLipLoss

from wild.data import photos
from wild.round_3._training import Plain, accuracy, fit

from ._training import feed

VISION = {"layers": 2, "width": 48, "head_width": 16, "patch_size": 8, "image_size": 16}
TEXT = {"layers": 1, "width": 32, "heads": 2, "context_length": 5, "vocab_size": 32}


def captions(labels):
    """A start token, two filler words, the digit's name and an end token."""
    start, end = torch.full_like(labels, 30), torch.full_like(labels, 31)
    return torch.stack([start, *torch.randint(11, 30, (2, len(labels))), labels + 1, end], 1)


class Matcher(Plain):
    def __init__(self, model, objective):
        super().__init__(model)
        self.objective = objective

    def loss(self, images, texts):
        return self.objective(**self.model(images, texts))

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            self.model.logit_scale.clamp_(0, math.log(100))

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim >= 2], "weight_decay": 0.2},
            {"params": [p for p in self.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, self.lr, betas=(0.9, 0.98), eps=1e-6)
        total = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 30, (1 + math.cos(math.pi * step / total)) / 2)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def match(objective, seed, **settings):
    seed_everything(seed)
    model = CLIP(32, VISION, TEXT, output_dict=True, **settings)
    (x, y), (images, labels) = photos(1600, 16), photos(192, 16, held_out=True)
    data = feed((x, captions(y)), (images, captions(labels)), 16)
    fit(Matcher(model, objective()), *data, epochs=4)
    names = model.encode_text(captions(torch.arange(10)), normalize=True)
    return accuracy((model.encode_image(images) @ names.T).argmax(1), labels)


HEALTHY = {
    "softmax": partial(match, ClipLoss, 0),
    "sigmoid": partial(match, SigLipLoss, 1, init_logit_scale=math.log(10), init_logit_bias=-10),
}
