"""How the loader feeds the model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import lightning_nndebug as nnd
from tests.support import Classifier, blobs, fit, loader, rules


def found(data, model=None, **options):
    return rules(fit(model or Classifier(), data, [nnd.DataCheck()], **options))


@pytest.mark.parametrize(
    ("shuffle", "reseeds", "expected"),
    [(True, True, ["fixed-randomness"]), (True, False, []), (False, True, [])],
)
def test_a_loader_that_is_to_shuffle_and_keeps_its_order(shuffle, reseeds, expected):
    generator = torch.Generator().manual_seed(0)

    class Reseeding(Classifier):
        def on_train_epoch_end(self):
            if reseeds:
                generator.manual_seed(0)

    data = loader(*blobs(64), shuffle=shuffle, generator=generator)

    assert found(data, Reseeding(), max_epochs=3) == expected


@pytest.mark.parametrize("reseeds", [True, False])
def test_noise_that_is_the_same_on_every_step(reseeds):
    class Noisy(Classifier):
        def forward(self, x):
            if reseeds:
                torch.manual_seed(0)
            return self.net(x + torch.randn_like(x))

    assert found(None, Noisy(), max_steps=4) == ["fixed-randomness"] * reseeds


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda row: row.mul_(0.5), ["data-changes"]),
        (lambda row: row.clone().mul_(0.5), []),
        (lambda row: row.clamp_(-1, 1), []),
        (lambda row: row.normal_(), []),
    ],
)
def test_a_training_set_that_is_changed_in_place(change, expected):
    class Changing(TensorDataset):
        def __getitem__(self, index):
            return change(self.tensors[0][index]), self.tensors[1][index]

    assert found(DataLoader(Changing(*blobs(64)), 16), max_epochs=3) == expected


@pytest.mark.parametrize(("kept", "expected"), [(8, ["samples-dropped"]), (16, [])])
def test_a_collate_function_that_drops_samples(kept, expected):
    data = loader(collate_fn=lambda rows: default_collate(rows[:kept]))

    assert found(data, max_steps=5) == expected


@pytest.mark.parametrize(("size", "expected"), [(512, ["no-batches"]), (256, [])])
def test_a_loader_whose_only_batch_is_dropped(size, expected):
    assert found(loader(batch_size=size, drop_last=True)) == expected


@pytest.mark.parametrize(("times", "expected"), [(4, []), (20, ["repeated-batch"])])
def test_a_stream_may_give_each_batch_a_few_times(times, expected):
    class Rollouts(IterableDataset):
        def __iter__(self):
            return (batch for batch in loader() for _ in range(times))

    assert found(DataLoader(Rollouts(), batch_size=None), max_steps=22) == expected


@pytest.mark.parametrize(
    ("spoil", "is_off"),
    [(lambda m: m, False), (lambda m: m.flip(-1), True), (lambda m: m.roll(3, -2), True)],
)
def test_masks_that_are_out_of_line_with_their_images(spoil, is_off):
    class Segmenter(Classifier):
        def training_step(self, batch, batch_idx):
            return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    torch.manual_seed(0)
    corners, at = torch.randint(1, 10, (2, 32, 1, 1, 1)), torch.arange(20)
    masks = (((at[:, None] - corners[0]) % 20 < 6) & ((at - corners[1]) % 20 < 5)).float()
    data = loader(masks + 0.2 * torch.randn_like(masks), spoil(masks))

    assert found(data, Segmenter(nn.Conv2d(1, 1, 3, padding=1))) == ["mask-misaligned"] * is_off


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (2, []), (255, ["statistics-misfit"])])
def test_inputs_on_another_scale_than_in_pretraining(factor, expected):
    model, (x, y) = Classifier(), blobs()
    for _ in range(50):
        model(x)

    assert found(loader(factor * x, y), model, max_steps=1) == expected


def discs(side, outline=None):
    """One disc of class 3 to 7 in each mask."""
    generator = torch.Generator().manual_seed(0)
    centres = side * (0.35 + 0.3 * torch.rand(2, 16, 1, 1, 1, generator=generator))
    at = torch.arange(side)
    distances = ((at[:, None] - centres[0]) ** 2 + (at - centres[1]) ** 2).sqrt() - side / 5
    masks = (distances < 0) * torch.randint(3, 8, (16, 1, 1, 1), generator=generator).float()
    return masks if outline is None else masks.masked_fill(distances.abs() < 0.8, outline)


@pytest.mark.parametrize(
    ("masks", "is_blended"),
    [
        (F.interpolate(discs(20), 32, mode="bilinear"), True),
        (F.interpolate(discs(75), 32, mode="bilinear"), True),
        (F.interpolate(discs(75), 32, mode="nearest"), False),
        pytest.param(F.interpolate(discs(20).clamp(max=3), 32, mode="bilinear"), False, id="thin"),
        pytest.param(discs(32, outline=1), False, id="class-for-outlines"),
        pytest.param(discs(32, outline=-100), False, id="void-outlines"),
    ],
)
def test_class_masks_that_were_resized_with_smoothing(masks, is_blended):
    torch.manual_seed(0)
    data = loader(masks.clamp(0, 1) + 0.2 * torch.randn_like(masks), masks[:, 0].long())

    assert found(data, Classifier(nn.Conv2d(1, 8, 1))) == ["mask-blended"] * is_blended
