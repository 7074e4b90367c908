"""Runs the events of a recording once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_nndebug.backends.source import at_replayed_line
from lightning_nndebug.errors import Unavailable, describe
from lightning_nndebug.recording.memory import shape_of
from lightning_nndebug.recording.screen import Screen
from lightning_nndebug.recording.tape import (
    Call,
    Context,
    Custom,
    Enter,
    Event,
    Leave,
    Noise,
    Recording,
    Slot,
    map_arguments,
    slots_of_pass,
    tensors_in,
)

_LEAVES_MEMORY_AS_IT_IS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_IN_A_CONTEXT = Call, Leave

Edit = Callable[[Call, list[Any], dict[str, Any]], None]
"""Changes the arguments of a call before it is replayed."""


class Observer(Protocol):
    depends_on_mode: bool

    def enter_module(self, module: nn.Module, args: Any) -> None: ...
    def leave_module(self, module: nn.Module, args: Any, output: Any) -> None: ...
    def show_function(self, name: str, args: Any, kwargs: Any, result: Any) -> None: ...


@contextmanager
def as_unavailable(what: str) -> Iterator[None]:
    """Around torch's own work on a replay, whose failure proves nothing."""
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        raise Unavailable(f"{what} raised {describe(error)}") from None


@contextmanager
def _context_kept(recording: Recording) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        # Cached casts would outlive the weights' updates.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for kind in {device.type for device in recording.devices}:
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
        yield


def _enter(context: Context) -> None:
    torch.set_grad_enabled(context.grad)
    for kind, dtype in context.autocast:
        torch.set_autocast_enabled(kind, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(kind, dtype)


class Player:
    """One run over the events.

    Args:
        share: The share of the batch's rows that this run has.
        follows_noise: Whether to draw as the real step did, or to go on from the screen's states.

    Attributes:
        values: The tensors of this run, for as long as a later event needs them.
        stale: The first line at which the step's Python would now have read something else.
    """

    def __init__(
        self,
        recording: Recording,
        values: dict[Slot, Tensor],
        screen: Screen,
        edits: Sequence[Edit] = (),
        observer: Observer | None = None,
        share: Fraction = Fraction(1),
        follows_noise: bool = True,
    ) -> None:
        self.recording = recording
        self.values = values
        self.stale: str | None = None
        self._screen = screen
        self._follows_noise = follows_noise
        self._edits = edits
        self._observer = observer
        self._share = share

    def play(self, events: list[Event], last_uses: dict[int, list[Slot]] | None = None) -> None:
        context = None
        with _context_kept(self.recording):
            for position, event in enumerate(events):
                if isinstance(event, _IN_A_CONTEXT) and event.context != context:
                    _enter(context := event.context)
                if isinstance(event, Call):
                    self._call(event)
                elif isinstance(event, Custom):
                    self._custom(event)
                    context = None
                elif isinstance(event, Noise):
                    self._screen.states |= event.states if self._follows_noise else {}
                elif self._observer is not None:
                    self._show_module(self._observer, event)
                for slot in last_uses.get(position, ()) if last_uses else ():
                    self.values.pop(slot, None)

    def for_backward(self, values: dict[Slot, Tensor]) -> "Player":
        return Player(self.recording, values, self._screen, self._edits)

    def _fill(self, value: Any) -> Any:
        if type(value) is Slot:
            return self.values[value]
        return value.clone_state() if type(value) is torch.Generator else value

    def _call(self, call: Call) -> None:
        try:
            args = map_arguments(list(call.args), self._fill)
            kwargs = map_arguments(call.kwargs, self._fill) if call.kwargs else {}
        except KeyError:
            raise Unavailable(f"a replay gave {call.name} fewer tensors ({call.line})") from None
        for edit in self._edits:
            edit(call, args, kwargs)
        if call.written:
            self._screen.refuse_writes([self.values[slot] for slot in call.written])
        try:
            result = self._run(call, args, kwargs)
            if call.name in _LEAVES_MEMORY_AS_IT_IS:
                result.data.zero_()  # A kernel that was not recorded must not seem to have run.
        except Exception:
            with as_unavailable(f"a replay of {call.name} ({call.line})"):
                raise
        made = tensors_in(result)
        self.values.update(zip(call.results, made, strict=False))
        if self.stale is None and not self._is_as_recorded(call, result, made):
            self.stale = call.line
        if self._observer is not None:
            self._observer.depends_on_mode |= call.depends_on_mode
            show = self._observer.show_function
            at_replayed_line(call.line, show, call.name, tuple(args), kwargs, result)

    def _run(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The screen is slow, so a call that has passed it once and drew nothing goes without."""
        if call.draws is False:
            return call.function(*args, **kwargs)
        self._screen.has_drawn = False
        with self._screen:
            result = call.function(*args, **kwargs)
        if self._screen.has_drawn or not self._edits:  # An edit may have taken its dropout out.
            call.draws = call.draws or self._screen.has_drawn
        return result

    def _is_as_recorded(self, call: Call, result: Any, made: list[Tensor]) -> bool:
        if call.read is not None:
            return not call.decides or result == call.read
        if len(made) == len(call.results) == 1 and shape_of(made[0]) == call.shapes[0]:
            return True
        return len(made) == len(call.results) and all(
            self._fits(slot, recorded, shape_of(tensor))
            for slot, recorded, tensor in zip(call.results, call.shapes, made, strict=True)
        )

    def _fits(self, slot: Slot, recorded: torch.Size | None, shape: torch.Size | None) -> bool:
        if shape == recorded or shape is None or recorded is None:
            return True
        if self._share == 1:
            return slot not in self.recording.measured
        return len(shape) == len(recorded) and all(
            now in (then, then * self._share) for now, then in zip(shape, recorded, strict=True)
        )

    def _show_module(self, observer: Observer, event: Enter | Leave) -> None:
        if isinstance(event, Enter):
            observer.enter_module(event.module, ())
        else:
            inputs = tuple(self.values[slot] for slot in event.inputs if slot in self.values)
            output = None if event.output is None else self.values.get(event.output)
            observer.leave_module(event.module, inputs, output)

    def _custom(self, custom: Custom) -> None:
        inputs = [self.values[slot] for slot in custom.forward.inputs if slot is not None]
        torch.set_grad_enabled(any(custom.differentiable))
        made = _Replayed.apply(self, custom, *inputs)
        self.values.update(zip(custom.results, made, strict=True))


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, player: Player, custom: Custom, *inputs: Tensor) -> tuple[Tensor, ...]:
        player.play(custom.forward.events)
        outputs = [player.values[slot] for slot in custom.forward.outputs if slot is not None]
        flagged = zip(outputs, custom.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, is_attached in flagged if not is_attached))
        known = player.values | dict(zip(custom.results, outputs, strict=True))
        wanted = known.keys() & (slots_of_pass(custom.backward) if custom.backward else ())
        ctx.custom = custom
        ctx.player = player.for_backward({slot: known[slot].detach() for slot in wanted})
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        player, backward = ctx.player, ctx.custom.backward
        if backward is None:
            raise Unavailable(f"the backward of {ctx.custom.name} could not be recorded")
        player.values.update(zip(backward.inputs, gradients, strict=True))
        player.play(backward.events)
        # Copies, since autograd may keep one as a weight's gradient, which is then written to.
        found = [None if slot is None else player.values[slot].clone() for slot in backward.outputs]
        return None, None, *found
