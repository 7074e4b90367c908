"""Where in the user's code an operation was called."""

import inspect
import os

_FRAMEWORKS = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_nndebug",
    "lightning_utilities",
)


def calling_line() -> str:
    """The innermost caller outside torch, Lightning and this package, as ``file.py:12``."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        # The demos that a framework ships stand for a user's code.
        if module.partition(".")[0] not in _FRAMEWORKS or ".demo" in module:
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
