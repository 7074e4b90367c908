"""Where in the user's code an operation was called."""

import dis
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")
_FRAMEWORKS = ("torch", "lightning_nndebug", *_LIGHTNING)
_UNKNOWN = "an unknown line"
_replayed: ContextVar[str | None] = ContextVar("replayed_line", default=None)


class Site(NamedTuple):
    """One instruction of the user's."""

    code: CodeType
    offset: int


class Caller(NamedTuple):
    """The code that made the running call.

    Attributes:
        line: The innermost caller outside torch, Lightning and this package, as ``file.py:12``.
        depends_on_mode: Whether the innermost module's own code branches on ``training``.
        only_logs: Whether the call is Lightning's or a metric's, which decide nothing in a step.
    """

    line: str
    depends_on_mode: bool
    only_logs: bool
    site: Site | None


@lru_cache(maxsize=4096)
def _package(module: str) -> tuple[str, bool]:
    package = module.partition(".")[0]
    # The demos that a framework ships stand for a user's code.
    return package, package not in _FRAMEWORKS or ".demo" in module


def _frames() -> Iterator[tuple[FrameType, tuple[str, bool]]]:
    """From the inside out: each frame, its package, and whether it is the user's."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame, _package(frame.f_globals.get("__name__", ""))
        frame = frame.f_back


@lru_cache(maxsize=4096)
def _spelt(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"


def _line(frame: FrameType) -> str:
    return _spelt(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(maxsize=4096)
def _branches_on_mode(code: CodeType) -> bool:
    skipped = "TO_BOOL", "COPY", "EXTENDED_ARG"
    pairs = pairwise(step for step in dis.get_instructions(code) if step.opname not in skipped)
    return any(load.argval == "training" and "_IF_" in jump.opname for load, jump in pairs)


def caller() -> Caller:
    line, depends_on_mode, only_logs, site = None, False, False, None
    for frame, (package, is_users) in _frames():
        if is_users:
            only_logs |= line is None and package == "torchmetrics"
            if line is None:
                line, site = _line(frame), Site(frame.f_code, frame.f_lasti)
            if "training" in frame.f_code.co_names:  # First, since hashing code is slow.
                depends_on_mode |= _branches_on_mode(frame.f_code)
        elif line is None:
            only_logs |= package in _LIGHTNING
        elif package in _LIGHTNING or frame.f_code.co_name == "_call_impl":
            break
    return Caller(line or _UNKNOWN, depends_on_mode, only_logs, site)


def clipping_limit() -> float | None:
    """That of torch's clipping of gradients, if the running call is a part of it."""
    for frame, (_, is_users) in _frames():
        if is_users:
            break
        if frame.f_code.co_name in ("clip_grad_norm_", "clip_grad_value_"):
            return float(
                frame.f_locals["max_norm" if "norm" in frame.f_code.co_name else "clip_value"]
            )
    return None


def calling_line() -> str:
    """The line of the running call, or of the recorded one that is being replayed."""
    users = (frame for frame, (_, is_users) in _frames() if is_users)
    return _replayed.get() or next(map(_line, users), _UNKNOWN)


def at_replayed_line(line: str, work: Callable[..., None], *args: Any) -> None:
    token = _replayed.set(line)
    try:
        work(*args)
    finally:
        _replayed.reset(token)


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


@lru_cache(maxsize=4096)
def _call_at(file: str, line: int) -> CodeType:
    return _call.__code__.replace(co_filename=file, co_firstlineno=max(line - 1, 0))


def as_caller() -> Callable[[Any, Any, dict[str, Any]], Any]:
    """For a function mode: makes a call as if from the line that made it.

    A warning of torch's is filed under its caller's module and line, and users filter by those.
    """
    frame = sys._getframe(2)
    if frame.f_code.co_name == "handle_torch_function":  # Which a Python function has called.
        frame = sys._getframe(4)
    return FunctionType(_call_at(frame.f_code.co_filename, frame.f_lineno or 0), frame.f_globals)
