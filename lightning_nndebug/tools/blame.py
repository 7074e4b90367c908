"""Tells an error of the user's step from one of ours. Our probes run inside that step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import CodeType
from typing import TypeVar

from lightning_nndebug.errors import NNDebugError, Unavailable, describe
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from lightning_nndebug.integrations.lightning.sandbox import DeniedToACopy, TrainerSandbox
from lightning_nndebug.recording.custom_functions import RELAYS
from lightning_nndebug.recording.recorder import Recorder
from lightning_nndebug.recording.screen import Shield
from lightning_nndebug.sandbox.run import Sandbox

F = TypeVar("F", bound=Callable[..., object])
_PACKAGE = __name__.partition(".")[0]
# These call the user's code, or do on its behalf what a fit would: backward and the update.
_RUNNING_MODULES = {each.__module__ for each in (Sandbox, TrainerSandbox, on_first_batch)}
_RUNNERS: set[CodeType] = set()
# These hand on a call that someone else made.
_MODE_METHODS = "__torch_function__", "__torch_dispatch__"
_RELAYS = {function.__code__ for function in (Recorder.run, Shield.call, *RELAYS)}


def runs_users_code(function: F) -> F:
    """Marks a function of a tool, so that what is raised below it counts as the user's."""
    _RUNNERS.add(function.__code__)
    return function


def is_ours(error: BaseException) -> bool:
    """Whether the last of our frames that it passed through was doing work of our own."""
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module in _RUNNING_MODULES or code in _RUNNERS:
            break
        is_relay = code in _RELAYS or code.co_name in _MODE_METHODS
        if module.partition(".")[0] == _PACKAGE and not is_relay:
            return True
    # The step may have caught ours, and raised one of its own from it.
    return error.__cause__ is not None and is_ours(error.__cause__)


def raise_unless_theirs(error: Exception, tool: str) -> None:
    """Returns only for an error that the user's step would raise in a fit as well."""
    if isinstance(error, Unavailable | NNDebugError):
        raise error
    if isinstance(error, DeniedToACopy):
        raise Unavailable(str(error)) from error
    if is_ours(error):
        raise NNDebugError(
            f"{tool}() failed through a fault of its own, not of the model: {describe(error)}"
        ) from error


@contextmanager
def owning_up(tool: str) -> Iterator[None]:
    """Lets the step's own errors through, and names any other as the tool's."""
    try:
        yield
    except Exception as error:
        raise_unless_theirs(error, tool)
        raise
