"""Records a custom autograd function as the calls that its forward and its real backward make."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from lightning_nndebug.backends import private
from lightning_nndebug.backends.source import as_caller
from lightning_nndebug.recording import effects
from lightning_nndebug.recording.patches import SharedPatch
from lightning_nndebug.recording.recorder import Recorder
from lightning_nndebug.recording.tape import Custom, Event, Pass, Slot


def _apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    apply = partial(super(private.function_base(), kind).apply, *args, **kwargs)
    for user in list(_APPLY.users):
        apply = partial(user._record, kind, apply, [*args, *kwargs.values()])
    return apply()


_APPLY = SharedPatch["CustomFunctions"](classmethod(_apply))


class _BackwardCalls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.is_whole = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # One that runs the forward pass or autograd again has effects that no result shows.
        self.is_whole &= effects.name_of(func) != "backward" and not effects.is_collective(func)
        return self.recorder.run(func, args, kwargs or {}, as_caller())


class CustomFunctions:
    """A function mode sees the calls within ``Function.apply``, but not where that begins and ends.

    Args:
        is_seen: Whether the calls of this moment reach the recorder.
    """

    def __init__(self, recorder: Recorder, is_seen: Callable[[], bool]) -> None:
        self._recorder = recorder
        self._is_seen = is_seen
        self._hooks = ExitStack()

    def intercepted(self) -> AbstractContextManager[None]:
        return _APPLY.held(self, private.function_base(), "apply")

    def close(self) -> None:
        """After the real backward."""
        self._hooks.close()
        self._recorder.close()
        self._is_seen = lambda: False

    def _record(self, kind: Any, apply: Callable[[], Any], args: Sequence[Any]) -> Any:
        recorder = self._recorder
        if not (recorder.is_on and self._is_seen()):
            return apply()
        given = [value for value in args if isinstance(value, Tensor)]
        recorder.open_functions += 1
        try:
            if kind is CheckpointFunction:
                return self._inline(apply, given)
            return self._nested(kind, apply, given)
        finally:
            recorder.open_functions -= 1

    def _nested(self, kind: Any, apply: Callable[[], Any], given: list[Tensor]) -> Any:
        recorder = self._recorder
        inputs: list[Slot | None] = []
        with recorder.guarded():
            inputs += map(recorder.slots.of, given)
        outer, inner = recorder.events, list[Event]()
        recorder.events = inner
        try:
            result = apply()
            if recorder.is_on:
                with recorder.guarded():
                    outer.append(self._describe(kind.__name__, inputs, inner, result))
        finally:
            recorder.events = outer
        return result

    def _inline(self, apply: Callable[[], Any], given: list[Tensor]) -> Any:
        """A re-entrant checkpoint has the gradients of its calls, if an input asks for one."""
        recorder, before = self._recorder, self._recorder.forces_grad
        with private.unobserved():
            recorder.forces_grad |= torch.is_grad_enabled() and any(t.requires_grad for t in given)
        try:
            return apply()
        finally:
            recorder.forces_grad = before

    def _describe(
        self, name: str, inputs: list[Slot | None], events: list[Event], result: Any
    ) -> Custom:
        slots = self._recorder.slots
        parts = result if isinstance(result, tuple) else (result,)
        made = [part for part in parts if isinstance(part, Tensor)]
        forward = Pass(inputs, events, [slots.of(tensor) for tensor in made])
        attached = [self._recorder.forces_grad or tensor.grad_fn is not None for tensor in made]
        custom = Custom(name, forward, [slots.made(tensor) for tensor in made], attached)
        node = next((tensor.grad_fn for tensor in made if tensor.grad_fn is not None), None)
        if node is not None:
            self._follow_backward(custom, node, [isinstance(part, Tensor) for part in parts])
        return custom

    def _follow_backward(self, custom: Custom, node: Any, is_tensor: list[bool]) -> None:
        recorder = self._recorder
        running: list[tuple[_BackwardCalls, list[Event], list[Slot | None], int]] = []

        def begin(gradients: Sequence[Tensor | None]) -> None:
            # With gradients on, a second derivative is wanted, which the replay would not have.
            if custom.backward is not None or not recorder.is_on or torch.is_grad_enabled():
                return
            with recorder.guarded():
                given = [g for g, counts in zip(gradients, is_tensor, strict=True) if counts]
                inputs = [None if g is None else recorder.slots.made(g) for g in given]
                mode = _BackwardCalls(recorder)
                running.append((mode, recorder.events, inputs, len(recorder.recording.leaves)))
                recorder.events = []
                mode.__enter__()

        def end(gradients: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
            if not running:
                return
            mode, outer, inputs, leaves = running.pop()
            private.remove_mode(mode)
            if not recorder.is_on:
                return
            with recorder.guarded():
                outputs = [None if g is None else recorder.slots.of(g) for g in gradients]
                # What backward got from elsewhere, such as a recomputation, would go stale.
                new = list(recorder.recording.leaves.values())[leaves:]
                if mode.is_whole and all(isinstance(leaf.source, nn.Parameter) for leaf in new):
                    custom.backward = Pass(inputs, recorder.events, outputs)
            recorder.events = outer

        self._hooks.enter_context(node.register_prehook(begin))
        self._hooks.enter_context(node.register_hook(end))


# These hand on a call that the step made.
RELAYS = _apply, CustomFunctions._record, CustomFunctions._nested, CustomFunctions._inline
