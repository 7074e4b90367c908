"""Shows one forward pass to the probes, through one set of hooks."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import tensors
from lightning_nndebug.backends.source import as_caller
from lightning_nndebug.core.lineage import Lineage
from lightning_nndebug.core.model import ModuleStack, Names, is_layer
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.recording.compiled import stepping_aside, unannounced_hooks
from lightning_nndebug.recording.custom_functions import CustomFunctions
from lightning_nndebug.recording.effects import READS_SHAPE, READS_TYPE, name_of
from lightning_nndebug.recording.recorder import Recorder
from lightning_nndebug.recording.tape import Recording

# In eval mode these take a fused path with other rounding, unless a function mode or a hook of
# their own is present.
_FUSED_IN_EVAL = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def _may_fuse(module: nn.Module, args: Any) -> bool:
    if not isinstance(module, _FUSED_IN_EVAL) or module.training:
        return False
    with private.unobserved():
        # An encoder asks only its first layer whether it needs gradients.
        asked = module.layers[0] if isinstance(module, nn.TransformerEncoder) else module
        given = [*asked.parameters(), *(value for value in args[:1] if isinstance(value, Tensor))]
        return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given))


class _Functions(TorchFunctionMode):
    def __init__(self, forward: "ForwardPass") -> None:
        super().__init__()
        self.forward = forward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        forward, name = self.forward, name_of(func)
        if name in READS_TYPE or (name in READS_SHAPE and forward.recorder is None):
            return func(*args, **kwargs)
        if forward.recorder is not None and forward.is_live():
            result = forward.recorder.run(func, args, kwargs, as_caller())
        else:
            result = as_caller()(func, args, kwargs)
        if getattr(func, "__name__", "") != "__get__" or isinstance(result, Tensor):
            forward.show_function(name, args, kwargs, result)
        return result


class ForwardPass:
    """While entered, hands module outputs and function calls to the probes that asked.

    Attributes:
        stack: The modules that are running.
        layer: The layer with parameters that ran last, and its name.
        matrix_calls: How many calls to layers with a weight matrix have ended.
        losses: What was handed to backward, detached.
        recorder: Set while the pass is being recorded.
        ran_compiled: Whether compiled code ran, which no hook sees into.
        depends_on_mode: In a replay, set by each call from code that branches on ``training``.
    """

    def __init__(
        self,
        names: Names,
        batch: Any,
        interests: Sequence[tuple[Probe, Interest]],
        on_error: Callable[[Probe, Exception], None] | None = None,
    ) -> None:
        self.names = names
        self.probes = [probe for probe, _ in interests]
        self.stack = ModuleStack(names)
        self.layer: tuple[str, nn.Module] | None = None
        self.matrix_calls = 0
        self.losses: list[Tensor] = []
        self.loss_factor = 1.0
        self.paused = False
        self._interests = list(interests)
        self._on_error = on_error
        self._thread = threading.get_ident()
        self._exit, self._hooks = ExitStack(), ExitStack()
        self._fused: nn.Module | None = None
        self._seen: set[int] = set()
        self._chosen: set[int] = set()
        self.ran_compiled = self.depends_on_mode = False
        self._traces = any(interest.lineage for _, interest in interests)
        self.lineage = Lineage(batch if self._traces else None)
        self._wanting: dict[str, list[Probe]] = {}
        self._watching = [(p, i.modules) for p, i in interests if i.modules is None or i.modules]
        self.recorder: Recorder | None = None
        self.custom_functions: CustomFunctions | None = None
        self._batch = tensors(batch) if self.recorders else []
        if self.recorders:
            self._begin_recording()
        calling = [i for _, i in interests if i.functions or i.every_function or i.lineage]
        self._mode = _Functions(self) if calling or self.recorder else None
        self._mode_position: int | None = None
        starts = {None if self.recorder else interest.after for interest in calling}
        is_late = len(starts) == 1 and all(i.modules is not None for _, i in interests)
        start = starts.pop() if is_late else None
        self._awaited = names.modules.get(start) if start else None

    def _begin_recording(self) -> None:
        self.recorder = Recorder(self.names.root, self._batch, self._drop_recording)
        self.custom_functions = CustomFunctions(self.recorder, self._sees_calls)

    def record_again(self) -> None:
        """After an update, for the probes that asked for that."""
        self._interests = [(p, i._replace(recording=i.every_update)) for p, i in self._interests]
        if self.recorders and self.recorder is None and not self.stack:
            self._hooks.close()
            self._begin_recording()
            self._add_hooks()

    @property
    def where(self) -> str | None:
        """The innermost running module, unless that is the root."""
        return self.stack.where

    @property
    def recorders(self) -> list[Probe]:
        """The probes that asked for a recording."""
        return [probe for probe, interest in self._interests if interest.recording]

    @property
    def hides_layers(self) -> bool:
        """Whether compiled code ran, and some layers were not seen."""
        return self.ran_compiled and any(
            id(module) not in self._seen
            for module in self.names.root.modules()
            if private.own_parameters(module) and is_layer(module)
        )

    def __enter__(self) -> "ForwardPass":
        with ExitStack() as stack:
            aside = stepping_aside(self._leave_for_compiled, self._return_from_compiled)
            stack.enter_context(aside)
            stack.callback(self._hooks.close)
            self._add_hooks()
            if self._mode is not None:
                self._mode_position = private.count_modes()
                if self._awaited is None:
                    self._put_mode_back()
                stack.callback(private.remove_mode, self._mode)
            self._exit = stack.pop_all()
        return self

    def _add_hooks(self) -> None:
        """Global ones, since a module's own would go into a copy that the step makes or saves."""
        hooks = self._hooks
        hooks.enter_context(unannounced_hooks())
        wanted = [interest.modules for _, interest in self._interests]
        if (self._mode is not None and self._awaited is None) or None in wanted:
            hooks.enter_context(register_module_forward_pre_hook(self.enter_module))
            hooks.enter_context(register_module_forward_hook(self.leave_module, always_call=True))
        else:
            modules = self.names.modules
            self._chosen = {id(modules[n]) for names in wanted for n in names or () if n in modules}
            hooks.enter_context(register_module_forward_hook(self._after_chosen_module))
        if self.custom_functions is not None:
            hooks.enter_context(self.custom_functions.intercepted())

    def _leave_for_compiled(self) -> None:
        self.ran_compiled |= not self.paused
        self._hooks.close()
        if self._awaited is not None:  # It may return unseen.
            self._awaited = None
        elif self._fused is None:
            self._take_mode_out()

    def _return_from_compiled(self) -> None:
        self._add_hooks()
        if self._fused is None:
            self._put_mode_back()

    def _take_mode_out(self) -> None:
        self._mode_position = None if self._mode is None else private.remove_mode(self._mode)

    def _put_mode_back(self) -> None:
        if self._mode is not None and self._mode_position is not None:
            private.insert_mode(self._mode, self._mode_position)

    def __exit__(self, *exception: object) -> None:
        self.paused = True
        self._exit.close()
        # These point back here, and a cycle would keep the logits until a garbage collection.
        self._mode = self.recorder = self.custom_functions = None
        self._batch = []

    def end_recording(self) -> Recording | None:
        """The recording so far, if one is being made. Later calls are left out of it."""
        recorder, self.recorder = self.recorder, None
        return None if recorder is None else recorder.finish(self.ran_compiled)

    def is_live(self) -> bool:
        if self.paused or torch.compiler.is_compiling() or private.is_replaying():
            return False
        return threading.get_ident() == self._thread

    def _sees_calls(self) -> bool:
        return self.recorder is not None and private.has_mode(self._mode) and self.is_live()

    def enter_module(self, module: nn.Module, args: Any) -> None:
        if not self.is_live():
            return
        self.stack.enter(module)
        if self.recorder is not None:
            self.recorder.enter_module(module)
        if self._mode is not None and self._fused is None and _may_fuse(module, args):
            self._fused = module
            self._take_mode_out()

    def leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._fused is module:
            self._fused = None
            self._put_mode_back()
        if not self.stack or not self.is_live():
            return
        self.stack.leave()
        if self.recorder is not None:
            self.recorder.leave_module(module, args, output)
        if self._traces:
            with private.unobserved():
                self._follow(self.lineage.pass_through, args, output)
        self._after_module(module, args, output)

    def _follow(self, step: Callable[..., None], *args: Any) -> None:
        try:
            step(*args)
        except Exception as error:
            self._traces = False
            for probe in [probe for probe, interest in self._interests if interest.lineage]:
                self._drop(probe, error)

    def _drop_recording(self, error: Exception) -> None:
        for probe in self.recorders:
            self._drop(probe, error)

    def _after_chosen_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self._awaited and self.is_live():
            self._awaited = None
            self._put_mode_back()
        if id(module) not in self._chosen:
            self._seen.add(id(module))
        elif self.is_live():
            self._after_module(module, args, output)

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        name = self.names.of_module.get(id(module))
        self._seen.add(id(module))
        for probe, modules in self._watching:
            if modules is None or name in modules:
                try:
                    with private.unobserved():
                        probe.on_module(self, "" if name is None else name, module, output)
                except Exception as error:
                    self._drop(probe, error)
        if name and (is_matrix := self.names.is_matrix_layer(name)) is not None:
            self.layer = name, module
            self.matrix_calls += is_matrix

    def show_function(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if (listeners := self._wanting.get(name)) is None:
            wanting = [p for p, i in self._interests if i.every_function or name in i.functions]
            listeners = self._wanting[name] = wanting
        if not (listeners or self._traces) or not self.is_live():
            return
        with private.unobserved():
            for probe in listeners:
                try:
                    probe.on_function(self, name, args, kwargs, result)
                except Exception as error:
                    self._drop(probe, error)
            if self._traces:
                self._follow(self.lineage.follow, name, args, kwargs, result, self.where)

    def _drop(self, probe: Probe, error: Exception) -> None:
        if self._on_error is None:
            raise error
        self.probes = [other for other in self.probes if other is not probe]
        self._interests = [pair for pair in self._interests if pair[0] is not probe]
        self._watching = [pair for pair in self._watching if pair[0] is not probe]
        self._wanting = {}
        self._on_error(probe, error)
