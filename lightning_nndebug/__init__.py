"""Lightning callbacks that name the cause of silent training bugs."""

import lazy_loader

__version__ = "0.1.0"

# The names are listed in __init__.pyi, and load on first use so that the command starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
