"""A bad step on disk: a folder with ``capture.json`` and ``tensors.safetensors``."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from lightning_nndebug.core.undo.window import WindowBatch
from lightning_nndebug.errors import InputError, Unavailable, describe
from lightning_nndebug.forensics.encoding import Encoder, decode
from lightning_nndebug.forensics.tensor_files import read_tensors, write_tensors
from lightning_nndebug.storage.drafts import draft_in
from lightning_nndebug.storage.folders import new_folder
from lightning_nndebug.storage.location import Location, Url, locate

CAPTURE_VERSION = 1
MOST_BYTES = 2**31
_INDEX, _TENSORS = "capture.json", "tensors.safetensors"
# A capture that is too large gives up whole parts, the last of these first.
_OPTIONAL = ("digests", "buffers", "weights", "frozen_weights", "optimizer_state")


@dataclass
class Capture:
    """One accumulation window, and the state before it.

    Attributes:
        kind: ``"non-finite"`` or ``"spike"``.
        optimizer: The index of the optimizer whose step was bad.
        batches: Each with its index in the epoch and the random state before it.
        settings: Precision, accumulation, progress and device of the fit.
        evaluating: The modules that were in eval mode.
        digests: For each frozen weight or buffer that was too large to store, a hash of a sample.
        optimizer_groups: Per optimizer, its groups, with parameters by name.
        optimizer_state: Per optimizer, its state by parameter name.
        left_out: What the capture lacks, in words.
    """

    kind: str
    step: int
    loss: float
    grad_norm: float
    optimizer: int
    batches: list[WindowBatch]
    settings: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    evaluating: list[str] = field(default_factory=list)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    frozen_weights: dict[str, Tensor] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    optimizer_groups: list[list[dict[str, Any]]] = field(default_factory=list)
    optimizer_state: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def save(self, folder: Location) -> Location:
        """Write a new folder under ``folder``, whole or not at all. On a disk, for its owner alone.

        Raises:
            Unavailable: If there is no room.
        """
        if isinstance(folder, Url):
            return self._upload(folder)
        folder.mkdir(parents=True, exist_ok=True)
        # The next checkpoint needs the disk more than we do.
        index, tensors = self._encode(min(MOST_BYTES, shutil.disk_usage(folder).free // 2))
        with draft_in(folder) as draft:
            write_tensors(tensors, draft / _TENSORS)
            (draft / _INDEX).write_bytes(index)
            for path in draft.iterdir():
                path.chmod(0o600)
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            return draft.rename(next(p for n in self._names() if not (p := folder / n).exists()))

    def _upload(self, folder: Url) -> Location:
        """An object store cannot rename. The index goes last, and so marks a whole capture."""
        index, tensors = self._encode(MOST_BYTES)
        target = new_folder(folder, self._names())
        try:
            write_tensors(tensors, target / _TENSORS)
            (target / _INDEX).write_bytes(index)
        except BaseException:
            with suppress(OSError):
                (target / _TENSORS).unlink()
            raise
        return target

    def _names(self) -> Iterator[str]:
        return (f"step-{self.step}" + (f"-{n}" if n > 1 else "") for n in count(1))

    def _encode(self, room: int) -> tuple[bytes, dict[str, Tensor]]:
        index: dict[str, Any] = {"version": CAPTURE_VERSION}
        tensors: dict[str, Tensor] = {}
        left_out = list(self.left_out)
        required = [f.name for f in fields(self) if f.name not in _OPTIONAL]
        for name in (*required, *_OPTIONAL):
            encoder, words = Encoder(name), name.replace("_", " ")
            tree = encoder.encode(getattr(self, name))
            if encoder.size <= room:
                room -= encoder.size
                index[name] = tree
                tensors.update(encoder.tensors)
                left_out += [f"a {kind} in the {words}" for kind in dict.fromkeys(encoder.lost)]
            elif name in _OPTIONAL:
                left_out.append(f"the {words} (too large)")
            else:
                raise Unavailable(f"there is no room for the {words}")
        return json.dumps({**index, "left_out": left_out}, allow_nan=False).encode(), tensors

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: str = "cpu") -> "Capture":
        """Read a capture.

        Raises:
            InputError: If it is missing, damaged, or from a later release.
        """
        place = locate(folder)
        try:
            text = (place / _INDEX).read_bytes()
        except OSError:
            raise InputError(f"{folder} is not a capture: it has no readable {_INDEX}") from None
        try:
            index = json.loads(text)
            if index["version"] > CAPTURE_VERSION:
                raise InputError(
                    f"{folder} is a capture of version {index['version']}, and this release reads "
                    f"up to {CAPTURE_VERSION}; upgrade lightning_nndebug"
                )
            tensors = read_tensors(place / _TENSORS, device)
            stored = [f.name for f in fields(cls) if f.name in index or f.name not in _OPTIONAL]
            capture = cls(**{name: decode(index[name], tensors) for name in stored})
            capture.batches = [
                (batch, position, (on_host.cpu(), None if on_device is None else on_device.cpu()))
                for batch, position, (on_host, on_device) in capture.batches
            ]
        except InputError:
            raise
        except (
            OSError, SafetensorError, RuntimeError,
            ValueError, KeyError, TypeError, AttributeError,
        ) as error:  # fmt: skip
            raise InputError(f"{folder} is a damaged capture: {describe(error)}") from error
        return capture
