"""What the checks may know of the fit that they watch, whichever loop runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nndebug.backends.base import Backend
from lightning_nndebug.backends.generators import has_hidden_generator
from lightning_nndebug.backends.private import own_children, own_parameters
from lightning_nndebug.backends.values import unpacked_shape
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.model import Names
from lightning_nndebug.core.run import Plan, Run, Track
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.names import clean_name
from lightning_nndebug.sandbox.run import Sandbox
from lightning_nndebug.storage.location import Location


@dataclass
class LoopState:
    """Beside the model and the optimizers, what it takes to run a step again.

    Attributes:
        toggled: The parameters that are frozen for now, each with its true flag.
        hyperparameters: The constructor's arguments. None if the user keeps them out of logs.
        argument: The one argument under which they were passed, if so, and its type.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    toggled: Mapping[Tensor, bool] = field(default_factory=dict)
    hyperparameters: Mapping[str, Any] | None = field(default_factory=dict)
    argument: tuple[str, type] | None = None


class Fit:
    """A model, its optimizers and what is known of them. Each kind of loop adds what it can offer.

    Attributes:
        names: Of its modules and parameters. The two tables below are from there.
        modules: Every module by the user's own name. The root's is empty.
        parameters: Every parameter by the user's own name; a tied one once.
        optimized: Per optimizer, the parameters that it updates.
        layout: Goes up whenever one of those changes.
        first_rates: The learning rate of each parameter group before the first step, by its ``id``.
        walked_at: The age of the fit at which they were last compared with the model.
        accumulation: The batches in a full window, or None if only the user knows.
        loss_factor: What the loss was divided by before it was handed to backward.
        trains: False in ``validate`` and ``test``.
        evaluates: Whether the loop will show a validation or a test.
        several_passes: Whether one batch may run forward again after a backward.
        sets_modes_late: Whether the loop may call ``.train()`` after the batch has begun.
        log_every_n_steps: Spacing of the writes to the loggers; 0 for never.
        folder: Where this fit's record, captures and report go. None when nothing is written.
    """

    accumulation: int | None = None
    loss_factor = 1.0
    trains = True
    evaluates = several_passes = sets_modes_late = False
    log_every_n_steps = 0
    folder: Location | None = None

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], backend: Backend | None = None
    ) -> None:
        self.model = model
        self.optimizers = list(optimizers)
        self.backend = backend or Backend()
        self.run = Run()
        self.facts = Facts(self.run)
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self.optimized: list[list[nn.Parameter]] = []
        self.layout = 0
        self.first_rates: dict[int, float] = {}
        self._identities: list[Any] = []
        self.refresh()

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.parameters.values()), torch.device("cpu"))

    def refresh(self) -> None:
        """Notice replaced layers and new parameter groups."""
        self.walked_at = self.run.age
        optimized = [self.backend.optimized(optimizer) for optimizer in self.optimizers]
        if self._identify(optimized) == self._identities:
            return
        self.optimized = optimized
        self.layout += 1
        # After a validation run, FSDP2 leaves gathered stand-ins in the modules.
        shards = {name: p for name, p in self.parameters.items() if self.backend.is_sharded(p)}
        current = {clean_name(name): p for name, p in self.named_parameters()}
        self.names = Names(self.model, {name: shards.get(name, p) for name, p in current.items()})
        self.modules, self.parameters = self.names.modules, self.names.parameters
        self._identities = self._identify(optimized)
        for optimizer in map(self.backend.inner, self.optimizers[len(self.run.tracks) :]):
            adaptive = not isinstance(optimizer, torch.optim.SGD)
            rate = float(getattr(optimizer, "defaults", {}).get("lr") or 0.0)
            maximizes = all(group.get("maximize") for group in optimizer.param_groups)
            self.run.tracks.append(Track(type(optimizer).__name__, adaptive, rate, maximizes))

    def _identify(self, optimized: list[list[nn.Parameter]]) -> list[Any]:
        modules = self.modules.values()
        return [
            [id(parameter) for module in modules for parameter in own_parameters(module).values()],
            [id(child) for module in modules for child in own_children(module).values()],
            [list(map(id, parameters)) for parameters in optimized],
        ]

    def trained_ids(self) -> set[int]:
        """The ``id`` of each trainable tensor that an optimizer holds."""
        return {id(p) for group in self.optimized for p in group if p.requires_grad}

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return list(self.model.named_parameters())

    def shape(self, parameter: Tensor) -> tuple[int, ...]:
        """The shape that the model's author gave it, before any sharding or packing."""
        if is_lazy(parameter):
            return ()
        is_sharded = self.backend.is_sharded(parameter)
        return self.backend.shape(parameter) if is_sharded else unpacked_shape(parameter)

    def plan(self) -> Plan:
        return Plan()

    def schedulers(self) -> list[tuple[Any, str, int, str | None]]:
        """Each scheduler with its interval, its frequency and the metric that it monitors."""
        return []

    def choosers(self) -> list[tuple[str, str, str]]:
        """The kind, the metric and the mode of each callback that looks for a best value."""
        return []

    def attendants(self) -> dict[str, object]:
        """The user's own callbacks, by their names."""
        return {}

    def validates_by(self, epochs: int) -> bool:
        """Whether a validation should have run once so many epochs of this fit are over."""
        return False

    def loader(self) -> Any:
        """The source of the training batches, if the loop knows it."""
        return None

    def batches_per_epoch(self) -> int | None:
        return None

    def metric(self, name: str) -> float | None:
        """The latest value that the user logged under this name."""
        return None

    def step_logs(self) -> dict[str, Tensor]:
        """By name, the tensors in which the loop holds what the training step has logged."""
        return {}

    def token_labels(self, batch: Mapping[str, Tensor]) -> Tensor | None:
        """For a loss that is fused or written out: each position's label, if the loop knows it."""
        return None

    def describe_for_replay(self) -> LoopState:
        """What a capture needs to know of the loop."""
        return LoopState()

    def cannot_replay(self) -> str | None:
        """Why a recording of this fit's step would be of no use, if so."""
        if any(map(self.backend.is_sharded, self.parameters.values())):
            return "the step of a sharded model cannot be replayed"
        if any(map(has_hidden_generator, self.modules.values())):
            return "a replay would change the dropout of a cuDNN recurrence"
        return None

    def sandbox(self, share_weights: bool = False) -> Sandbox:
        """A copy of the model and its optimizers that can run a training step on the side.

        Raises:
            Unavailable: With the reason, if there can be none.
        """
        raise Unavailable("this loop does not say how to run a training step")
