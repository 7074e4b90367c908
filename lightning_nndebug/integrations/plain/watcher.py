"""Turns what a hand-written loop does into the monitor's events."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.backends.private import unobserved
from lightning_nndebug.core.boundary import Boundary, contained
from lightning_nndebug.core.events import Batch, Evaluation, EvaluationBatch, Load, Save
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.stored_state import EMPTY_STATE, load, save
from lightning_nndebug.core.undo.window import Window
from lightning_nndebug.finding import Findings, Summary
from lightning_nndebug.integrations.plain.audit import LoopCheck
from lightning_nndebug.integrations.plain.fit import LoopFit
from lightning_nndebug.integrations.plain.steps import Steps

T = TypeVar("T")


class _Batches(Generic[T]):
    """A loader with a watched iterator. Keeps its length and attributes, such as ``sampler``."""

    def __init__(self, loader: Any, iterate: Callable[[Iterable[T]], Iterator[T]]) -> None:
        self._loader, self._iterate = loader, iterate

    def __iter__(self) -> Iterator[T]:
        return self._iterate(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)


class _TrainingPass(ForwardPass):
    """Looks away from an evaluation that the loop runs in the middle of a batch."""

    def is_live(self) -> bool:
        if not torch.is_grad_enabled():
            root = self.names.root
            parts = root.values() if type(root) is nn.ModuleDict else [root]
            if not any(part.training for part in parts):
                return False
        return super().is_live()


class Watcher:
    """What ``watch`` returns. It watches from then until ``close`` or the end of ``with``.

    Attributes:
        step: The optimizer steps so far, skipped ones included: the x axis of what is logged.
    """

    def __init__(self, boundary: Boundary) -> None:
        self.step = 0
        self._skipped = False
        self._unjudged: Window | None = None
        self.boundary = boundary
        self.close_outputs: Callable[[], None] = lambda: None
        self._is_given_batches = self._has_loader = False
        self._batches_in_pass = 0
        self._evaluating: EvaluationBatch | None = None
        self._waiting: RemovableHandle | None = None
        self._closing_state: dict[str, Any] | None = None
        boundary.undo.callback(self._stop_waiting)

    def start(self, fit: LoopFit, monitor: Monitor, audit: LoopCheck) -> None:
        """Until this is done, the boundary lets nothing through."""
        self._fit, self._monitor = fit, monitor
        steps = Steps(self.boundary, monitor, audit, self._begin_step, self._end_step)
        self._accumulation = steps.accumulation
        monitor.sampler.forward_kind = _TrainingPass
        # Compiled code would take in a hook that waits for a forward pass.
        self._is_compiled = fit.is_compiled()
        self._wait_for_forward()

    @property
    def skipped(self) -> bool:
        """Whether a guard skipped the latest optimizer step. Waits, if the device decided that."""
        if self.boundary.monitor is not None and self.summary is None:
            self.boundary.monitor.updates.on_device.fusing_helps = False
        if self._unjudged is None:
            return self._skipped
        self.boundary.run(self._monitor.meter.catch_up)
        return self._unjudged.is_skipped

    @property
    def findings(self) -> Findings:
        """What has been found so far, root cause first."""
        return self.boundary.findings

    @property
    def summary(self) -> Summary | None:
        """Once closed: the findings, and what was and was not checked."""
        return self.boundary.summary

    def batches(self, loader: Iterable[T]) -> Iterable[T]:
        """Wrap the training loader. One pass over it is an epoch."""
        self._require_open()
        self._expect_batches()
        return _Batches(loader, self._iterate)

    def batch(self, batch: T) -> T:
        """In a loop without a loader: call this with each batch, before its forward pass."""
        self._require_open()
        self._take_batch(batch)
        return batch

    @contained
    def _take_batch(self, batch: Any) -> None:
        if torch.is_grad_enabled() and not (self._evaluating or self._fit.runs_a_copy):
            self._expect_batches()
            self._next_batch(batch, is_given=True)

    def validation(self, loader: Iterable[T]) -> Iterable[T]:
        """Wrap a validation loader. ``loss`` then takes the validation loss."""
        return _Batches(loader, self._validate)

    @torch.compiler.disable
    def loss(self, loss: Tensor) -> Tensor:
        """Call this with each loss before backward, and before any scaling. Returns the loss."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"watcher.loss() takes the loss tensor, got {type(loss).__name__}.")
        if self._evaluating is not None:
            self._evaluating.outputs = loss
        elif loss.requires_grad:
            self._require_open()
            self._take_loss(loss)
        return loss

    @contained
    def _take_loss(self, loss: Tensor) -> None:
        if self._fit.runs_a_copy:
            return
        if not self._monitor.in_batch or len(self._monitor.updated) == len(self._fit.optimizers):
            self._next_batch(None)
        with unobserved():
            self._accumulation.expect(loss)

    def state_dict(self) -> dict[str, Any]:
        """The step count and the guards' baselines, for a checkpoint."""
        monitor = self.boundary.monitor
        state = self._closing_state or self.boundary.run(save, monitor, Save()) or EMPTY_STATE
        return {**state, "step": self.step + bool(monitor and monitor.updated)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint. Call it before the first batch."""
        monitor = self.boundary.monitor
        if self.step or (monitor and monitor.in_batch):
            raise ValueError("Call watcher.load_state_dict() before the first batch.")
        self.step = state["step"]
        self.boundary.run(load, monitor, Load(state=state))

    def close(self, error: BaseException | None = None) -> Summary:
        """Remove every hook and write the summary. May be called twice."""
        boundary = self.boundary
        if boundary.summary is not None:
            return boundary.summary
        try:
            if error is None:
                boundary.run(self._end_batch)
        except BaseException as late:
            error = late
            raise
        finally:
            boundary.run(self._list_unchecked)
            self._closing_state = boundary.run(save, boundary.monitor, Save())
            try:
                summary = boundary.finish(error)
            finally:
                with suppress(OSError):  # The sinks that write there have said so.
                    self.close_outputs()
        return summary

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _require_open(self) -> None:
        if self.summary is not None:
            raise ValueError("This watcher is closed. Call watch() again.")

    def _iterate(self, loader: Iterable[T]) -> Iterator[T]:
        self._require_open()
        if not torch.is_grad_enabled():
            yield from self._validate(loader)
            return
        run = self.boundary.run
        run(self._begin_pass, loader)
        try:
            for index, batch in enumerate(loader):
                run(self._next_batch, batch, is_given=True, index=index)
                self._batches_in_pass = index + 1
                yield batch
                run(self._end_batch)
        except GeneratorExit:  # A `break`. The batch ends later, where a guard can raise.
            run(lambda: self._monitor.sampler.end_forward())
            raise
        run(self._end_epoch)

    def _begin_pass(self, loader: Iterable[T]) -> None:
        # A pass that was left early is an epoch too, but `next(iter(loader))` makes none.
        if self._batches_in_pass > 1:
            self._end_epoch()
        self._has_loader = True
        self._fit.read_loader(loader)

    def _end_epoch(self) -> None:
        self._batches_in_pass = 0
        self._end_batch()
        self._monitor.updates.pause()
        self._monitor.end_epoch()

    def _validate(self, loader: Iterable[T]) -> Iterator[T]:
        monitor, run = self.boundary.monitor, self.boundary.run
        if monitor is None:
            yield from loader
            return
        run(monitor.updates.pause)
        try:
            for index, data in enumerate(loader):
                batch = self._evaluating = EvaluationBatch(data, index)
                run(monitor.begin_evaluation_batch, batch)
                try:
                    yield data
                finally:
                    self._evaluating = None
                    run(monitor.end_evaluation_batch, batch)
        finally:
            run(monitor.end_evaluation, Evaluation())

    def _expect_batches(self) -> None:
        if not self._is_given_batches:
            self._is_given_batches = True
            self._stop_waiting()

    def _wait_for_forward(self) -> None:
        """When nobody hands in the batches, the model's next inputs stand for one."""
        if not (self._is_given_batches or self._waiting or self._is_compiled):
            self._waiting = register_module_forward_pre_hook(self._notice_forward)

    def _stop_waiting(self) -> None:
        if self._waiting is not None:
            self._waiting.remove()
            self._waiting = None

    def _notice_forward(self, module: nn.Module, args: Any) -> None:
        if not (torch.compiler.is_compiling() or self._evaluating):
            self._begin_with_forward(module, args)

    @contained
    def _begin_with_forward(self, module: nn.Module, args: Any) -> None:
        if self._waiting and torch.is_grad_enabled() and id(module) in self._fit.names.of_module:
            self._next_batch(args)
            if (forward := self._monitor.sampler.forward) is not None:
                forward.enter_module(module, args)  # Its call began before the hooks were there.

    def _next_batch(self, batch: Any, is_given: bool = False, index: int = 0) -> None:
        self._stop_waiting()
        self._end_batch()
        if not (self._has_loader or self._monitor.run.age):
            reason = "the loader did not come through watcher.batches()"
            self._monitor.diagnosis.do_without(Capability.LOADER, reason)
        self._evaluating, self._fit.has_batch = None, is_given
        self._monitor.begin_batch(Batch(batch, index), self.step)

    def _end_batch(self) -> None:
        if self._monitor.in_batch:
            ends_step = bool(self._monitor.updated)
            self.step += ends_step
            self._monitor.end_batch(ends_step)

    def _begin_step(self, index: int) -> None:
        self._evaluating = None  # The loop may keep a validation iterator open.
        if not self._monitor.in_batch or index in self._monitor.updated:
            self._next_batch(None)

    def _end_step(self, index: int, skipped: bool) -> None:
        monitor = self._monitor
        self._skipped, self._unjudged = skipped, monitor.window and monitor.window.unjudged
        if len(monitor.updated) == len(self._fit.optimizers):
            monitor.sampler.end_forward()
            monitor.undo()  # Now, since an evaluation or an average of the model may follow.
            if self._is_compiled and not self._is_given_batches:
                self._next_batch(None)
        self._wait_for_forward()

    def _list_unchecked(self) -> None:
        diagnosis = self._monitor.diagnosis
        if not self._accumulation.has_seen_backward:
            reason = "watcher.loss(loss) was not called before backward"
            diagnosis.do_without(Capability.LOSS, reason)
        if self._fit.hides_a_scheduler():
            diagnosis.do_without(Capability.SCHEDULER, "watch() was not given scheduler=")
