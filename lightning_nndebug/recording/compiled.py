"""Takes our hooks away while compiled code runs, whoever compiled it and when.

Dynamo would trace them, and compile again once they are gone. ``flex_attention`` and
``torch.cond`` compile themselves, and a step may compile a function on its first use, so no look
at the model beforehand can tell.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lightning_nndebug.backends import private
from lightning_nndebug.recording.patches import SharedPatch


@dataclass(eq=False)
class _Listener:
    """``entry`` is the frame that went into compiled code, while that has not returned."""

    leave: Callable[[], None]
    come_back: Callable[[], None]
    thread: int
    entry: FrameType | None = None


def _switch(callback: Any) -> Any:
    """A compiled function calls this with its compiler on entry, and once more when it returns."""
    # Cached in C, so that no frame of Python runs before dynamo is off.
    _, original, plain = private.frame_switch()
    prior = plain(None)  # First, or the calls below would be compiled.
    frame = sys._getframe(1)
    for listener in reversed(_SWITCH.users):
        if listener.entry is None and callback is not None:
            if listener.thread == threading.get_ident():
                listener.entry = frame
                listener.leave()
        elif listener.entry is frame:
            listener.entry = None
            listener.come_back()
    original(callback)
    return prior


_SWITCH = SharedPatch[_Listener](_switch)
_NO_HOOKS = SharedPatch[None](bool)  # Which returns False.


def stepping_aside(
    leave: Callable[[], None], come_back: Callable[[], None]
) -> AbstractContextManager[None]:
    """Call ``leave`` before this thread enters compiled code, and ``come_back`` after it."""
    private.never_compile(_switch)
    place, *_ = private.frame_switch()
    return _SWITCH.held(_Listener(leave, come_back, threading.get_ident()), *place)


def unannounced_hooks() -> AbstractContextManager[None]:
    """Enter before adding global module hooks. A compiled module warns of any that it sees."""
    has_hooks = getattr(*private.GLOBAL_HOOK_TEST, None)
    if has_hooks is None or has_hooks():
        return nullcontext()
    return _NO_HOOKS.held(None, *private.GLOBAL_HOOK_TEST)
