"""What Lightning calls for every Trainer that it builds. Off, it must import nothing more."""

import os

from lightning_nndebug.integrations.lightning.any_callback import join_lightning

_OFF = ("", "0", "false", "off", "no")
_ON = ("1", "true", "on", "yes")


def switch_on() -> None:
    """For this process and those that it starts. A file that ``NNDEBUG`` names stays in force."""
    setting = os.environ.get("NNDEBUG", "").strip()
    is_word = setting.lower() in (*_OFF, *_ON)
    os.environ["NNDEBUG"] = "1" if is_word else setting


def callbacks_from_environment() -> list[object]:
    """The default suite for ``NNDEBUG=1``, a configured one for ``NNDEBUG=path.yaml``."""
    join_lightning()  # Our callbacks may have been made before Lightning was imported.
    setting = os.environ.get("NNDEBUG", "").strip()
    if setting.lower() in _OFF:
        return []

    from lightning_nndebug.callbacks.base import FromEnvironment
    from lightning_nndebug.callbacks.suite import default_callbacks
    from lightning_nndebug.config import read_config

    is_on = setting.lower() in _ON
    return [FromEnvironment(default_callbacks() if is_on else read_config(setting))]
