"""The Trainer's ``report_to``, as loggers and TensorBoard writers."""

import copy
import sys
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

from lightning_nndebug.backends.select import is_named
from lightning_nndebug.integrations.transformers import private

# By a tracker's callback: its client, which that has imported, and the way from there to the run.
_RUNS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "WandbCallback": ("wandb", attrgetter("run")),
    "MLflowCallback": ("mlflow", methodcaller("active_run")),
    "CometCallback": ("comet_ml", methodcaller("get_running_experiment")),
}


def _run_of(kind: str) -> Any:
    client, find_run = _RUNS[kind]
    return find_run(sys.modules[client]) if client in sys.modules else None


class _Reporting:
    """Calls one tracker's callback. ``Trainer.log`` would also print, and add to the history."""

    def __init__(self, trainer: Any, callback: Any) -> None:
        self._trainer, self._callback = trainer, callback

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        """At the Trainer's own step, so that the tracker's one axis never runs backwards."""
        trainer = self._trainer
        if is_named(self._callback, "WandbCallback"):  # It would put all of ours under train/.
            if (run := _run_of("WandbCallback")) is not None:
                run.log({**metrics, "train/global_step": trainer.state.global_step})
        else:
            given = trainer.args, trainer.state, copy.copy(trainer.control)
            self._callback.on_log(*given, model=trainer.model, logs=metrics)


def reporting_callbacks(trainer: Any) -> list[Any]:
    """Those of ``report_to``, and any of their kinds that the user has added. On any rank."""
    from transformers.integrations import INTEGRATION_TO_CALLBACK

    kinds = tuple(INTEGRATION_TO_CALLBACK.values())
    return [each for each in private.callbacks_of(trainer) if isinstance(each, kinds)]


def loggers_and_writers(trainer: Any) -> tuple[list[Any], list[tuple[Any, str]]]:
    """On rank 0, after every callback's ``on_train_begin``."""
    loggers, writers = [], []
    for callback in reporting_callbacks(trainer):
        writer = callback.tb_writer if is_named(callback, "TensorBoardCallback") else None
        if type(writer).__module__.startswith("torch."):
            writers.append((writer, ""))
        else:
            loggers.append(_Reporting(trainer, callback))
    return loggers, writers


def tracked_runs(trainer: Any) -> list[Any]:
    """Those that get the verdict and the report. None for a tracker that has opened no run."""
    callbacks = reporting_callbacks(trainer)
    return [_run_of(kind) for kind in _RUNS if any(is_named(each, kind) for each in callbacks)]
