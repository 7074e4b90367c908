"""The loss, gradient norm and learning rate of every optimizer step: one pass and one transfer."""

from collections.abc import Callable
from math import hypot, inf, isfinite, nan
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.backends.norms import GradientReader
from lightning_nndebug.core.cadence import MOST_UNBOOKED
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.run import APPLIED, EMPTY, OVERFLOW, Step


def _rate(groups: list[dict[str, Any]]) -> float:
    # A rate may be a tensor that the scheduler overwrites, or None under Adafactor.
    rate = groups[0].get("lr") if len(groups) == 1 else max(g.get("lr") or 0 for g in groups)
    return nan if rate is None else float(rate)


class Reading:
    """One optimizer step's measurements. ``step`` and ``values`` exist once it is resolved.

    Attributes:
        present: The positions, in the optimizer's parameter list, that have a gradient.
        values: Their norms, unscaled.
        losses: Those of its window, as backward got them.
        is_joint: Whether ``values`` holds just their joint norm. Such a step is finite.
        loss_is_bad: Whether a loss was seen and is not finite.
        was_repaired: Whether the gradients are finite only since the user's code saw to it.
        ruins_weights: Whether the update was made, and left weights that are not finite.
        weights_moved: Whether the optimizer had moved the weights before we knew to copy them.
        is_late: Whether the device has decided on it, and the host learns of it afterwards.
        waited: From when to when the host waited for its numbers, if it has.
    """

    is_resolved = was_repaired = ruins_weights = weights_moved = is_late = False
    waited: tuple[float, float] | None = None
    _arrival: Any = None

    def __init__(
        self,
        index: int,
        present: list[int],
        numbers: Tensor | list[float] | None,
        losses: list[Tensor],
        raw: tuple,
        is_joint: bool = False,
    ) -> None:
        self._numbers = numbers
        self.is_joint = is_joint
        self.index = index
        self.present = present
        self.losses = losses
        self.raw = raw
        self.step: Step
        self.values: list[float]
        self.loss_is_bad: bool

    @property
    def on_device(self) -> Tensor:
        """Its numbers, until they are sent or transferred."""
        assert isinstance(self._numbers, Tensor)
        return self._numbers

    def send(self) -> None:
        """Queue the transfer. Reading it later waits for nothing that has been queued since."""
        numbers = self.on_device
        module = torch.get_device_module(numbers.device)
        self._numbers = numbers.to("cpu", non_blocking=True)
        self._arrival = module.Event()
        self._arrival.record(module.current_stream(numbers.device))

    def transfer(self) -> list[float]:
        """The norms, then the losses, then any loss scale. Waits for the device the first time."""
        if not isinstance(self._numbers, list):
            start = perf_counter()
            if self._arrival is not None:
                self._arrival.synchronize()
            self._numbers = [] if self._numbers is None else self._numbers.tolist()
            self.waited = start, perf_counter()
        return self._numbers

    def transfer_with(self, other: "Reading") -> None:
        """Wait for the device once for both."""
        ours, theirs = self._numbers, other._numbers
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            start = perf_counter()
            both = torch.cat([ours, theirs.to(ours.device)]).tolist()
            self.waited = other.waited = start, perf_counter()
            self._numbers, other._numbers = both[: len(ours)], both[len(ours) :]

    def has_finite_gradients(self) -> bool:
        return self.is_joint or isfinite(sum(self.transfer()[: len(self.present)]))

    def is_ordinary(self) -> bool:
        """Whether all its numbers are finite, and some gradient is not zero."""
        values = self.transfer()
        return self.is_joint or (isfinite(sum(values)) and any(values[: len(self.present)]))


