"""Lightning callbacks that name the cause of silent training bugs."""

import lazy_loader

from lightning_nndebug.integrations.lightning.any_callback import join_lightning
from lightning_nndebug.version import __version__ as __version__

# The names are listed in __init__.pyi, and load on first use so that the command starts quickly.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    join_lightning()  # LightningCLI tests a class for its base before it makes one.
    return _load(name)
