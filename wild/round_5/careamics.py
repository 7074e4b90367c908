"""CAREamics' denoisers, through its own configuration, data module and Trainer."""

from functools import partial

import torch
from careamics import CAREamist
from careamics.config import (
    create_care_configuration,
    create_n2n_configuration,
    create_n2v_configuration,
)
from lightning import seed_everything

from wild.round_3._data import smooth_fields

from ._training import restoration


def cells(count):
    """Bright blobs on a dark ground, in a camera's counts."""
    return 200 + 600 * torch.sigmoid(4 * smooth_fields(count, 1, 64, coarse=8)[:, 0] - 2)


def noisy(images):
    return images + 120 * torch.randn_like(images)


def denoise(configure, seed, target=None, lr=None, epochs=5, **settings):
    seed_everything(seed)
    config = configure(
        experiment_name="cells",
        data_type="array",
        axes="SYX",
        patch_size=[16, 16],
        batch_size=8,
        num_epochs=epochs,
        model_params={"num_channels_init": 16},
        **settings,
    )
    if lr:
        config.algorithm_config.optimizer.parameters["lr"] = lr
    clean, held_out = cells(20), cells(3)
    seen = noisy(held_out)
    data = {"train_source": noisy(clean).numpy(), "val_source": seen.numpy()}
    if target:
        data.update(train_target=target(clean).numpy(), val_target=target(held_out).numpy())
    careamist = CAREamist(config)
    careamist.train(**data)
    restored = torch.cat([torch.as_tensor(each) for each in careamist.predict(seen.numpy())])
    return restoration(restored.view_as(seen), seen, held_out)


noise2void = partial(denoise, create_n2v_configuration, masked_pixel_percentage=2.0, roi_size=5)
care = partial(denoise, create_care_configuration, 2)

HEALTHY = {
    "noise2void": partial(noise2void, 0),
    "noise2void2": partial(noise2void, 1, use_n2v2=True),
    "care": partial(care, torch.clone),
    "noise2noise": partial(denoise, create_n2n_configuration, 3, noisy),
}
PLANTED = {
    "care_files_out_of_order": (("labels-unrelated",), partial(care, lambda x: x.roll(1, 0))),
}
