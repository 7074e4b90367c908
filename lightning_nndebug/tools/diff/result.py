"""The result of a diff, as numbers, text and JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_nndebug.errors import InputError
from lightning_nndebug.names import owner
from lightning_nndebug.output.table import Table
from lightning_nndebug.output.text import printable

_JSON_VERSION = 1
_MAX_LISTED = 20


class TensorDiff(NamedTuple):
    """One tensor. The shape and dtype are ``None`` on a side that lacks it.

    Attributes:
        changed: A value moved by more than the tolerance, or to or from NaN or infinity.
        largest_change: Over the places finite in both; ``None`` if no values were compared.
        only_cast: The change is all explained by rounding to the new dtype.
        newly_non_finite: Elements that are NaN or infinite now and were not before.
    """

    name: str
    shape_before: tuple[int, ...] | None
    shape_after: tuple[int, ...] | None
    dtype_before: str | None
    dtype_after: str | None
    changed: bool = False
    largest_change: float | None = None
    only_cast: bool = False
    non_finite_before: int = 0
    non_finite_after: int = 0
    newly_non_finite: int = 0


class LayerDiff(NamedTuple):
    """One row of the table by layer."""

    name: str
    changed: int
    compared: int
    largest_change: float


@dataclass(frozen=True, repr=False)
class Diff:
    """What differs between two checkpoints. ``print`` it for the report.

    Attributes:
        tensors: Every tensor of either side, but those under ``tied`` and ``outside_adapter``.
        before_prefix: What was taken off the front of the first side's names; so ``after_prefix``.
        tied: Names that one side leaves out and the other ties to a compared tensor.
        outside_adapter: Base-model tensors, when the other side is only an adapter.
    """

    tensors: tuple[TensorDiff, ...]
    tolerance: float
    before_prefix: str = ""
    after_prefix: str = ""
    tied: tuple[str, ...] = ()
    outside_adapter: tuple[str, ...] = ()

    @property
    def compared(self) -> list[TensorDiff]:
        """The tensors that both sides hold in the same shape."""
        return [t for t in self.tensors if t.shape_before == t.shape_after]

    @property
    def changed(self) -> list[TensorDiff]:
        return [t for t in self.tensors if t.changed]

    @property
    def unchanged(self) -> list[TensorDiff]:
        return [t for t in self.compared if not t.changed]

    @property
    def added(self) -> list[TensorDiff]:
        return [t for t in self.tensors if t.shape_before is None]

    @property
    def missing(self) -> list[TensorDiff]:
        return [t for t in self.tensors if t.shape_after is None]

    @property
    def reshaped(self) -> list[TensorDiff]:
        return [t for t in self._on_both_sides if t.shape_before != t.shape_after]

    @property
    def retyped(self) -> list[TensorDiff]:
        return [t for t in self._on_both_sides if t.dtype_before != t.dtype_after]

    @property
    def non_finite(self) -> list[TensorDiff]:
        """The tensors that hold a NaN or an infinity on either side."""
        return [t for t in self.tensors if t.non_finite_before or t.non_finite_after]

    @property
    def largest(self) -> TensorDiff | None:
        """The tensor with the largest finite change, if any value moved at all."""
        moved = (t for t in self.tensors if t.largest_change)
        return max(moved, key=lambda t: t.largest_change or 0, default=None)

    @property
    def same(self) -> bool:
        """No tensor was changed, added, dropped, reshaped or retyped."""
        return not (self.changed or self.added or self.missing or self.reshaped or self.retyped)

    @property
    def updated(self) -> bool:
        """A value moved, other than by a cast, and none became NaN or infinite."""
        moved = any(not t.only_cast for t in self.changed)
        return moved and not any(t.newly_non_finite for t in self.tensors)

    @property
    def _on_both_sides(self) -> list[TensorDiff]:
        return [t for t in self.tensors if t.dtype_before and t.dtype_after]

    def layers(self, depth: int | None = None) -> list[LayerDiff]:
        """Group by the first ``depth`` name components, or else by the first numbered block."""
        if depth is not None and depth < 1:
            raise InputError(f"depth must be at least 1, got {depth}")
        groups = defaultdict(list)
        for tensor in self.compared:
            groups[_layer(tensor.name, depth)].append(tensor)
        return [
            LayerDiff(
                name,
                sum(t.changed for t in groups[name]),
                len(groups[name]),
                max(t.largest_change or 0.0 for t in groups[name]),
            )
            for name in sorted(groups, key=_natural_order)
        ]

    def to_json(self, depth: int | None = None) -> str:
        """Strict JSON, with no NaN or Infinity in it. Nothing is abridged."""
        largest = self.largest
        content = {
            "version": _JSON_VERSION,
            "same": self.same,
            "updated": self.updated,
            "changed": len(self.changed),
            "compared": len(self.compared),
            "largest_change": largest.largest_change if largest else 0.0,
            "largest_change_in": largest.name if largest else None,
            "tolerance": self.tolerance,
            "before_prefix": self.before_prefix,
            "after_prefix": self.after_prefix,
            **{
                kind: [t.name for t in getattr(self, kind)]
                for kind in ("added", "missing", "reshaped", "retyped", "non_finite")
            },
            "tied": self.tied,
            "outside_adapter": self.outside_adapter,
            "layers": [layer._asdict() for layer in self.layers(depth)],
            "tensors": [tensor._asdict() for tensor in self.tensors],
        }
        return json.dumps(content, indent=2, allow_nan=False)

    def to_text(self, depth: int | None = None) -> str:
        """The report that ``nndebug diff`` prints."""
        blocks = [self._summary(), _table(self.layers(depth))]
        for title, tensors, describe in (
            ("Non-finite", self.non_finite, _non_finite_counts),
            ("Added", self.added, lambda t: f"{t.dtype_after} {t.shape_after}"),
            ("Missing", self.missing, lambda t: f"{t.dtype_before} {t.shape_before}"),
            ("Reshaped", self.reshaped, lambda t: f"{t.shape_before} -> {t.shape_after}"),
            ("Retyped", self.retyped, _retyping),
        ):
            blocks.append(_listing(title, [f"{_shown(t.name)}  {describe(t)}" for t in tensors]))
        blocks.append(_listing("Tied, and stored once on one side", list(map(_shown, self.tied))))
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _summary(self) -> list[str]:
        lines = [self._headline()]
        if largest := self.largest:
            lines.append(f"Largest change: {largest.largest_change:.3g} in {_shown(largest.name)}")
        if slight := sum(bool(t.largest_change) for t in self.unchanged):
            lines.append(f"Moved, but within the tolerance of {self.tolerance:g}: {slight}")
        if self.before_prefix or self.after_prefix:
            before, after = _shown(self.before_prefix), _shown(self.after_prefix)
            lines.append(f"Names matched: '{before}*' before, '{after}*' after")
        if self.outside_adapter:
            lines.append(f"Outside the adapter, not compared: {len(self.outside_adapter)}")
        return lines

    def _headline(self) -> str:
        return f"{len(self.changed)}/{len(self.compared)} tensors changed"

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Diff: {self._headline()}>"


def _layer(name: str, depth: int | None) -> str:
    parts = owner(name).split(".")
    if depth is None:
        depth = next((at + 1 for at, part in enumerate(parts) if part.isdecimal()), len(parts))
    return ".".join(parts[:depth]) or name


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _shown(name: str) -> str:
    return printable(name).replace("\n", r"\n")


def _non_finite_counts(tensor: TensorDiff) -> str:
    return f"NaN or Inf elements: {tensor.non_finite_before} -> {tensor.non_finite_after}"


def _retyping(tensor: TensorDiff) -> str:
    note = ", changed only by rounding" if tensor.only_cast else ""
    return f"{tensor.dtype_before} -> {tensor.dtype_after}{note}"


def _size(layer: LayerDiff) -> str:
    """A layer that is all NaN has changed, though no finite value has moved."""
    is_measured = layer.largest_change or not layer.changed
    return f"{layer.largest_change:.3g}" if is_measured else "not finite"


def _table(layers: Sequence[LayerDiff]) -> list[str]:
    if not layers:
        return []
    rows = [(_shown(x.name), f"{x.changed}/{x.compared}", _size(x)) for x in layers]
    return [Table("", ("Layer", "Changed", "Largest change"), rows).as_text(numbers_right=True)]


def _listing(title: str, lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    shown = [f"{title} ({len(lines)}):", *(f"  {line}" for line in lines[:_MAX_LISTED])]
    if len(lines) > _MAX_LISTED:
        shown.append(f"  and {len(lines) - _MAX_LISTED} more; --json lists all")
    return shown
