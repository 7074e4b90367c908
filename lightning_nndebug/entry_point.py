"""What Lightning calls for every Trainer that it builds. Off, it must import nothing more."""

import os


def callbacks_from_environment() -> list[object]:
    """The default suite for ``NNDEBUG=1``, a configured one for ``NNDEBUG=path.yaml``."""
    setting = os.environ.get("NNDEBUG", "")
    if setting in ("", "0"):
        return []

    from lightning_nndebug.callbacks.base import FromEnvironment
    from lightning_nndebug.callbacks.suite import default_callbacks
    from lightning_nndebug.config import read_config

    return [FromEnvironment(default_callbacks() if setting == "1" else read_config(setting))]
