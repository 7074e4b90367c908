"""Writes the run record: one JSON object per line, appended as the fit goes."""

import platform
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

import numpy as np

from lightning_nndebug.checks.evaluation.rules import ValidationLosses
from lightning_nndebug.checks.parameters.rules import Graph, Wiring
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.run import APPLIED, Run, last
from lightning_nndebug.core.sink import Sample, Sink
from lightning_nndebug.finding import Finding, Summary
from lightning_nndebug.output.redaction import (
    redacted_finding,
    redacted_sample,
    redacted_summary,
    redacted_text,
)
from lightning_nndebug.output.text import printable
from lightning_nndebug.storage import json_text
from lightning_nndebug.storage.folders import clear_drafts, new_record
from lightning_nndebug.storage.growing_file import GrowingFile, open_growing
from lightning_nndebug.storage.location import Location
from lightning_nndebug.version import __version__

RECORD_VERSION = 2
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "deepspeed", "accelerate", "transformers")
_STEPS_PER_SAMPLE = 50
# The rules run at least every 200 steps, so this reaches back to what they saw.
_STEPS_PER_EVENT = 250


class RecordSink(Sink):
    """Opens its file at the first batch.

    Args:
        settings: How the fit was set up, as plain values.

    Attributes:
        complete: The file, once its last line is written.
    """

    def __init__(self, folder: Location, settings: dict[str, Any]) -> None:
        self.complete: Location | None = None
        self._settings = settings
        self._folder = folder
        self._file: GrowingFile | None = None
        self._names: dict[str, list[str]] = {}
        self._model: dict[str, Any] = {}
        self._inherited: Counter[int] = Counter()
        self._written: Counter[int] = Counter()
        self._has_gaps = False
        self._validated_at = -1

    def _open(self) -> GrowingFile:
        if self._file is None:
            self._path = new_record(self._folder)
            self._file = open_growing(self._path)
            clear_drafts(self._folder)
            versions = {"lightning_nndebug": __version__, "python": platform.python_version()}
            versions |= {n: sys.modules[n].__version__ for n in _LIBRARIES if n in sys.modules}
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            self._write(
                "start",
                version=RECORD_VERSION,
                time=now,
                versions=versions,
                settings=self._settings,
            )
        return self._file

    def _write(self, kind: str, **fields: Any) -> None:
        line = json_text.dumps({"kind": kind, **fields}) + b"\n"
        self._open().append(line, is_urgent=kind == "finding")

    def begin(self) -> None:
        # A resumed fit starts with the steps of the checkpoint, which the earlier record has.
        self._inherited = Counter(dict(enumerate(track.count for track in self.facts[Run].tracks)))
        self._written = self._inherited.copy()
        if batch_size := self.facts[Run].plan.batch_size:  # Known only once the loader is.
            self._settings = {**self._settings, "batch_size": batch_size}
        self._open()

    def record(self, sample: Sample) -> None:
        sample = redacted_sample(sample)
        if not self._model:
            self._write_model()
        self._write_steps(self._written, _STEPS_PER_SAMPLE)
        for topic, (names, _) in sample.layers.items():
            if self._names.get(topic) != names:
                self._names[topic] = list(names)
                self._write("layers", topic=topic, names=names)
        with np.errstate(over="ignore"):
            layers = {t: np.asarray(v, np.float32) for t, (_, v) in sample.layers.items()}
        self._write(
            "sample",
            step=sample.step,
            batch=sample.fingerprint,
            scalars=sample.scalars,
            layers=layers,
        )

    def _write_model(self) -> None:
        parameters = self.facts[Wiring].parameters
        model = {
            "parameters": {n: (p.size, p.trainable, p.in_optimizer) for n, p in parameters.items()},
            "order": list(self.facts[Graph].order),
        }
        if model != self._model:
            self._model = model
            self._write("model", **model)

    def _write_steps(self, since: Counter[int], most: int) -> None:
        for index, track in enumerate(self.facts[Run].tracks):
            new = track.count - since[index]
            self._has_gaps |= new > most
            self._written[index] = track.count
            if rows := last(track.recent, min(new, most)):
                steps, losses, norms, rates, _, outcomes, *_ = zip(*rows, strict=True)
                odd = {s: why for s, why in zip(steps, outcomes, strict=True) if why != APPLIED}
                columns = {"step": steps, "loss": losses, "norm": norms, "rate": rates}
                self._write("steps", optimizer=index, **columns, not_applied=odd)
        validations = self.facts[ValidationLosses]
        latest = (*last(validations.losses, most), *last(validations.not_finite, most))
        if fresh := sorted(pair for pair in latest if pair[0] > self._validated_at):
            self._validated_at = fresh[-1][0]
            self._write("validation", losses=fresh[-most:])

    def _write_run_up(self) -> None:
        self._write_steps(self._inherited if self._has_gaps else self._written, _STEPS_PER_EVENT)

    def result(self, fact: Fact) -> None:
        if isinstance(fact, Overfit):
            self._write("preflight", result=replace(fact, reason=redacted_text(fact.reason)))

    def finding(self, finding: Finding, is_cause: bool) -> None:
        self._write_run_up()
        self._write("finding", finding=redacted_finding(finding))

    def finish(self, summary: Summary) -> None:
        summary = redacted_summary(summary)
        with closing(self._open()):
            self._write_run_up()
            self._write_model()
            # A file name in an exception may hold bytes that are not UTF-8, which parsers refuse.
            error = summary.error and printable(summary.error)
            self._write("end", summary=replace(summary, error=error))
        self.complete = self._path
