"""A place for files: a local path, or a URL that fsspec can reach."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Url:
    """The part of ``Path``'s interface that an object store can honour. There is no appending."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text.removesuffix('/')}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0])

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        filesystem, path = self._resolve()
        filesystem.invalidate_cache()  # Another fit may have written since the last listing.
        return getattr(filesystem, method)(path, *args, **kwargs)

    def _resolve(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs  # Slow to import, and most runs are local.

        try:
            return url_to_fs(self.text)
        except (ImportError, ValueError) as error:  # It names the package that the protocol needs.
            raise OSError(errno.EPROTONOSUPPORT, str(error)) from error

    def exists(self) -> bool:
        return self._call("exists")

    def is_dir(self) -> bool:
        return self._call("isdir")

    def iterdir(self) -> Iterator["Url"]:
        own = self._resolve()[1].rstrip("/")
        paths = (path.rstrip("/") for path in self._call("ls", detail=False))
        return (self / path.rpartition("/")[2] for path in paths if path != own)

    def mkdir(self, parents: Literal[True], exist_ok: Literal[True]) -> None:
        self._call("makedirs", exist_ok=True)

    def open(self, mode: Literal["rb"]) -> BytesIO:
        return BytesIO(self.read_bytes())

    def read_bytes(self) -> bytes:
        return self._call("cat_file")

    def write_bytes(self, data: bytes) -> None:
        self._call("pipe_file", data)

    def touch(self, exist_ok: Literal[False]) -> None:
        self._call("pipe_file", b"", mode="create")

    def rename(self, target: "Url | Path") -> None:
        filesystem, path = self._resolve()
        filesystem.mv(path, Url(str(target))._resolve()[1])

    def download(self, target: Path) -> None:
        self._call("get", str(target), recursive=True)

    def unlink(self) -> None:
        self._call("rm_file")


Location = Path | Url


def locate(place: str | os.PathLike[str] | Url) -> Location:
    if isinstance(place, Url):
        return place
    text = os.fspath(place).removeprefix("file://")
    return Url(text.removesuffix("/")) if "://" in text else Path(text).expanduser()


def children(folder: Location, prefix: str = "") -> list[Location]:
    """What the folder holds under names that start so. Nothing, if it cannot be listed."""
    try:
        return [child for child in folder.iterdir() if child.name.startswith(prefix)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def modified(file: Location) -> float:
    return file._call("modified").timestamp() if isinstance(file, Url) else file.stat().st_mtime
