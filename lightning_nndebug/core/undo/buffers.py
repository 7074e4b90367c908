"""A copy of the buffers that a forward pass changes, so that a skipped step can be undone."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.undo.buffer_copies import (
    Bundle,
    Quiet,
    Slot,
    holds_nan,
    is_plain,
    put_back,
)
from lightning_nndebug.names import joined

# Copying this much at every step costs less than a small layer does.
_ALWAYS_BYTES = 2**18
# Copied once, in case they begin to change. MoCo's queue just fits.
_ONCE_BYTES = 2**25


class BufferSnapshot:
    """Copies the small buffers and those that change at each window, and keeps an eye on the rest.

    Attributes:
        mended: The buffers that a NaN had reached outside a skipped step, and that were put back.
    """

    def __init__(self, fit: Fit) -> None:
        self.mended: list[str] = []
        self._fit = fit
        self._changing: set[Slot] = set()
        self._bundles: list[Bundle] = []
        self._quiet: dict[Slot, Quiet] = {}
        self._empty: list[Slot] = []
        self._lazy: list[Slot] = []
        self._tables: list[Any] = []
        self._planned: tuple[int, int] | None = None
        self._nan_at_first: set[Slot] | None = None
        self._frozen_with_nan: set[str] = set()
        # DDP writes to every buffer before each forward pass.
        self._counts_writes = not fit.backend.broadcasts_buffers
        self._was_interrupted = False

    @property
    def is_empty(self) -> bool:
        return not (self._bundles or self._quiet or self._lazy or self._empty)

    def interrupt(self) -> None:
        """Other things than training happen now, such as loading an average for validation."""
        self._was_interrupted = True

    def take(self, compares: bool) -> None:
        """Before a window. If ``compares``, values are looked at, which waits for the device."""
        is_planned = self._planned == (self._fit.layout, sum(map(len, self._tables)))
        if self._quiet:
            is_planned &= self._review_quiet(compares)
        self._was_interrupted = False
        if not (
            is_planned
            and not self._lazy
            and all(private.own_buffers(module)[key] is None for module, key in self._empty)
            and all(map(Bundle.copy_again, self._bundles))
        ):
            self._plan()

    def _review_quiet(self, compares: bool) -> bool:
        """False if one of them is quiet no longer."""
        count = len(self._quiet)
        for slot, quiet in list(self._quiet.items()):
            is_touched = quiet.is_replaced() or (self._counts_writes and quiet.was_written())
            has_changed = (compares or is_touched) and quiet.has_other_values()
            if has_changed or (is_touched and not self._was_interrupted):
                self._changing.add(slot)
            if has_changed or is_touched:
                del self._quiet[slot]
        return len(self._quiet) == count

    def _buffers(self) -> Iterator[tuple[Slot, Any]]:
        for module in self._fit.modules.values():
            for key, buffer in private.own_buffers(module).items():
                yield (module, key), buffer

    def _plan(self) -> None:
        self._tables = [private.own_buffers(module) for module in self._fit.modules.values()]
        self._tables = [table for table in self._tables if isinstance(table, dict)]
        self._planned = self._fit.layout, sum(map(len, self._tables))
        self._empty, self._lazy, found = [], [], []
        for slot, buffer in self._buffers():
            if buffer is None:
                self._empty.append(slot)
            elif is_lazy(buffer):
                self._lazy.append(slot)
            elif buffer.layout is torch.strided and not (buffer.is_meta or buffer.is_nested):
                found.append((buffer.numel() * buffer.element_size(), slot, buffer))
        kinds: dict[Any, list[Slot]] = defaultdict(list)
        earlier, self._quiet = self._quiet, {}
        always, once = _ALWAYS_BYTES, _ONCE_BYTES
        for size, slot, buffer in sorted(found, key=lambda entry: entry[0]):
            changes = slot in self._changing or hasattr(slot[0], "running_mean")
            if changes or (is_plain(buffer) and size <= always):
                always -= 0 if changes else size
                kind = (buffer.device, buffer.dtype, buffer.ndim)
                kinds[kind if is_plain(buffer) else len(kinds)].append(slot)
            else:
                keeps = is_plain(buffer) and buffer.is_floating_point() and size <= once
                once -= size if keeps else 0
                self._quiet[slot] = earlier.get(slot) or Quiet(slot, keeps)
        self._bundles.clear()  # Or two copies would be held at once.
        self._bundles.extend(map(Bundle, kinds.values()))
        if self._nan_at_first is None:  # Some mark a missing value so.
            self._nan_at_first = {slot for _, slot, buffer in found if holds_nan(buffer)}
            self._frozen_with_nan = set(self.spoiled_frozen_weights())

    def _copies(self) -> Iterator[tuple[Slot, Tensor, Tensor]]:
        """Each buffer's place, the tensor that was there, and its values at the time."""
        quiet = (
            (slot, quiet.original, quiet.copy)
            for slot, quiet in self._quiet.items()
            if quiet.copy is not None and (quiet.was_written() or quiet.is_replaced())
        )
        return chain(*self._bundles, quiet)

    def restore(self, modules: set[nn.Module] | None = None) -> None:
        """Put back the buffers of these modules, or of all."""

        def is_wanted(slot: Slot) -> bool:
            return modules is None or slot[0] in modules

        known = set(self._quiet) | set(self._empty) | set(self._lazy)
        for slot, original, copy in list(self._copies()):
            known.add(slot)
            if is_wanted(slot):
                put_back(slot, original, copy)
        for slot, quiet in self._quiet.items():
            if is_wanted(slot):
                quiet.restore()
        for slot, buffer in list(self._buffers()):
            # One that was made from this window's data is then made again from the next.
            if is_wanted(slot) and (slot in self._empty or slot not in known) and holds_nan(buffer):
                table = private.own_buffers(slot[0])
                table[slot[1]] = None
                if slot not in known:
                    del table[slot[1]]
        for module, key in filter(is_wanted, self._lazy):
            if isinstance(module, private.BatchNorm) and not is_lazy(getattr(module, key)):
                module.reset_running_stats()

    def can_revert_on(self, device: torch.device) -> bool:
        """Whether this window has done nothing to the buffers that ``revert_unless`` would miss."""
        return (
            self._planned == (self._fit.layout, sum(map(len, self._tables)))
            and not self._lazy
            and all(private.own_buffers(module)[key] is None for module, key in self._empty)
            and not any(q.is_replaced() or q.was_written() for q in self._quiet.values())
            and all(bundle.can_revert_on(device) for bundle in self._bundles)
        )

    def revert_unless(self, is_applied: Tensor, is_sound: Tensor) -> None:
        """With no wait: put back all if the step is skipped, or else a bad step's NaNs and infs.

        Args:
            is_sound: Whether the losses, and the gradients as backward left them, are finite.
        """
        for bundle in self._bundles:
            bundle.revert_unless(is_applied, is_sound)

    def mend(self) -> None:
        """Put back the buffers of each module in which one holds a new NaN."""
        before = {slot: copy for slot, _, copy in chain(*self._bundles)}
        reached = [s for s in self._spoiled() if s not in before or not _is_spoiled(s, before[s])]
        if reached:
            self.restore({module for module, _ in reached})
            left = self._spoiled()
            names = [self._name(slot) for slot in reached if slot not in left]
            self.mended = self.mended or names

    def _spoiled(self, everywhere: bool = False) -> list[Slot]:
        return [
            slot
            for slot, buffer in self._buffers()
            if slot not in (self._nan_at_first or ())
            if everywhere or slot not in self._quiet or self._quiet[slot].may_have_changed()
            if _is_spoiled(slot, buffer)
        ]

    def spoiled(self) -> list[str]:
        """The buffers that hold NaN, and did not when the fit began."""
        return list(map(self._name, self._spoiled(everywhere=True)))

    def spoiled_frozen_weights(self) -> list[str]:
        """A forward pass may write to one as to a buffer, but they are never copied."""
        frozen = (
            (name, parameter)
            for name, parameter in self._fit.parameters.items()
            if type(parameter) is nn.Parameter and not parameter.requires_grad
            if name not in self._frozen_with_nan  # Packed codes read as NaN.
        )
        return [name for name, parameter in frozen if holds_nan(parameter.detach())]

    def _name(self, slot: Slot) -> str:
        return joined(self._fit.names.of_module.get(id(slot[0]), ""), slot[1])

    def by_name(self) -> dict[str, Tensor]:
        """The buffers as they were, by their names in the model. Others have not changed."""
        return {self._name(slot): copy.clone() for slot, _, copy in self._copies()}


def _is_spoiled(slot: Slot, buffer: Any) -> bool:
    """Infinity is a mask or the start of a minimum, except in a normalisation's statistics."""
    return holds_nan(buffer, or_infinity=slot[1] in ("running_mean", "running_var"))
