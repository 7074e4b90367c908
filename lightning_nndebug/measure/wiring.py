"""The model's structure: what is trainable, optimized, registered, and in which mode."""

from collections.abc import Iterator
from math import prod
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends import private
from lightning_nndebug.backends.batch import fingerprint
from lightning_nndebug.backends.values import unpacked_shape
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.facts.model import Parameter, Wiring
from lightning_nndebug.names import owner

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_LONGEST_CONTAINER = 1000
_LAST_LOOK = 100
_SCANNED_STEPS = (1, 4)


def user_attributes(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    """The containers, tensors and modules that the user hung on the modules as plain attributes."""
    for name, module in modules.items():
        attributes = vars(module)
        for key in attributes.keys() - _MODULE_INTERNALS:
            # Sharding wrappers keep state under dunder names, and views of their flat parameter.
            value = attributes[key]
            if isinstance(value, Tensor) and hasattr(value._base, "_is_flat_param"):
                continue
            if not key.startswith("__") and isinstance(
                value, list | tuple | dict | set | Tensor | nn.Module
            ):
                yield f"{name}.{key}".lstrip("."), value


def _learnable(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """The leaves of the autograd graph that an attribute holds."""
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Tensor):
        # `nn.Parameter(...).to(device)` and `nn.Parameter(...) * 0.02` are one step from theirs.
        nodes = [] if value.grad_fn is None else [n for n, _ in value.grad_fn.next_functions]
        leaves = [getattr(node, "variable", None) for node in nodes]
        yield from [value] if value.is_leaf else [p for p in leaves if isinstance(p, nn.Parameter)]
    elif (
        isinstance(value, list | tuple | dict | set)
        and depth < 3
        and len(value) <= _LONGEST_CONTAINER
    ):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _learnable(item, depth + 1)


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a parameter mixes features, unlike a gain or a token with extra axes of one."""
    return len(shape) == 2 or (len(shape) > 2 and (shape[1] > 1 or min(shape[0], shape[-1]) > 1))


def whole_shape(fit: Fit, parameter: Tensor) -> tuple[int, ...]:
    """The shape that the model's author gave it, before any sharding or packing."""
    if is_lazy(parameter):
        return ()
    return (
        fit.backend.shape(parameter)
        if fit.backend.is_sharded(parameter)
        else unpacked_shape(parameter)
    )


def acts_in_training_only(module: nn.Module) -> bool:
    """Whether eval mode changes what the module computes."""
    if isinstance(module, private.Dropout):
        return module.p > 0
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    return isinstance(module, private.BatchNorm) and module.track_running_stats


class WiringProbe(Probe):
    """Rebuilds the description of the model whenever its structure or a flag has changed."""

    topics = ("wiring",)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._signature: tuple[Any, ...] = (None,)
        self._unregistered: list[str] = []
        self._left_out: dict[str, str | None] = {}
        self._updated_by_hand: set[str] = set()

    def begin_sample(self, batch: Any) -> None:
        fit = self.fit
        if fit.walked_at != self.history.age and self._signature[0] == fit.layout:
            return
        signature = (
            fit.layout,
            [parameter.requires_grad for parameter in fit.parameters.values()],
            [module.training for module in fit.modules.values()],
            self.history.age == 0,  # Lazy parameters take their shape in the first batch.
        )
        if signature != self._signature:
            self._signature = signature
            self._describe()
        # Master copies in the optimizer, or an update that is written out, move them too.
        for name, first in self._left_out.items() if 0 < self.history.age < _LAST_LOOK else ():
            if name not in self._updated_by_hand and first not in (None, self._fingerprint(name)):
                self._updated_by_hand.add(name)
                self.history.touch("wiring")

    def _fingerprint(self, name: str) -> str | None:
        parameter = self.fit.parameters[name]
        return None if is_lazy(parameter) else fingerprint(self.fit.backend.local(parameter))

    def before_update(self, index: int, step: Any, norms: dict[str, float | None]) -> None:
        wiring = self.history.wiring
        if wiring is None:
            return
        if self.history.age in _SCANNED_STEPS:
            wiring.unregistered = self._unregistered = self._find_unregistered()
            self.history.touch("wiring")
        # Layers that were unfrozen after the opening steps, when no hook sees gradients arrive.
        received = self.history.arrivals.received
        for name in () if self.in_opening else self._left_out:
            if name not in received and self.fit.parameters[name].grad is not None:
                received.add(name)
                self.history.touch("wiring")

    def _find_unregistered(self) -> list[str]:
        known = {
            id(p) for group in self.fit.optimized for p in group
        } | self.fit.parameter_names.keys()
        known |= {id(p) for p in self.fit.model.parameters()}
        return sorted(
            name
            for name, value in user_attributes(self.fit.modules)
            if any(id(p) not in known and p.grad is not None for p in _learnable(value))
        )

    def _describe(self) -> None:
        fit = self.fit
        optimized = {id(p): index for index, group in enumerate(fit.optimized) for p in group}
        in_eval = {name for name, module in fit.modules.items() if not module.training}
        parameters = {}
        for name, parameter in fit.parameters.items():
            shape = whole_shape(fit, parameter)
            parameters[name] = Parameter(
                size=prod(shape),
                is_matrix=is_matrix(shape),
                dtype=str(parameter.dtype).removeprefix("torch."),
                trainable=parameter.requires_grad,
                optimizer=optimized.get(id(parameter)),
                in_eval=owner(name) in in_eval,
            )
        self._left_out = {
            name: self._left_out.get(name) or self._fingerprint(name)
            for name, parameter in parameters.items()
            if parameter.trainable and not parameter.in_optimizer
        }
        self.history.wiring = Wiring(
            parameters,
            stale=len(optimized.keys() - fit.parameter_names.keys()),
            unregistered=self._unregistered,
            updated_by_hand=self._updated_by_hand,
            idle_layers=[
                n for n, m in fit.modules.items() if n in in_eval and acts_in_training_only(m)
            ],
            eval_roots=[
                n for n in fit.modules if n in in_eval and (not n or owner(n) not in in_eval)
            ],
        )
        self.history.touch("wiring")
