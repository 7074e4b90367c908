"""Tells an error of the user's step from one of ours. Our probes run inside that step."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import FrameType

from lightning_nndebug.errors import NNDebugError, Unavailable, describe

_PACKAGE = __name__.partition(".")[0]
# These call the user's code, or do on its behalf what a fit would: backward and the update.
_RUNNERS = {
    *("sandbox.run", "integrations.lightning.sandbox", "integrations.lightning.first_batch"),
    *("tools.gradcheck.repeat", "tools.gradcheck.differences.differentiate"),
}
# These hand on a call that someone else made.
_RELAYS = {
    *("__torch_function__", "__torch_dispatch__", "recording.recorder.run"),
    *(f"recording.custom_functions.{name}" for name in ("_apply", "_record", "_inline")),
}


def _names(frame: FrameType) -> set[str]:
    """The ways in which the tables above may name a frame. Empty for one that is not ours."""
    package, _, module = frame.f_globals.get("__name__", "").partition(".")
    function = frame.f_code.co_name
    return {module, function, f"{module}.{function}"} if package == _PACKAGE else set()


def is_ours(error: BaseException) -> bool:
    """Whether the last of our frames that it passed through was doing work of our own."""
    frames = [_names(frame) for frame, _ in walk_tb(error.__traceback__)]
    ours = [names for names in frames if names and names.isdisjoint(_RELAYS)]
    if ours and ours[-1].isdisjoint(_RUNNERS):
        return True
    # The step may have caught ours, and raised one of its own from it.
    return error.__cause__ is not None and is_ours(error.__cause__)


def raise_unless_theirs(error: Exception, tool: str) -> None:
    """Returns only for an error that the user's step would raise in a fit as well."""
    if isinstance(error, Unavailable | NNDebugError):
        raise error
    if isinstance(error, AttributeError) and "not available to a copy" in str(error):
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
