"""The limits that rules judge by, and the validation of what users pass as settings."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Every tunable limit. All are positive, and a name ending in ``fraction`` is at most 1.

    Args:
        max_dead_fraction: Share of a layer's ReLU units that may stay silent.
        max_saturated_fraction: Share of a tanh, sigmoid or softmax that may sit at its bounds.
        min_activation_std: A layer whose output varies less than this has collapsed.
        min_gradient: Root-mean-square gradient under which a layer's gradient has vanished.
        max_gradient: Root-mean-square gradient over which a layer's gradient has exploded.
        max_depth_ratio: Factor by which gradients or activations may change through depth.
        spike_ratio: Factor over its usual level at which a gradient norm is a spike.
        min_weight_change: A tensor has changed once an element has moved by more than this.
        max_update_ratio: Size of one update, relative to the weights, over which a run that
            trains badly is blamed on its learning rate.
        max_input_scale: Root-mean-square input that the first layer may receive.
        overfit_loss: Loss under which the pre-flight has memorised its batch.
        overfit_steps: Most steps that the pre-flight takes.
        overfit_samples: Most samples that the pre-flight uses.
        max_skipped_fraction: Share of the last 1,000 steps that guards may skip.
        max_consecutive_skips: Non-finite steps in a row at which the fit is stopped.
        max_data_wait_fraction: Share of the time that may pass between batches.
    """

    max_dead_fraction: float = 0.5
    max_saturated_fraction: float = 0.5
    min_activation_std: float = 1e-6
    min_gradient: float = 1e-7
    max_gradient: float = 100.0
    max_depth_ratio: float = 100.0
    spike_ratio: float = 10.0
    min_weight_change: float = 1e-8
    max_update_ratio: float = 0.2
    max_input_scale: float = 15.0
    overfit_loss: float = 0.1
    overfit_steps: int = 200
    overfit_samples: int = 32
    max_skipped_fraction: float = 0.05
    max_consecutive_skips: int = 10
    max_data_wait_fraction: float = 0.6

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = f"Thresholds.{field.name}", getattr(self, field.name)
            require_positive(name, value, whole=field.type is int)
            if name.endswith("fraction") and value > 1:
                raise ValueError(f"{name} is a share and must be at most 1, got {value!r}.")
            if field.name in ("max_depth_ratio", "spike_ratio") and value <= 1:
                raise ValueError(f"{name} is a factor and must be over 1, got {value!r}.")
        if self.min_gradient >= self.max_gradient:
            raise ValueError(
                f"Thresholds.min_gradient ({self.min_gradient!r}) must be under "
                f"max_gradient ({self.max_gradient!r})."
            )


def require_positive(name: str, value: object, whole: bool = False) -> None:
    """Raise, naming the argument, unless it is a finite number over zero."""
    kind = "a whole number" if whole else "a number"
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
        raise TypeError(f"{name} must be {kind}, got {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be {kind} over 0, got {value!r}.")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise, naming the argument and the choices, unless it is one of them."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")


def known_keys(value: object, place: str, known: Collection[str]) -> dict[str, Any]:
    """``value`` as a mapping with no other keys than these. YAML's empty section counts as one."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise TypeError(f"{place} must hold 'key: value' entries, got {value!r:.60}.")
    for key in value:
        if key not in known:
            raise ValueError(f"unknown key {key!r} in {place}. {_hint(str(key), known)}")
    return value


def thresholds_from(value: object) -> Thresholds:
    return Thresholds(**known_keys(value, "thresholds", Thresholds.__dataclass_fields__))


def _hint(key: str, known: Collection[str]) -> str:
    if key in Thresholds.__dataclass_fields__ and "thresholds" in known:
        return "It belongs under 'thresholds'."
    if close := get_close_matches(key, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"It takes {', '.join(known)}."


def listed(value: Any) -> list[Any]:
    """For an argument that takes one object, a list of them, or None."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
