"""Diffusers' networks and schedulers, at the size of scikit-learn's digits."""

from functools import partial

import torch
from diffusers import DDPMScheduler, DiTTransformer2DModel, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from lightning import seed_everything
from torch.nn.functional import mse_loss

from ._data import digits
from ._training import Plain, fit, loaders, split


class Denoiser(Plain):
    def __init__(self, model, lr, prediction_type):
        super().__init__(model, lr)
        self.noising = DDPMScheduler(prediction_type=prediction_type)

    def loss(self, images, labels=None):
        noise = torch.randn_like(images)
        time = torch.randint(self.noising.config.num_train_timesteps, (len(images),))
        noisy = self.noising.add_noise(images, noise, time)
        predicted = self.model(noisy, time, class_labels=labels).sample
        if self.noising.config.prediction_type == "v_prediction":
            return mse_loss(predicted, self.noising.get_velocity(images, noise, time))
        return mse_loss(predicted, noise)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(module, *tensors, epochs):
    training, held_out = split(*tensors)
    before = module.loss(*held_out).item()
    fit(module, *loaders(training, held_out, 16), epochs=epochs, gradient_clip_val=1.0)
    return {"loss": module.loss(*held_out).item(), "untrained": before}


def ddpm(lr=5e-4):
    seed_everything(0)
    model = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return train(Denoiser(model, lr, "epsilon"), 2 * digits(side=8)[0] - 1, epochs=2)


def conditional_transformer():
    seed_everything(1)
    images, labels = digits(side=8)
    model = DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=1,
        num_layers=2,
        sample_size=8,
        num_embeds_ada_norm=10,
    )
    return train(Denoiser(model, 1e-3, "v_prediction"), 2 * images - 1, labels, epochs=4)


HEALTHY = {"ddpm": ddpm, "conditional_transformer": conditional_transformer}
PLANTED = {"ddpm_high_rate": (("lr-too-high",), partial(ddpm, lr=0.5))}
