"""A callback class for whichever of Lightning's two import names the user has, or for neither."""

import sys
from typing import TYPE_CHECKING, Any


class _Detachable:
    """Python cannot change the bases of a class that comes straight from ``object``."""


if TYPE_CHECKING:
    from lightning.pytorch import Callback as AnyCallback
else:

    class AnyCallback(_Detachable):
        def __new__(cls, *args: Any, **kwargs: Any) -> "AnyCallback":
            join_lightning()
            return super().__new__(cls)


def join_lightning() -> None:
    """Derive from each ``Callback`` that has been imported, so that a plain loop imports none."""
    for name in ("lightning.pytorch", "pytorch_lightning"):
        base = getattr(sys.modules.get(name), "Callback", None)
        if base is not None and not issubclass(AnyCallback, base):
            AnyCallback.__bases__ += (base,)


join_lightning()
