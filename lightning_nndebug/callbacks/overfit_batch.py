"""OverfitBatchSanity."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.checks.preflight.doubt import DoubtProbe
from lightning_nndebug.checks.preflight.probes import CopyFit, FirstStepProbe
from lightning_nndebug.checks.preflight.rules import EXPERIMENTS
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.errors import NNDebugError, PreflightError, Unavailable
from lightning_nndebug.integrations.outputs import console_only
from lightning_nndebug.recording.tape import Recording
from lightning_nndebug.thresholds import Thresholds, require_choice

if TYPE_CHECKING:
    from lightning_nndebug.checks.preflight.run import PreflightResult


class OverfitBatchSanity(DebugCallback):
    """The pre-flight: can this model, loss and optimizer memorise one small, fixed batch?

    It records the real first step, and replays that before the first update, on copies of the
    weights and without dropout, weight decay or schedule. None of your code runs again. It also
    checks that every parameter trains, and that no sample or later position leaks into an output.
    A resumed fit skips it. In the default suite, the memorising waits until there is doubt whether
    the run learns.

    Reports ``cannot-overfit``, ``batch-mixing`` and ``future-leak``.

    Args:
        on_failure: ``"raise"`` stops at a definite failure; ``"warn"`` goes on.

    Attributes:
        result: The latest outcome. It is inconclusive if the memorising was not needed.

    Raises:
        PreflightError: On a definite failure, with the result attached.

    Example:
        >>> result = OverfitBatchSanity(on_failure="warn").run(model, loader)
        >>> result.passed, result.findings
    """

    rules = EXPERIMENTS

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        ignore: Iterable[str] = (),
        on_failure: Literal["raise", "warn"] = "raise",
    ) -> None:
        super().__init__(thresholds, None, ignore)
        require_choice("on_failure", on_failure, ("raise", "warn"))
        self.on_failure = on_failure
        self.result: PreflightResult | None = None

    def probes(self, fit: Fit) -> list[Probe]:
        return [FirstStepProbe(fit), DoubtProbe(fit)] if self.is_default else [FirstStepProbe(fit)]

    def reset(self, fit: Fit) -> None:
        self.result = None

    def after_first_backward(self, monitor: Monitor) -> None:
        # Keeps our import quick.
        from lightning_nndebug.checks.preflight.run import find_leaks, put_off, try_to_overfit

        def test(recording: Recording) -> None:
            self.result = try_to_overfit(monitor.fit, recording, self.thresholds, monitor.reporter)
            self._raise_on_failure(self.result)

        recording = monitor.sampler.probe(FirstStepProbe).take()
        if monitor.run.resumed:
            monitor.diagnosis.switch_off(self.rules, str(recording.failure))
            return
        if find_leaks(monitor.fit, recording) and self.is_default and self.on_failure == "warn":
            monitor.sampler.probe(DoubtProbe).put_off(recording, test)
            self.result = put_off(monitor.reporter)
        else:
            test(recording)

    def conclude(self, monitor: Monitor) -> list[str]:
        return [self.result.headline] if self.result and self.result.curve else []

    def run(
        self, model: Any, loader: Any = None, datamodule: Any = None, **trainer_kwargs: Any
    ) -> "PreflightResult":
        """Run the pre-flight by itself, which runs the training step once on a copy of the model.

        The model, the loader's order and the global random streams stay as they are.

        Args:
            trainer_kwargs: Settings of the fit to come, such as ``precision`` or ``accelerator``.
        """
        from lightning_nndebug.checks.preflight.run import (
            PreflightResult,
            find_leaks,
            try_to_overfit,
        )
        from lightning_nndebug.integrations.lightning.first_batch import on_first_batch

        def preflight(real: Fit, batch: Any) -> PreflightResult:
            try:
                fit = CopyFit(real, real.sandbox())
                recording = fit.record(batch)
            except Unavailable as error:
                return PreflightResult.unchecked(str(error))
            fit.run.ignore = self.ignore
            reporter = Reporter(fit.facts, RULES, console_only())
            reporter.diagnosis.add(self.rules, self.thresholds)
            find_leaks(fit, recording)
            return try_to_overfit(fit, recording, self.thresholds, reporter)

        try:
            self.result = on_first_batch(preflight, model, loader, datamodule, **trainer_kwargs)
        except NNDebugError as error:
            if not isinstance(error.__cause__, Unavailable):
                raise
            self.result = PreflightResult.unchecked(str(error.__cause__))
        self._raise_on_failure(self.result)
        return self.result

    def _raise_on_failure(self, result: "PreflightResult") -> None:
        if result.verdict == "fail" and result.findings and self.on_failure == "raise":
            raise PreflightError(f"{result}\nPass on_failure='warn' to go on regardless.", result)
