"""What skipping a step does not cover: NaN in buffers, and updates that go past the optimizers."""

from torch import nn

from lightning_nndebug.checks.non_finite.rules import BadStep, NonFinite
from lightning_nndebug.core.cadence import OPENING_STEPS
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.undo.rollback import Marks
from lightning_nndebug.names import some

UNSEEN_UPDATES = (
    "the weights are updated without a step of the fit's optimizers, so no step can be skipped"
)
_STRAY_UPDATES = "they are updated by something other than the fit's optimizers"


def review_buffers(monitor: Monitor, looks_for_nan: bool) -> None:
    """Say what was put back outside a skipped step, and what could not be."""
    assert monitor.window is not None
    run, nans, buffers = monitor.run, monitor.facts[NonFinite], monitor.window.buffers
    mended, buffers.mended = buffers.mended, []
    spoiled = buffers.spoiled() if looks_for_nan or mended else []
    bad = nans.first_bad_step
    if bad is None:
        # With no bad step to go by, any other buffer may hold NaN on purpose.
        spoiled = [name for name in spoiled if name.endswith(("running_mean", "running_var"))]
    elif looks_for_nan and (run.finished or bad.step == run.step):
        spoiled += buffers.spoiled_frozen_weights()
    if not (mended or spoiled):
        return
    bad = bad or BadStep(run.step, None, [], 0, evidence={"outcome": "no-update"})
    nans.first_bad_step = bad
    if mended and "outcome" in bad.evidence:
        bad.evidence.setdefault("buffers_put_back", mended)
    if spoiled:
        bad.evidence["buffers_spoiled"] = spoiled
    monitor.facts.touch(NonFinite)
    monitor.reporter.judge()


class Bypass:
    """Tells the user of weights that move without a step that the guard could skip.

    Attributes:
        is_total: Whether they moved before any optimizer of the fit had stepped.
    """

    def __init__(self, fit: Fit) -> None:
        self.is_total = False
        self._marks: Marks | None = Marks(list(fit.parameters.values()), fit.backend)
        self._strays: Marks | None = Marks(_in_no_optimizer(fit), fit.backend)

    def look(self, monitor: Monitor) -> None:
        fit, reporter = monitor.fit, monitor.reporter
        if self._marks is None or any(track.count for track in fit.run.tracks):
            self._marks = None
        elif self._marks.have_moved():
            self._marks, self.is_total = None, True
            fit.facts.unmeasured[NonFinite] = UNSEEN_UPDATES
            reporter.status(f"NonFiniteGuard cannot guard: {UNSEEN_UPDATES}")
        if self.is_total or fit.run.age > OPENING_STEPS:
            self._strays = None
        elif self._marks is None and self._strays is not None and self._strays.have_moved():
            self._strays = None
            # By an optimizer that the fit was not given. An average moves too, without a gradient.
            trained = [p for p in _in_no_optimizer(fit) if p.grad is not None]
            if names := [fit.names.of_parameter[id(parameter)] for parameter in trained]:
                text = f"NonFiniteGuard cannot guard {some(names)}: {_STRAY_UPDATES}"
                reporter.status(text)
                reporter.notes.append(f"{text}.")


def _in_no_optimizer(fit: Fit) -> list[nn.Parameter]:
    optimized = {id(parameter) for parameters in fit.optimized for parameter in parameters}
    return [parameter for parameter in fit.parameters.values() if id(parameter) not in optimized]
