"""A callback class for whichever of Lightning's two import names the user has."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any


def _bases() -> tuple[type, ...]:
    # Importing the other name as well takes 0.1 s and redirects Lightning's log messages.
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    return tuple(import_module(name).Callback for name in names or ["lightning.pytorch"])


if TYPE_CHECKING:
    from lightning.pytorch import Callback

    AnyCallback = Callback
else:

    class AnyCallback(*_bases()):
        def __new__(cls, *args: Any, **kwargs: Any) -> "AnyCallback":
            """Catch up with a Lightning that was imported after this package."""
            missing = tuple(base for base in _bases() if not issubclass(AnyCallback, base))
            if missing:
                AnyCallback.__bases__ += missing
            return super().__new__(cls)
