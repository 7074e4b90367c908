"""Gaussian diffusion of images and of sequences, with the library's own U-Nets."""

from functools import partial

from denoising_diffusion_pytorch import GaussianDiffusion, GaussianDiffusion1D, Unet, Unet1D
from lightning import seed_everything

from wild.data import batches, digits
from wild.round_3._data import waves
from wild.round_3._training import fit

from ._training import OwnLoss

SMALL = {"dim": 8, "dim_mults": (1, 2), "channels": 1, "attn_heads": 2, "attn_dim_head": 8}


def diffuse(model, x, held_out):
    untrained = model(held_out).item()
    fit(OwnLoss(model), batches(x, size=16), epochs=3, gradient_clip_val=1.0)
    return {"loss": model(held_out).item(), "untrained": untrained}


def images(white=1.0):
    seed_everything(0)
    model = GaussianDiffusion(Unet(**SMALL), image_size=8)
    return diffuse(model, white * digits(720, 8)[0], white * digits(256, 8, held_out=True)[0])


def sequences():
    seed_everything(1)
    model = GaussianDiffusion1D(Unet1D(**SMALL), seq_length=32, objective="pred_v")
    x = (0.5 + waves(1056, 32)[0] / 5).clamp(0, 1)
    return diffuse(model, x[:800], x[800:])


HEALTHY = {"images": images, "sequences": sequences}
PLANTED = {"images_in_bytes": (("input-scale",), partial(images, white=255.0))}
