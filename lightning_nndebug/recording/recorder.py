"""Notes what a real step does. It makes none of the step's calls itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import digest, first_float
from lightning_nndebug.backends.generators import CPU, generator_states
from lightning_nndebug.backends.source import caller
from lightning_nndebug.backends.values import is_bare
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording import effects
from lightning_nndebug.recording.memory import copy_size, place_of, shape_of
from lightning_nndebug.recording.slots import Slots
from lightning_nndebug.recording.tape import (
    Call,
    Context,
    Enter,
    Event,
    Leave,
    Noise,
    Recording,
    Slot,
    innermost,
    map_arguments,
    tensors_among,
    tensors_in,
)
from lightning_nndebug.recording.trimming import trim, unwrap_loss

# For copies of what the step writes to, such as a MoCo queue. An EMA teacher is allowed for too.
_LEAST_ROOM = 2**26
_MOST_EVENTS = 200_000
_MOST_NUMBERS = 4096

Afterwards = Callable[[Any], None]
_context = cache(Context)


def _alias(tensor: Tensor, is_attached: bool, requires_grad: bool) -> Tensor:
    return tensor.view_as(tensor) if is_attached else tensor.detach().requires_grad_(requires_grad)


def _set_data(tensor: Tensor, values: Tensor) -> None:
    tensor.data = values.clone()  # Or a later write to the tensor could reach the user's memory.


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    tensor.data.copy_(values)


def _fingerprint(tensor: Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Size, int]:
    return tensor.shape, digest(tensor.to_dense())


class Recorder:
    """Takes a step's calls, modules and losses, and gives a ``Recording``.

    Attributes:
        events: Where the next event goes: the recording, or a pass of a custom function.
        forces_grad: Whether calls count as made with gradients on, as in a re-entrant checkpoint.
        open_functions: How many custom functions are known to be running.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Sequence[Tensor],
        on_error: Callable[[Exception], None],
    ) -> None:
        parameters = list(model.parameters())
        self._model = model
        devices = list(dict.fromkeys([CPU, *(p.device for p in parameters)]))
        self.recording = recording = Recording(devices)
        self.events: list[Event] = recording.events
        self.forces_grad = False
        self.open_functions = 0
        self.is_on = True
        self._on_error = on_error
        self._device_types = list(dict.fromkeys(device.type for device in devices))
        with self.guarded():
            trainable = sum(copy_size(p) for p in parameters if p.requires_grad and not is_lazy(p))
            self.slots = Slots(recording, max(_LEAST_ROOM, 2 * trainable), self._note_alias)
            self.events.append(Noise(generator_states(devices)))
            for tensor in batch:
                known = self.slots.known(tensor)
                recording.batch.append(self.slots.leaf(tensor) if known is None else known)

    def give_up(self, reason: str) -> None:
        recording = self.recording
        recording.failure, recording.of_logs = recording.failure or reason, None
        for part in (recording.events, recording.leaves, recording.memory):
            part.clear()
        self.close()

    def close(self) -> None:
        """Record no more. Without this, cycles would keep the copies until a garbage collection."""
        self.is_on = False
        self._on_error = lambda error: None
        vars(self).pop("slots", None)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around all work of the recorder, of which the step must notice nothing."""
        try:
            with private.unobserved():
                yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, Unavailable):
            self.give_up(str(error))
        elif isinstance(error, torch.OutOfMemoryError | MemoryError):
            self.give_up("there is no memory for a copy of what the step writes to")
        else:
            on_error = self._on_error
            self.give_up("the recording failed")
            on_error(error)

    def context(self) -> Context:
        autocast = [
            (kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)
            for kind in self._device_types
        ]
        return _context(self.forces_grad or torch.is_grad_enabled(), tuple(autocast))

    def run(self, function: Any, args: Any, kwargs: dict[str, Any], call: Any) -> Any:
        """Note one of the step's calls, which ``call(function, args, kwargs)`` makes."""
        afterwards = self._quietly(self._before, function, args, kwargs)
        result = call(function, args, kwargs)
        if afterwards is not None:
            self._quietly(afterwards, result)
        return result

    def _quietly(self, work: Callable[..., Any], *args: Any) -> Any:
        """As ``guarded``, in a third of the time."""
        try:
            with private.unobserved():
                return work(*args) if self.is_on else None
        except Exception as error:
            return self._fail(error)

    def _before(self, function: Any, args: Any, kwargs: Any) -> Afterwards | None:
        name = effects.name_of(function)
        if name in effects.READS_SHAPE:
            if (slot := self.slots.known(args[0] if args else kwargs["input"])) is not None:
                self._note_measured(slot)
            return None
        if name in effects.READS_TYPE:
            return None
        if len(self.events) > _MOST_EVENTS:
            raise Unavailable(f"the step makes over {_MOST_EVENTS:,} calls")
        may_be_within = not (self.open_functions or torch.is_inference_mode_enabled())
        if may_be_within and private.in_custom_function():
            raise Unavailable("the step calls a custom function through a stored `apply`")
        # The memo of a deep copy may hold anything.
        given = innermost(args[:1] if name == "__deepcopy__" else (args, kwargs))
        operands = tensors_among(given)
        if any(map(is_lazy, operands)):
            return None
        if name in effects.READS_NUMBER or name in effects.READS_ARRAY:
            return self._before_read(name, function, args, kwargs, operands)
        is_plain = effects.are_plain(given) and all(map(is_bare, operands))
        is_pure = is_plain and effects.is_pure(function, kwargs)
        written = [] if is_pure else effects.written_by(name, function, args, kwargs)
        if len(operands) == 1 and written and self._is_unused_weight(written[0]):
            # A lazy layer is being initialised. The replay begins from the outcome.
            return lambda _: self.events.append(Noise(generator_states(self.recording.devices)))
        if not (is_pure or effects.can_be_replayed(name, function, given)):
            return self._before_foreign(name, function, operands, written)
        if name == "data=" and place_of(args[0]) == (place_of(args[1]) or "elsewhere"):
            return None  # As from a module's ``to``, with nothing to move.
        call = self._call(name, _set_data if name == "data=" else function, args, kwargs)
        if written:
            call.written = list(map(self.slots.of, written))
            call.changes = [leaf for each in written for leaf in self.slots.keep_before_write(each)]
        call.leaves = [leaf for tensor in operands for leaf in self.slots.leaves_under(tensor)]
        if is_pure:
            call.draws = False  # So no replay needs to screen it.
            return partial(self._note_results, call, operands)
        if name == "data=":
            for leaf in self.slots.leaves_under(args[0]):
                leaf.is_written = True
        versions = [(tensor, private.times_written(tensor)) for tensor in operands]
        return partial(self._after, call, versions)

    def _is_unused_weight(self, tensor: Tensor) -> bool:
        is_weight = isinstance(tensor, nn.Parameter) and tensor.requires_grad
        return is_weight and not self.slots.leaves_under(tensor)

    def _note_measured(self, slot: Slot) -> None:
        if slot not in self.recording.measured and not caller().only_logs:
            self.recording.measured.add(slot)

    def _call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        operands: list[Slot] = []

        def keep(value: Any) -> Any:
            if type(value) in (int, float, bool):
                return value
            if isinstance(value, Tensor):
                operands.append(self.slots.of(value))
                return operands[-1]
            if isinstance(value, torch.Generator):
                return value.clone_state()
            return value.copy() if isinstance(value, np.ndarray) else value

        args, kwargs = map_arguments((args, kwargs), keep)
        return Call(name, function, args, kwargs, operands, self.context(), *caller())

    def _after(self, call: Call, versions: list[tuple[Tensor, int]], result: Any) -> None:
        for tensor, version in versions:
            if (
                private.times_written(tensor) != version
                and self.slots.of(tensor) not in call.written
            ):
                if not all(leaf.is_copy for leaf in self.slots.leaves_under(tensor)):
                    raise Unavailable(f"{call.name} writes to a tensor without saying so")
                call.written.append(self.slots.of(tensor))
        self._note_results(call, [tensor for tensor, _ in versions], result)

    def _note_results(self, call: Call, operands: list[Tensor], result: Any) -> None:
        is_passed_on = id(result) in map(id, operands)
        if is_passed_on and not call.written and not call.name.endswith("_"):
            return  # Such as a cast to the type that it has.
        made = tensors_in(result)
        call.results = [self.slots.made(t, self.forces_grad or t.requires_grad) for t in made]
        call.shapes = list(map(shape_of, made))
        call.kinds = [(tensor.dtype, self.forces_grad or tensor.requires_grad) for tensor in made]
        if made or call.written or call.name.endswith("="):
            self.events.append(call)

    def _before_read(
        self, name: str, function: Any, args: Any, kwargs: Any, operands: list[Tensor]
    ) -> Afterwards | None:
        can_change = any(t.requires_grad or self.slots.known(t) is not None for t in operands)
        if not can_change or caller().only_logs or any(t.is_nested or t.is_meta for t in operands):
            return None
        is_array = name not in effects.READS_NUMBER
        if is_array:
            call = self._call(name, _fingerprint, operands[:1], {})
        else:
            call = self._call(name, function, args, kwargs)
        fingerprint = _fingerprint(operands[0]) if is_array else None

        def note(result: Any) -> None:
            call.read = fingerprint if is_array else result
            if name in ("item", "__float__", "tolist"):
                call.numbers = innermost(result) if operands[0].numel() <= _MOST_NUMBERS else ()
            # Python asks for a truth or an index to act on it. The others may only be logged.
            call.decides = name not in effects.MAY_ONLY_BE_LOGGED or isinstance(result, bool)
            self.events.append(call)

        return note

    def _before_foreign(
        self, name: str, function: Any, operands: list[Tensor], written: list[Tensor]
    ) -> Afterwards | None:
        """A collective, or a call into the user's code. A replay takes its outcome as given."""
        if name == "set_":
            self.slots.forget(operands[0])
        if not (written or private.is_operator(function)):
            return None
        if not written:
            return self._spend_on_result
        for tensor in written:
            self.slots.of(tensor)
            self.slots.keep_before_write(tensor)
            self.slots.spend(tensor)
        # That outcome holds only while what went in stays the same. It is the last operand.
        note_input = self._before_read(name, function, (), {}, operands[-1:])

        def note(result: Any) -> None:
            if note_input is not None:
                note_input(result)
            for tensor in written:
                call = self._call(name, _overwrite, (tensor, tensor.detach().clone()), {})
                call.written = call.operands[:1]
                self.events.append(call)

        return note

    def _spend_on_result(self, result: Any) -> None:
        """It stays as a constant, and may be as large as a decoded weight."""
        for tensor in tensors_in(result):
            if self.slots.known(tensor) is None and not tensor.requires_grad:
                self.slots.spend(tensor)

    def _note_alias(self, known: Slot, new: Slot, tensor: Tensor) -> None:
        is_attached = tensor.grad_fn is not None
        name, args = "view" if is_attached else "detach", (known, is_attached, tensor.requires_grad)
        call = Call(name, _alias, args, {}, [known], self.context(), caller().line, False)
        call.results, call.shapes = [new], [shape_of(tensor)]
        call.kinds = [(tensor.dtype, tensor.requires_grad)]
        self.events.append(call)

    def enter_module(self, module: nn.Module) -> None:
        if self.is_on:
            self.events.append(Enter(module))

    def leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.is_on:
            with self.guarded():
                given = [self.slots.known(value) for value in args if isinstance(value, Tensor)]
                inputs, value = [slot for slot in given if slot is not None], first_float(output)
                slot = None if value is None else self.slots.of(value)
                self.events.append(Leave(module, inputs, slot, self.context()))

    def note_loss(self, loss: Tensor, scale: Tensor | None, is_divided: bool) -> None:
        """Take a loss that a scaler may have scaled, and Lightning may have divided before that."""
        if self.is_on:
            with self.guarded():
                slot, value = self.slots.of(loss), loss.detach().clone()
                self.recording.losses.append(
                    unwrap_loss(self.recording, slot, value, scale, is_divided)
                )

    def note_logged(self, values: Mapping[str, Tensor]) -> None:
        """In an evaluation, what the step has logged takes the place of the losses."""
        if self.is_on:
            with self.guarded():
                recording = self.recording
                ends = [(self.slots.of(each), each) for each in values.values()]
                if not recording.losses:
                    recording.logged, recording.losses = list(values), ends
                elif values:  # The step itself is cut off at its loss, to be replayed often.
                    events, ends = list(recording.events), ends + recording.losses
                    recording.of_logs = replace(
                        recording, events=events, losses=ends, logged=list(values)
                    )

    def finish(self, ran_compiled: bool) -> Recording:
        """After the last loss. The backward of a custom function is still to be added."""
        recording, model = self.recording, self._model
        if self.is_on:
            with self.guarded():
                own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
                others = {s for s, leaf in recording.leaves.items() if id(leaf.source) not in own}
                recording.constants = others.difference(recording.batch)
                held = [*model.buffers(), *(v for m in model.modules() for v in vars(m).values())]
                detached = [v for v in held if isinstance(v, Tensor) and not v.requires_grad]
                stored = {slot for slot in map(self.slots.known, detached) if slot is not None}
                trim(recording, self.slots.hidden, stored, ran_compiled)
        return recording
