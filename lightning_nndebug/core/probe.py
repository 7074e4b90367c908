"""The interface of a measurement. The monitor runs each kind once, however many rules read it."""

import sys
from collections.abc import Collection
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import nn

from lightning_nndebug.core.cadence import OPENING_STEPS, TRACED_STEPS
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch, Loss, Update
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.listeners import Stateful
from lightning_nndebug.core.sink import Sample
from lightning_nndebug.recording.tape import Recording

if TYPE_CHECKING:
    from lightning_nndebug.core.forward import ForwardPass


class Interest(NamedTuple):
    """What a probe wants to see of a forward pass.

    Attributes:
        modules: The names for which ``on_module`` is wanted; None for every module.
        functions: The names of the torch functions for which ``on_function`` is wanted.
        every_function: Whether it is wanted for all.
        lineage: Whether ``ForwardPass.lineage`` is wanted.
        recording: Whether ``on_recording`` is wanted.
        every_update: Whether also for what the step does after an update, up to the next.
        after: The model's last layer, if no function is wanted before that has returned.
    """

    modules: Collection[str] | None = ()
    functions: Collection[str] = ()
    every_function: bool = False
    lineage: bool = False
    recording: bool = False
    every_update: bool = False
    after: str | None = None


class Probe(Stateful):
    """Measures one subject, and writes what it finds to ``facts``.

    Except where a method says otherwise, it is called on sampled steps only.

    Attributes:
        makes: The facts that it writes, and that go unmeasured if it fails.
        reads: Other probes' facts that it cannot do without. Those probes run before it.
        reuses: Facts that only spare it work, if another probe is there to make them.
        wants_every_batch: While true, ``on_batch`` is called. It may only turn false.
        has_cadence: False if it takes part in the opening steps only.
        is_shown: Set to whether a callback wants it for its own sake, and so ``show`` is called.
    """

    makes: ClassVar[tuple[type[Fact], ...]] = ()
    reads: ClassVar[tuple[type[Fact], ...]] = ()
    reuses: ClassVar[tuple[type[Fact], ...]] = ()
    wants_every_batch = is_shown = False
    has_cadence = True

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self.run, self.facts = fit.run, fit.facts

    @property
    def in_opening(self) -> bool:
        return self.run.age < OPENING_STEPS

    def traces(self, has_reason: object = False) -> bool:
        """Whether to follow this step's calls."""
        return self.run.age < TRACED_STEPS or (self.in_opening and bool(has_reason))

    def begin_epoch(self, batch: Batch) -> None:
        """Before the first batch of every epoch."""

    def on_batch(self, batch: Batch) -> None:
        """Before every training batch."""

    def begin_sample(self, batch: Batch) -> None:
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

    def on_recording(self, recording: Recording) -> None:
        """Once that pass has come to its last loss before an update. Replay it after backward."""

    def on_loss(self, loss: Loss) -> None:
        """Before each backward."""

    def before_update(self, update: Update) -> None:
        """Before each optimizer's step."""

    def after_update(self, update: Update) -> None:
        """After that step, unless it was skipped."""

    def end_sample(self) -> None:
        """After the window's last batch."""

    def settle(self) -> None:
        """Before the rules run or a sample is shown: do the sums that were put off."""

    def show(self, sample: Sample) -> None:
        """Add the latest measurements to what is logged and recorded."""

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        """Before every batch of a sanity check, a validation or a test."""

    def evaluation_interest(self, batch: EvaluationBatch) -> Interest | None:
        """What to show this probe of that batch's step."""
        return None

    def on_evaluation_recording(self, recording: Recording) -> None:
        """After that step, if it asked for a recording and there is one. It may be replayed now."""

    def end_evaluation_forward(self, forward: "ForwardPass", batch: EvaluationBatch) -> None:
        """After the step that it asked to see."""

    def end_evaluation_batch(self, batch: EvaluationBatch) -> None:
        """After every batch of an evaluation, with its outputs."""

    def end_evaluation(self, evaluation: Evaluation) -> None:
        """After the last of them."""

    def end_epoch(self) -> None:
        """After every epoch."""

    def finish(self) -> None:
        """At the end of a loop that did not raise."""

    def close(self) -> None:
        """Remove every hook. May be called twice."""


class ReplayingProbe(Probe):
    """Holds a recording until backward is over and the weights are still the recorded ones."""

    _recording: Recording | None = None

    def use(self, recording: Recording, update: Update) -> None:
        raise NotImplementedError

    def on_recording(self, recording: Recording) -> None:
        self._recording = recording

    def before_update(self, update: Update) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            self.use(recording, update)

    def end_sample(self) -> None:
        self._recording = None

    def close(self) -> None:
        self._recording = None


def maker_of(kind: type[Fact]) -> type[Probe]:
    """The probe in ``probes.py`` beside the fact. Rules cannot name it, as they have no torch."""
    module = import_module(".probes", sys.modules[kind.__module__].__package__)
    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, Probe) and kind in value.makes:
            return value
    raise LookupError(f"no probe in {module.__name__} makes {kind.__name__}")
