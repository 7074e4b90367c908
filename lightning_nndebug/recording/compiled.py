"""Takes our hooks away while compiled code runs, whoever compiled it and when.

Dynamo would trace them, and compile again once they are gone. ``flex_attention`` and
``torch.cond`` compile themselves, and a step may compile a function on its first use, so no look
at the model beforehand can tell.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

from torch.nn.modules import module as torch_module


@dataclass(eq=False)
class _Listener:
    """``entry`` is the frame that went into compiled code, while that has not returned."""

    leave: Callable[[], None]
    come_back: Callable[[], None]
    thread: int
    entry: FrameType | None = None


_listeners: list[_Listener] = []


@cache
def _dynamo() -> tuple[Any, Any, Any]:
    from torch._C._dynamo.eval_frame import set_eval_frame
    from torch._dynamo import eval_frame  # Slow, but every optimizer has imported it.

    eval_frame.skip_code(_switch.__code__)
    return eval_frame, eval_frame._maybe_set_eval_frame, set_eval_frame


_set_eval_frame: Any = None


def _switch(callback: Any) -> Any:
    """A compiled function calls this with its compiler on entry, and once more when it returns."""
    prior = _set_eval_frame(None)  # First, or the calls below would be compiled.
    frame = sys._getframe(1)
    for listener in reversed(_listeners):
        if listener.entry is None and callback is not None:
            if listener.thread == threading.get_ident():
                listener.entry = frame
                listener.leave()
        elif listener.entry is frame:
            listener.entry = None
            listener.come_back()
    _dynamo()[1](callback)
    return prior


@contextmanager
def stepping_aside(leave: Callable[[], None], come_back: Callable[[], None]) -> Iterator[None]:
    """Call ``leave`` before this thread enters compiled code, and ``come_back`` after it."""
    global _set_eval_frame
    eval_frame, original, _set_eval_frame = _dynamo()
    listener = _Listener(leave, come_back, threading.get_ident())
    _listeners.append(listener)
    eval_frame._maybe_set_eval_frame = _switch
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            eval_frame._maybe_set_eval_frame = original


@contextmanager
def unannounced_hooks() -> Iterator[None]:
    """Enter before adding global module hooks. A compiled module warns of any that it sees."""
    with ExitStack() as stack:
        has_hooks = getattr(torch_module, "_has_any_global_hook", None)
        if has_hooks is not None and not has_hooks() and has_hooks is not bool:
            stack.callback(setattr, torch_module, "_has_any_global_hook", has_hooks)
            vars(torch_module)["_has_any_global_hook"] = bool  # Which returns False.
        yield
