"""Writes the run record: one JSON object per line, appended as the fit goes."""

import platform
import sys
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from lightning_nndebug import __version__
from lightning_nndebug.facts import Overfit
from lightning_nndebug.finding import Finding, Summary
from lightning_nndebug.measure.probe import Sample
from lightning_nndebug.output.sink import Sink
from lightning_nndebug.record import Step

RECORD_VERSION = 1
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "deepspeed", "accelerate", "transformers")


def _create(folder: Path) -> tuple[Path, BinaryIO]:
    """A file that no other fit has. Unbuffered, so that a kill loses at most the last line."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        path = folder / f"record-{number:04}.jsonl"
        try:
            return path, path.open("xb", buffering=0)
        except FileExistsError:
            continue
    raise AssertionError


class RecordSink(Sink):
    """Opens its file with the first line that it has to write.

    Args:
        settings: How the fit was set up, as plain values. May be added to until that first line.
    """

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.path: Path | None = None
        self.settings = settings
        self._folder = folder
        self._file: BinaryIO | None = None
        self._names: dict[str, list[str]] = {}
        self._window: dict[str, float] = {}

    def _write(self, kind: str, **fields: Any) -> None:
        if self._file is None:
            self.path, self._file = _create(self._folder)
            loaded = {
                name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules
            }
            self._write(
                "start",
                version=RECORD_VERSION,
                time=datetime.now(timezone.utc).isoformat(timespec="seconds"),
                versions={
                    "lightning_nndebug": __version__,
                    "python": platform.python_version(),
                    **loaded,
                },
                settings=self.settings,
            )
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS
        self._file.write(orjson.dumps({"kind": kind, **fields}, default=str, option=options))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._window.update(values)

    def record(self, sample: Sample, steps: list[Step | None]) -> None:
        for topic, (names, _) in sample.layers.items():
            if self._names.get(topic) != names:
                self._names[topic] = names
                self._write("layers", topic=topic, names=names)
        window, self._window = self._window, {}
        self._write(
            "sample",
            step=sample.step,
            batch=sample.fingerprint,
            optimizers=[step and step._asdict() for step in steps],
            scalars={**window, **sample.scalars},
            layers={t: np.ascontiguousarray(v, np.float32) for t, (_, v) in sample.layers.items()},
        )

    def preflight(self, result: Overfit) -> None:
        self._write("preflight", result=result)

    def finding(self, finding: Finding, is_cause: bool) -> None:
        self._write("finding", finding=finding)

    def finish(self, summary: Summary) -> None:
        self._write("end", summary=summary)
        assert self._file is not None
        self._file.close()
