"""Tells an error of the user's step from one of ours. Our probes run inside that step."""

from traceback import walk_tb

from lightning_nndebug.errors import Unavailable

_PACKAGE = __name__.partition(".")[0]
# These call the user's code, or do on its behalf what a fit would: backward and the update.
_RUNNERS = {
    f"{_PACKAGE}.{name}"
    for name in ("backends.sandbox", "loops.trainer_sandbox", "loops.first_batch")
}
# These hand on a call that someone else made.
_RELAYS = ("__torch_function__", "__torch_dispatch__")


def is_ours(error: BaseException) -> bool:
    """Whether the last of our frames that it passed through was doing work of our own."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    modules = [f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name not in _RELAYS]
    ours = [module for module in modules if module.partition(".")[0] == _PACKAGE]
    if ours and ours[-1] not in _RUNNERS:
        return True
    # The step may have caught ours, and raised one of its own from it.
    return error.__cause__ is not None and is_ours(error.__cause__)


def raise_if_only_the_copy_fails(error: BaseException) -> None:
    """A step that asks the Trainer for something that a copy is denied runs well in a fit."""
    if isinstance(error, AttributeError) and "not available to a copy" in str(error):
        raise Unavailable(str(error)) from error
