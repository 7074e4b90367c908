"""The private names of transformers' Trainer, and the way from a callback to that Trainer."""

import inspect
from typing import Any

from lightning_nndebug.backends.select import is_named

OLDEST_RELEASE = "5.3"
# Takes ``resume_from_checkpoint`` by keyword. No hook tells of an exception, which passes here.
RUN_EPOCH = "_run_epoch"
# Comes before the best checkpoint is loaded, and before the trackers end their runs.
FINALIZE = "_finalize_training"
# The last call in ``training_step`` before the forward pass, and after ``model.train()``.
PREPARE_INPUTS = "_prepare_inputs"


def is_supported(trainer_class: type) -> bool:
    return all(hasattr(trainer_class, name) for name in (RUN_EPOCH, FINALIZE, PREPARE_INPUTS))


def calling_trainer(callback: object) -> Any:
    """The Trainer that is calling this callback, or None. A hook is given only its parts."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if is_named(owner, "Trainer") and any(each is callback for each in callbacks_of(owner)):
            return owner
    return None


def callbacks_of(trainer: Any) -> list[Any]:
    return getattr(getattr(trainer, "callback_handler", None), "callbacks", [])


def output_dir(trainer: Any) -> str:
    """Where the checkpoints go. In a hyperparameter search, each trial has a folder of its own."""
    return trainer._get_output_dir(trainer._trial)


def batch_size(trainer: Any) -> int:
    """Of one process. ``auto_find_batch_size`` lowers it."""
    return trainer._train_batch_size
