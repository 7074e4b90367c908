"""Slides each mask's outline over its image's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nndebug.checks.feeding.borders import borders
from lightning_nndebug.checks.feeding.rules import Alignment
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

_SIDE, _SMALLEST_SIDE, _MOST_CHANNELS = 32, 8, 4
_ROWS_OF_A_BATCH, _ENOUGH_SAMPLES = 16, 48
# Correlations. Chance stays under the first, wherever the mask is put.
_FITS, _FAR_LESS, _ALIKE = 0.55, 0.6, 0.99


def _edges(images: Tensor) -> Tensor:
    """The slopes along both axes, of unit length as a whole."""
    smooth = F.avg_pool2d(images, 2, 1)
    slopes = torch.stack([smooth.diff(dim=-1)[..., 1:, :], smooth.diff(dim=-2)[..., 1:]], 2)
    return slopes / slopes.flatten(2).norm(dim=2).clamp(min=1e-12)[..., None, None, None]


def _correlations(images: Tensor, masks: Tensor) -> Tensor:
    """For each sample and shift, with the image's best channel. No shift comes first."""
    size = [2 * side for side in images.shape[-2:]]
    one, other = (torch.fft.rfft2(_edges(each), size) for each in (images, masks))
    return torch.fft.irfft2((one * other.conj()).sum(2), size).abs().amax(1).flatten(1)


def _shrunk(values: Tensor) -> Tensor:
    size = min(values.shape[-2], _SIDE), min(values.shape[-1], _SIDE)
    return F.adaptive_avg_pool2d(values[:_ROWS_OF_A_BATCH].float().cpu(), size)


def _are_pixels(images: Tensor, masks: Tensor) -> bool:
    """Whether the classes are the image's own levels of grey, as for a generative model."""
    pair = torch.stack([side[0, 0].flatten().float().cpu() for side in (images, masks)])
    return bool(pair.corrcoef()[0, 1] > _ALIKE)


class AlignmentProbe(Probe):
    makes = (Alignment,)
    has_cadence = False

    def interest(self) -> Interest | None:
        seen = self.facts[Alignment]
        is_open = self.run.age == 0 or 0 < seen.samples < _ENOUGH_SAMPLES
        return Interest(lineage=True) if is_open else None

    def end_forward(self, forward: ForwardPass) -> None:
        self.facts.touch(Alignment)
        ends = forward.lineage.ends
        images = ends.first_input
        if images is None or images.ndim != 4 or not images.is_floating_point():
            return
        shape = len(images), 1, *images.shape[-2:]
        targets = (c.target for c in ends.comparisons if c.target.shape[-2:] == shape[-2:])
        masks = next((t for t in targets if t.numel() == images[:, 0].numel()), None)
        if masks is None or min(shape[-2:]) < _SMALLEST_SIDE or images.shape[1] > _MOST_CHANNELS:
            return
        masks = masks.reshape(shape)[:_ROWS_OF_A_BATCH]
        if masks.is_floating_point() and not masks.round().equal(masks):
            return
        if any(c.has_labels for c in forward.lineage.criteria) and not _are_pixels(images, masks):
            for low, high, ramp in borders(masks):
                self.facts[Alignment].borders[low, high][ramp] += 1
        self._compare(_shrunk(images).nan_to_num(), _shrunk(masks > 0))

    def _compare(self, images: Tensor, masks: Tensor) -> None:
        turned = [masks.flip(-1), masks.flip(-2), masks.flip(-1, -2)]
        turned += [masks.mT, masks.mT.flip(-1), masks.mT.flip(-2)] * (masks.shape == masks.mT.shape)
        slid = _correlations(images, masks)
        shifted = slid.amax(1)
        flipped = torch.stack([_correlations(images, each)[:, 0] for each in turned]).amax(0)
        best = shifted.maximum(flipped)
        is_off = (best > _FITS) & (slid[:, 0] < _FAR_LESS * best)
        seen = self.facts[Alignment]
        seen.samples += len(masks)
        seen.shifted += int((is_off & (shifted > flipped)).sum())
        seen.flipped += int((is_off & (shifted <= flipped)).sum())
