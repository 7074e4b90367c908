"""Has a device skip a step whose gradients are not finite, so that the host need not wait."""

from collections import defaultdict
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from lightning_nndebug.backends import optimizers, private
from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.undo.window import Window

# Those whose fused kernels are known to heed the flag.
SKIPPING_DEVICES = frozenset({"cuda"})
_SAME_WIDTH = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
_FEWEST_TIMED, _MOST_TIMED = 20, 100


class DeviceSkip:
    """For a fit with one optimizer on an accelerator.

    Attributes:
        guard: One that vetoes an ordinary step just if its gradients are not finite, and that can
            learn of it a step late.
        suits_loop: Whether nothing in the loop relies on a skipped step never being called.
        fusing_helps: False if the loop would refuse a fused optimizer, or have us wait even so.
    """

    def __init__(self, fit: Fit) -> None:
        self.guard: object = None
        self.suits_loop, self.fusing_helps = False, True
        self._fit, self._device = fit, fit.device
        self._shares: list[float] = []
        self._would_spare_wait = False
        self._ended_at = 0.0

    def is_possible(self, guards: list, window: Window) -> bool:
        """Whether the fit and its optimizer allow it. Notes if only ``fused=True`` is missing."""
        fit, backend = self._fit, self._fit.backend
        if not (
            self.suits_loop
            and guards == [self.guard]
            and self._device.type in SKIPPING_DEVICES
            and not (backend.scaler or backend.engine or backend.has_peers or backend.cannot_copy)
            and len(fit.optimizers) == 1
            and optimizers.leaves_step_to_torch(fit.optimizers[0])
        ):
            return False
        if optimizers.is_fused(fit.optimizers[0]):
            return True
        # Each write to the loggers waits too.
        if self.fusing_helps and fit.log_every_n_steps != 1 and len(self._shares) < _MOST_TIMED:
            can_fuse = optimizers.can_be_fused(fit.optimizers[0])
            self._would_spare_wait = can_fuse and self._can_undo(window)
        return False

    def can_skip(self, window: Window) -> bool:
        """Whether the device can leave all of this step as a skip on the host would."""
        return optimizers.has_all_state(self._fit.optimizers[0]) and self._can_undo(window)

    def _gradients(self) -> list[Tensor]:
        return [g for parameter in self._fit.optimized[0] if (g := parameter.grad) is not None]

    def _can_undo(self, window: Window) -> bool:
        device, gradients = self._device, self._gradients()
        are_plain = all(
            type(g) is Tensor and g.dtype in _SAME_WIDTH and g.device == device and is_dense(g)
            for g in gradients
        )
        is_plain = bool(gradients) and are_plain and not window.is_suspect
        return is_plain and window.buffers.can_revert_on(device)

    @torch.no_grad()
    def arm(self, first: Reading, last: Reading, window: Window) -> None:
        """Just before the update. ``last`` is of the gradients as they are now."""
        is_finite = last.on_device.isfinite()
        is_applied = is_finite[: len(last.present)].all()
        is_sound = is_finite.all() if last is first else first.on_device.isfinite().all()
        optimizers.skip_if(self._fit.optimizers[0], ~is_applied)
        # As integers, since NaN times zero is NaN. Times one, each bit stays as it is.
        bits = defaultdict(list)
        for gradient in self._gradients():
            kind = _SAME_WIDTH[gradient.dtype]
            bits[kind].append(gradient.data.view(kind))
        for kind, tensors in bits.items():
            private.foreach_multiply(tensors, is_applied.to(kind))
        window.buffers.revert_unless(is_applied, is_sound)

    def note_step(self, reading: Reading) -> None:
        """When the optimizer's step has returned.

        Without the wait, the host would have done its work since then while the device still did
        backward. That is worth no more than the wait lasted.
        """
        now, before = perf_counter(), self._ended_at
        if self._would_spare_wait and reading.waited and before:
            start, end = reading.waited
            self._shares.append(min(end - start, now - end) / (now - before))
        self._ended_at, self._would_spare_wait = now, False

    @property
    def avoidable_share(self) -> float:
        """How much of a step's time is lost to a wait that ``fused=True`` would remove."""
        is_known = self.fusing_helps and len(self._shares) >= _FEWEST_TIMED
        return median(self._shares) if is_known else 0.0
