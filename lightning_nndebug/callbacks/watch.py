"""``watch``: the callbacks' checks for a plain, Fabric or Accelerate loop."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.backends.roll_call import agree_to_begin
from lightning_nndebug.backends.select import is_named
from lightning_nndebug.callbacks.base import Bundle, DebugCallback, one_of_each, require_ours
from lightning_nndebug.callbacks.suite import default_callbacks
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.boundary import Boundary
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.integrations.outputs import console_only, open_outputs
from lightning_nndebug.integrations.plain.audit import LoopCheck, ScalerCheck
from lightning_nndebug.integrations.plain.fit import LoopFit, StepFunction
from lightning_nndebug.integrations.plain.steps import is_watched
from lightning_nndebug.integrations.plain.watcher import Watcher
from lightning_nndebug.output.sinks import standard_sinks
from lightning_nndebug.thresholds import listed, require_positive


def watch(
    model: nn.Module | Mapping[str, nn.Module],
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    scaler: torch.amp.GradScaler | None = None,
    scheduler: Any = None,
    step: StepFunction | None = None,
    callbacks: DebugCallback | Bundle | Sequence[DebugCallback | Bundle] | None = None,
    log_dir: str | Path | None = None,
    logger: Any = None,
    log_every_n_steps: int = 50,
) -> Watcher:
    """Run the callbacks' checks and guards in a loop without a Trainer.

    Call it after ``fabric.setup`` or ``accelerator.prepare``, on every rank. It follows
    ``optimizer.step`` and ``scaler.step``, so the loop need not say where a window ends.

    Args:
        model: The model, or a dict of them by name.
        optimizer: The optimizer, or a list of them.
        scaler: The loop's ``GradScaler``. That of Fabric or Accelerate is found.
        scheduler: The learning-rate scheduler, or a list of them.
        step: ``step(model, batch)`` returns the loss. It is only called with a copy of the
            model, for a step that was skipped, to find the origin of its NaN.
        callbacks: By default ``default_callbacks()``.
        log_dir: Where the TensorBoard file and ``nndebug/`` go. By default the logger's folder, or
            else a new ``lightning_logs/version_<n>``.
        logger: A ``SummaryWriter``, a Lightning logger or a list of them, in place of our own file.
        log_every_n_steps: Optimizer steps between writes; 0 for never.

    Example:
        >>> with watch(model, optimizer) as watcher:
        ...     for x, y in watcher.batches(loader):
        ...         watcher.loss(F.cross_entropy(model(x), y)).backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
    """
    chosen = default_callbacks() if callbacks is None else require_ours(listed(callbacks))
    if step is not None and not callable(step):
        raise TypeError(f"step must be a function of a model and a batch, got {step!r}.")
    if log_every_n_steps != 0:
        require_positive("log_every_n_steps", log_every_n_steps, whole=True)
    _require_loggers(listed(logger))
    checks: list[Check] = list(one_of_each(chosen))
    boundary = Boundary(checks, RULES, console_only)
    try:
        fit = LoopFit(model, listed(optimizer), scaler, listed(scheduler), step)
    except (TypeError, ValueError):  # It checks the other arguments.
        raise
    except Exception as error:
        boundary.fail(error)
        return Watcher(boundary)
    if any(map(is_watched, fit.optimizers)):
        raise ValueError("This optimizer is being watched already. Close that watcher first.")
    fit.log_every_n_steps = log_every_n_steps
    backend = boundary.backend = fit.backend
    if isinstance(backend, Distributed):
        backend.begin_roll_call(agree_to_begin(None, backend.group))
    kind = LoopCheck if backend.scaler is None else ScalerCheck
    checks.append(audit := kind(checks[0].thresholds if checks else None))
    watcher = Watcher(boundary)

    def start() -> None:
        loggers, writers, watcher.close_outputs = open_outputs(fit, log_dir, listed(logger))
        sinks = []
        if backend.rank == 0:
            sinks = standard_sinks(fit.folder, checks, fit.settings(), loggers, writers)
        boundary.monitor = Monitor(fit, checks, RULES, sinks)
        watcher.start(fit, boundary.monitor, audit)

    boundary.run(start)
    return watcher


def _require_loggers(loggers: list[Any]) -> None:
    for logger in loggers:
        if not (is_named(logger, "SummaryWriter") or hasattr(logger, "log_metrics")):
            kind = type(logger).__name__
            raise TypeError(f"logger must be a SummaryWriter or a Lightning logger, got {kind}.")
