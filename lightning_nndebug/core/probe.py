"""The interface of a measurement. The monitor runs each kind once, however many checks want it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from torch import nn

from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.run import Step

if TYPE_CHECKING:
    from lightning_nndebug.core.forward import ForwardPass
    from lightning_nndebug.recording.tape import Recording


class Interest(NamedTuple):
    """What a probe wants to see of a forward pass.

    Attributes:
        modules: The names for which ``on_module`` is wanted; None for every module.
        functions: The names of the torch functions for which ``on_function`` is wanted.
        every_function: Whether it is wanted for all.
        lineage: Whether ``ForwardPass.lineage`` is wanted.
        recording: Whether ``on_recording`` is wanted.
    """

    modules: Collection[str] | None = ()
    functions: Collection[str] = ()
    every_function: bool = False
    lineage: bool = False
    recording: bool = False


@dataclass
class Sample:
    """What a sampled step has to show.

    Attributes:
        scalars: Headline values by their whole tag.
        layers: Per topic, the layers' names in order and their values. NaN is not finite.
        histograms: Values by their whole tag.
        fingerprint: A hash of the batch.
    """

    step: int
    scalars: dict[str, float] = field(default_factory=dict)
    layers: dict[str, tuple[list[str], np.ndarray]] = field(default_factory=dict)
    histograms: dict[str, np.ndarray] = field(default_factory=dict)
    fingerprint: str | None = None


class Probe:
    """Measures one subject and writes what it finds to ``fit.history``.

    Except where a method says otherwise, it is called on sampled steps only.

    Attributes:
        topics: The topics that go unmeasured if this probe fails.
        wants_every_batch: While true, ``each_batch`` is called. It may only turn false.
        is_fallback: Whether it gives way to one of its kind that its owner has configured.
        has_cadence: False if it takes part in the opening steps only.
    """

    topics: ClassVar[tuple[str, ...]] = ()
    wants_every_batch = False
    is_fallback = False
    has_cadence = True

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self.history = fit.history

    @property
    def in_opening(self) -> bool:
        return self.history.age < OPENING_STEPS

    def each_batch(self, batch: Any) -> None:
        """Before every training batch."""

    def begin_sample(self, batch: Any) -> None:
        """Before the window's first batch."""

    def interest(self) -> Interest | None:
        """What to show this probe of that batch's forward pass."""
        return None

    def on_module(self, forward: "ForwardPass", name: str, module: nn.Module, output: Any) -> None:
        """After a module's forward. Reduce the output here: it may be overwritten in place."""

    def on_function(
        self, forward: "ForwardPass", name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        """After a torch function."""

    def end_forward(self, forward: "ForwardPass") -> None:
        """After the forward pass that it asked to see."""

    def on_recording(self, recording: "Recording") -> None:
        """Once that pass has come to its last loss before an update. Replay it after backward."""

    def before_update(self, index: int, step: Step, norms: dict[str, float | None]) -> None:
        """When the gradients of optimizer ``index`` are complete and no guard has acted yet."""

    def after_update(self, index: int) -> None:
        """After that optimizer's step, unless it was skipped."""

    def end_sample(self) -> None:
        """After the window's last batch."""

    def settle(self) -> None:
        """Before the rules run or a sample is shown: do the sums that were put off."""

    def show(self, sample: Sample) -> None:
        """Add the latest measurements to what is logged and recorded."""

    def begin_validation_batch(self, batch: Any) -> None:
        """Before every validation batch."""

    def end_validation_batch(self, loss: Any) -> None:
        """After every validation batch, with what the step returned."""

    def end_validation(self, losses: dict[str, float]) -> None:
        """After every validation run, with the scalars that the user logged in it."""

    def end_epoch(self) -> None:
        """After every epoch."""

    def finish(self) -> None:
        """At the end of a fit that did not raise."""

    def close(self) -> None:
        """Remove every hook. May be called twice."""
