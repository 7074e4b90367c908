"""A callback class for whichever of Lightning's two import names the user has, or for neither."""

import sys
from typing import TYPE_CHECKING, Any

_PACKAGES = "lightning.pytorch.", "pytorch_lightning."


class _Detachable:
    """Python cannot change the bases of a class that comes straight from ``object``."""


if TYPE_CHECKING:
    from lightning.pytorch import Callback as AnyCallback
else:

    class AnyCallback(_Detachable):
        """Derives from each ``Callback`` once it is imported, so that a plain loop imports none."""


def _join_lightning() -> None:
    for package in _PACKAGES:
        base = getattr(sys.modules.get(f"{package}callbacks.callback"), "Callback", None)
        if base is not None and not issubclass(AnyCallback, base):
            AnyCallback.__bases__ += (base,)


class _ImportListener:
    """Finds no module. A Trainer and LightningCLI test our classes before they call any of ours."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name.startswith(_PACKAGES):  # Lightning imports many of these after its ``Callback``.
            _join_lightning()


_join_lightning()
sys.meta_path.insert(0, _ImportListener())
