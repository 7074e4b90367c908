"""A file that grows line by line, on a disk or in an object store."""

from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic

from lightning_nndebug.storage.location import Location, Url

UPLOAD_PAUSE_SECONDS = 30.0
# However large the file or slow the store, uploading takes no more of the fit's time than this.
_LARGEST_SHARE_OF_TIME = 0.01


class _OnDisk:
    """Unbuffered, so that a kill loses at most the last line."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)

    def append(self, line: bytes, is_urgent: bool) -> None:
        while line:  # A disk that fills up takes a part, and raises only on the rest.
            line = line[self._file.write(line) :]

    def close(self) -> None:
        self._file.close()


class _Uploaded:
    """An object store cannot append, so the whole file is sent again from time to time."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._content = bytearray()
        self._due = -inf

    def append(self, line: bytes, is_urgent: bool) -> None:
        self._content += line
        began = monotonic()
        if is_urgent or began >= self._due:
            with suppress(OSError):  # The next upload makes up for it.
                self._url.write_bytes(bytes(self._content))
            took = monotonic() - began
            self._due = began + max(UPLOAD_PAUSE_SECONDS, took / _LARGEST_SHARE_OF_TIME)

    def close(self) -> None:
        self._url.write_bytes(bytes(self._content))


GrowingFile = _OnDisk | _Uploaded


def open_growing(file: Location) -> GrowingFile:
    return _Uploaded(file) if isinstance(file, Url) else _OnDisk(file)