class StepMeter:
    """Collects a window's losses, and measures its gradients when it is complete.

    Attributes:
        is_on_host: Whether looking at a reading costs no wait for a device.
        has_waited: Whether a reading of this step, other than the latest, has been waited for.
        late: Learns what became of the step that was left to the device, if there is one.
    """

    def __init__(self, fit: Fit, on_step: Callable[[Reading], None]) -> None:
        self.losses: list[Tensor] = []
        self.is_on_host = fit.device.type == "cpu"
        self.has_waited = False
        self.late: Callable[[], None] | None = None
        self._latest: Reading | None = None
        self._fit = fit
        self._on_step = on_step
        self._readers: list[GradientReader] = []
        self._sizes: list[int] = []
        self._longest_windows = [1] * len(fit.optimizers)
        self._layout = -1
        self._waiting: list[Reading] = []

    def measure(self, index: int, is_ordinary: bool, losses: list[Tensor] | None = None) -> Reading:
        """Launch the pass over the gradients of optimizer ``index``. Does not wait for a device.

        Args:
            is_ordinary: Whether no probe needs the norm of each tensor.
            losses: Those of its window. By default the ones collected, which are then let go.
        """
        fit = self._fit
        optimizer, backend = fit.optimizers[index], fit.backend
        groups = optimizer.param_groups
        if self._layout != fit.layout or self._sizes[index] != len(groups):
            self._plan()
        if losses is None:
            losses, self.losses = self.losses, []
        extras = losses
        scaled = False
        if backend.scaler is not None and (scale := backend.loss_scale()) is not None:
            extras, scaled = [*losses, scale], backend.gradients_are_scaled(optimizer)
        raw = len(losses), scaled, backend.engine_scale, _rate(groups), fit.run.step
        reader = self._readers[index]
        if is_ordinary and extras is losses and (total := reader.total_norm(losses)):
            return Reading(index, *total, losses, raw, is_joint=True)
        self.has_waited |= self._latest is not None and self._latest.waited is not None
        self._latest = Reading(index, *reader.read(extras), losses, raw)
        return self._latest

    def end_step(self) -> None:
        self._latest, self.has_waited = None, False

    def redate(self, reading: Reading) -> Reading:
        """Give a reading that was taken before its step that step's learning rate and number."""
        groups = self._fit.optimizers[reading.index].param_groups
        reading.raw = *reading.raw[:-2], _rate(groups), self._fit.run.step
        return reading

    def _plan(self) -> None:
        fit = self._fit
        fit.refresh()
        self._layout = fit.layout
        self._readers = [fit.backend.gradient_reader(parameters) for parameters in fit.optimized]
        self._sizes = [len(optimizer.param_groups) for optimizer in fit.optimizers]
        self._longest_windows += [1] * (len(fit.optimizers) - len(self._longest_windows))

    def settle(self, reading: Reading) -> None:
        """While the gradients are as they were measured: take again a norm beyond float32's range.

        Waits for the device. All ranks call this.
        """
        if not reading.is_joint:
            numbers, count = reading.transfer(), len(reading.present)
            if hypot(*numbers[:count]) in (0, inf):
                reader = self._readers[reading.index]
                numbers[:count] = reader.exact(reading.present, numbers[:count])

    def resolve(self, reading: Reading) -> None:
        """Bring the reading to the host."""
        batches, scaled, engine_scale, rate, number = reading.raw
        numbers, count = reading.transfer(), 1 if reading.is_joint else len(reading.present)
        end = count + batches
        values, losses, rest = numbers[:count], numbers[count:end], numbers[end:]
        norm = hypot(*values)
        scale = rest[0] if rest else 0.0
        if scaled and scale:
            values, norm = [value / scale for value in values], norm / scale
        fit = self._fit
        loss = sum(losses) * fit.loss_factor / (batches * (scale or 1.0)) if batches else nan
        scale = scale or engine_scale
        longest = self._longest_windows
        if batches > longest[reading.index]:
            longest[reading.index] = batches
        full = not batches or batches >= (fit.accumulation or longest[reading.index])
        reading.loss_is_bad = batches > 0 and not isfinite(loss)
        outcome = APPLIED if count else EMPTY
        if (rest or scale) and not isfinite(norm):
            outcome = OVERFLOW
        # That keeps a NaN out of the level of the loss. But ranks must share one level of the norm.
        full &= not reading.loss_is_bad or fit.backend.has_peers
        reading.values, reading.is_resolved = values, True
        reading.step = Step(number, loss, norm, rate, full, outcome, scale)

    def refine(self, reading: Reading) -> None:
        """Tell the tensors whose norm is zero from those that underflowed. All ranks call this."""
        if 0 in reading.values and not reading.raw[1]:
            reading.values = self._readers[reading.index].exact(reading.present, reading.values)

    def by_name(self, reading: Reading) -> dict[str, float | None]:
        """The norm of each trainable parameter of the optimizer; None if it has no gradient."""
        names = self._fit.names.of_parameter
        found = dict(zip(reading.present, reading.values, strict=True))
        return {
            names[id(parameter)]: found.get(position)
            for position, parameter in enumerate(self._readers[reading.index].parameters)
            if id(parameter) in names and (parameter.requires_grad or position in found)
        }

    def postpone(self, reading: Reading) -> None:
        """Leave the bookkeeping for later."""
        self._waiting.append(reading)
        if len(self._waiting) >= MOST_UNBOOKED:
            self.drain()

    def catch_up(self) -> None:
        late, self.late = self.late, None
        if late is not None:
            late()

    def drain(self) -> None:
        self.catch_up()
        waiting, self._waiting = self._waiting, []
        for reading in waiting:
            self.resolve(reading)
            self._on_step(reading)
