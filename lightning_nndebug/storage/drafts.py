"""Writes files whole or not at all, and clears away what a killed process left half written."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lightning_nndebug.storage.location import Location, children

_PREFIX = ".draft-"


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """False if a live process holds the lock. The system lets go of it however a process ends."""
    is_free = True
    with ExitStack() as stack:
        if sys.platform != "win32":  # There, files that are being written cannot be deleted.
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # Some network file systems have no locks.
                is_free = not isinstance(error, BlockingIOError)
        yield is_free


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A hidden folder for its owner alone. What has not been moved out of it is deleted."""
    draft = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
    try:
        with _locked(draft):
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_whole(target: Location, write: Callable[[Location], object], drafts: Location) -> None:
    """Have ``write`` make the file in a draft under ``drafts``, and then move it into place."""
    if isinstance(target, Path) and isinstance(drafts, Path):
        with draft_in(drafts) as draft:
            write(draft / target.name)
            (draft / target.name).replace(target)
    else:  # An upload is whole or absent.
        write(target)


def remove_abandoned(folder: Location) -> None:
    """Delete the drafts that no live process is writing."""
    for draft in children(folder, _PREFIX):
        if isinstance(draft, Path):
            with suppress(OSError), _locked(draft) as is_free:
                if is_free:
                    shutil.rmtree(draft)
