"""Stands around a Trainer's epochs and evaluations, on behalf of all of our callbacks."""

import gc
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from weakref import ref

from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.private import unwrap_module
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.events import Load, Save, Stage
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.stored_state import load, save
from lightning_nndebug.errors import describe
from lightning_nndebug.finding import Finding, Findings, Notice, Summary
from lightning_nndebug.integrations.outputs import console_only
from lightning_nndebug.integrations.patch import LastingPatch, Patch
from lightning_nndebug.integrations.transformers import checkpoints, private
from lightning_nndebug.integrations.transformers.evaluation import EvaluationPass, stage_of
from lightning_nndebug.integrations.transformers.fit import TransformersFit
from lightning_nndebug.integrations.transformers.steps import TransformersSteps
from lightning_nndebug.integrations.transformers.trackers import loggers_and_writers, tracked_runs

_ATTRIBUTE = "_nndebug_driver"
_LARGE_MODEL = 10**6  # For a smaller one, its memory is not worth a collection's time.
_OWN_LOOP = "the Trainer has a training loop of its own, or had no epoch left"


class TransformersDriver:
    """One for each Trainer, which holds it. A copy or a pickle of the Trainer has none.

    Args:
        checks_of: Gives the checks among a Trainer's callbacks, which may change between fits.

    Attributes:
        summary: Of the latest fit.
        evaluated: What ``evaluate`` and ``predict`` have found since, by rule and place.
    """

    # These three are set by the time that the boundary lets a call through to them.
    _monitor: Monitor
    _fit: TransformersFit
    _steps: TransformersSteps

    def __init__(self, trainer: Any, checks_of: Callable[[list[Any]], Sequence[Check]]) -> None:
        self.summary: Summary | None = None
        self.evaluated: dict[tuple[str, str | None], Finding] = {}
        self._owner, self._checks_of = ref(trainer), checks_of
        self._outliving: list[Fact] = []
        self._let_go()
        vars(trainer)[_ATTRIBUTE] = self
        LastingPatch(trainer, private.RUN_EPOCH, self._run_epoch)
        LastingPatch(trainer, private.FINALIZE, self._finalize)
        LastingPatch(trainer, "evaluation_loop", self._evaluation_loop)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _let_go(self) -> None:
        self.boundary = Boundary([], RULES, list, is_on=False)
        for name in ("_monitor", "_fit", "_steps"):
            vars(self).pop(name, None)

    @property
    def _trainer(self) -> Any:
        return self._owner()

    @property
    def is_watching(self) -> bool:
        """Whether it has checks, or had them in the latest fit."""
        return self.summary is not None or bool(self._checks())

    @property
    def findings(self) -> Findings:
        of_fit = self.summary.findings if self.summary else []
        return Findings([*of_fit, *self.evaluated.values(), *self.boundary.findings])

    def _checks(self) -> Sequence[Check]:
        return self._checks_of(private.callbacks_of(self._trainer))

    def _open(self, checks: Sequence[Check]) -> Boundary:
        console = partial(console_only, self._trainer.is_world_process_zero())
        return Boundary(checks, RULES, console, is_on=bool(checks))

    def begin_training(self) -> None:
        """The fit opens with its first epoch, when the other callbacks have had their turn."""
        self._finish(RuntimeError("an exception between two epochs"))
        self.summary, self.evaluated, self._outliving = None, {}, []

    def _run_epoch(self, run_epoch: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            is_first = not self.boundary.has_begun
            if is_first:
                self.boundary = self._open(checks := self._checks())
                self._build(checks, kwargs.get("resume_from_checkpoint"))
            self.boundary.run(lambda: self._steps.begin_epoch(is_first))
            result = run_epoch(*args, **kwargs)
            self._end_epoch()
        except BaseException as error:
            self._finish(error)
            raise
        return result

    @contained
    def _build(self, checks: Sequence[Check], checkpoint: str | None) -> None:
        trainer = self._trainer
        build = partial(TransformersFit, trainer)
        fit = self._fit = self.boundary.begin_together(build, trainer.args.world_size)
        sinks = []
        if trainer.is_world_process_zero():
            from lightning_nndebug.output.sinks import standard_sinks  # Keeps our import quick.

            outputs = *loggers_and_writers(trainer), tracked_runs(trainer)
            sinks = standard_sinks(fit.folder, checks, fit.settings(), *outputs)
        self._monitor = self.boundary.monitor = Monitor(fit, checks, RULES, sinks)
        self._steps = TransformersSteps(self.boundary, self._monitor, trainer)
        if checkpoint is not None:
            self._load(Path(checkpoint))

    def _load(self, folder: Path) -> None:
        try:
            state = checkpoints.read_state(folder)
        except (OSError, ValueError) as error:  # That must not cost the guards.
            state = {}
            note = f"Our state in {folder} could not be read ({describe(error)})."
            self._monitor.reporter.notes.append(Notice(note))
        # Each rank loads the same, or the guards' baselines would part. Not all may see the file.
        load(self._monitor, Load(str(folder), self._fit.backend.all_gather(state)[0]))

    @contained
    def end_step(self) -> None:
        self._steps.end_window()

    @contained
    def _end_epoch(self) -> None:
        self._monitor.updates.pause()
        self._monitor.end_epoch()

    @contained
    def save(self) -> None:
        """Once the Trainer has written a checkpoint."""
        trainer, args = self._trainer, self._trainer.args
        folder = Path(private.output_dir(trainer), f"checkpoint-{trainer.state.global_step}")
        # In Lightning's words, which are those that the probes know.
        held: dict[str, Any] = {} if args.save_only_model else {"optimizer_states": None}
        if args.should_save:
            held["state_dict"] = checkpoints.stored_tensors(folder, self._fit)
        state = save(self._monitor, Save(held))
        try:
            if args.should_save:
                checkpoints.write_state(folder, state)
        except OSError as error:
            note = f"Our state could not be added to a checkpoint ({error.strerror})."
            self._monitor.reporter.notes.append(Notice(note))

    def _evaluation_loop(self, loop: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(loop, loader, *args, **kwargs)
        stage = stage_of(kwargs.get("description"), kwargs.get("metric_key_prefix", "eval"))
        self.boundary.run(lambda: self._monitor.updates.pause())
        if stage is None:
            return run()
        if not self.boundary.has_begun:
            output = self._evaluate_alone(stage, run, loader)
            self._free_cycles()
            return output
        output, logged = self._evaluate(self.boundary, stage, run, loader)
        self.boundary.run(lambda: self._fit.evaluated.update(logged))
        return output

    def _evaluate(
        self, boundary: Boundary, stage: Stage, run: Callable[[], Any], loader: Any
    ) -> tuple[Any, dict[str, float]]:
        if boundary.monitor is None or not boundary.is_on:
            return run(), {}
        events = EvaluationPass(boundary, boundary.monitor, stage)
        with closing(Patch(self._trainer, "prediction_step", events.prediction_step)):
            output = run()
        return output, events.end(loader, output.metrics) or {}

    def _evaluate_alone(self, stage: Stage, run: Callable[[], Any], loader: Any) -> Any:
        """Outside a fit: only the rules that need no training, on each rank by itself."""
        checks = self._checks()
        is_wanted = any(r.works == "without training" for check in checks for r in check.rules)
        if not is_wanted:
            return run()
        boundary, failure = self._open(checks), None
        try:
            boundary.run(self._build_for_evaluation, boundary, checks)
            return self._evaluate(boundary, stage, run, loader)[0]
        except BaseException as error:
            failure = error
            raise
        finally:
            found = boundary.finish(failure).findings
            self.evaluated |= {(finding.rule, finding.where): finding for finding in found}

    def _build_for_evaluation(self, boundary: Boundary, checks: Sequence[Check]) -> None:
        trainer = self._trainer
        fit = Fit(unwrap_module(trainer.model), [])
        fit.trains, fit.evaluates, fit.run.step = False, True, trainer.state.global_step
        for fact in self._outliving:
            fit.facts.put(fact)
        sinks = console_only(trainer.is_world_process_zero(), summarises=False)
        boundary.monitor = Monitor(fit, checks, RULES, sinks)

    def _finalize(self, finalize: Any, *args: Any, **kwargs: Any) -> Any:
        self._finish()
        self._free_cycles()
        return finalize(*args, **kwargs)

    def _free_cycles(self) -> None:
        """A monitor's would keep the model beyond ``del trainer``, which frees it without us."""
        sizes = (p.numel() for p in self._trainer.model.parameters() if not is_lazy(p))
        if sum(sizes) > _LARGE_MODEL:
            gc.collect()

    def end_training(self) -> None:
        """Says so if no epoch came by, since silence would pass for a healthy fit."""
        self._finish()
        if self.summary is None:
            self.boundary = self._open(checks := self._checks())
            self.boundary.run(self._build_unchecked, checks)
            self._finish()

    def _build_unchecked(self, checks: Sequence[Check]) -> None:
        sinks = console_only(self._trainer.is_world_process_zero())
        monitor = self.boundary.monitor = Monitor(Fit(self._trainer.model, []), [], RULES, sinks)
        for check in checks:
            monitor.diagnosis.add(check.rules, check.thresholds)
        monitor.diagnosis.switch_off(monitor.diagnosis.in_force(), _OWN_LOOP)
        monitor.reporter.notes.append(Notice(f"Nothing was checked: {_OWN_LOOP}."))

    def _finish(self, error: BaseException | None = None) -> None:
        boundary = self.boundary
        if boundary.has_begun:
            try:
                boundary.finish(error)
            finally:
                self.summary = boundary.summary
                self._outliving = boundary.monitor.facts.outliving() if boundary.monitor else []
                self._let_go()


def driver_of(trainer: Any) -> TransformersDriver | None:
    return vars(trainer).get(_ATTRIBUTE)
