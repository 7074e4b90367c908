"""Reads a run record back, also one whose fit was killed."""

import os
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.core.cadence import Spaced
from lightning_nndebug.core.diagnosis import fold
from lightning_nndebug.core.run import APPLIED, Step
from lightning_nndebug.errors import InputError, describe
from lightning_nndebug.finding import Finding, Summary
from lightning_nndebug.output.run_record import RECORD_VERSION
from lightning_nndebug.storage import json_text
from lightning_nndebug.storage.folders import find_record
from lightning_nndebug.storage.location import Location, locate

_LONGEST_FIRST_LINE = 2**20
_UNFINISHED = "the fit did not finish"
_TOPIC = re.compile(rb'"\w+":\[')
_MISREAD = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


@dataclass(frozen=True)
class RecordedSample:
    """A sampled step.

    Attributes:
        batch: A hash of the batch.
        layers: Per topic, the layers' names and their values.
    """

    step: int
    batch: str | None
    scalars: dict[str, float]
    layers: dict[str, tuple[list[str], np.ndarray]]


@dataclass
class RecordedRun:
    """One fit, as its record has it. What version 1 wrote for infinity too, null, reads as NaN.

    Attributes:
        steps: Per optimizer, its recorded steps by their number.
        parameters: Per name, the size, whether it is trainable and whether an optimizer has it.
        order: The modules by the order of their first call.
        announced: The latest findings of each rule, as they were announced during the fit.
        end: None if the record has no last line.
    """

    path: Location
    time: str
    versions: dict[str, str]
    settings: dict[str, Any]
    steps: dict[int, dict[int, Step]] = field(default_factory=dict)
    samples: list[RecordedSample] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)
    parameters: dict[str, tuple[int, bool, bool]] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    preflight: Overfit | None = None
    announced: dict[tuple[str, str | None], Finding] = field(default_factory=dict)
    end: Summary | None = None

    @property
    def training_settings(self) -> dict[str, Any]:
        """With the versions. Thresholds and ignored names change only what is reported."""
        settings = self.settings | self.versions
        return {name: settings[name] for name in settings if name not in ("thresholds", "ignore")}

    @property
    def summary(self) -> Summary:
        """Without a last line, nothing counts as checked."""
        if self.end is not None:
            return self.end
        seen = [step for steps in self.steps.values() for step in steps]
        seen += [sample.step for sample in self.samples]
        first, latest = min(seen, default=0), max(seen, default=0)
        # Another release may have rules that this one lacks.
        known = [finding for finding in self.announced.values() if finding.rule in RULES]
        others = [finding for finding in self.announced.values() if finding.rule not in RULES]
        unchecked = dict.fromkeys(RULES, _UNFINISHED)
        count = latest - first + 1 if seen else 0
        return Summary(count, latest, [*fold(known, RULES), *others], [], unchecked, [])


def read_run(run: str | os.PathLike[str] | Location, for_report: bool = False) -> RecordedRun:
    """Read the record that ``find_record`` picks.

    Args:
        for_report: Parse only the samples that a report shows. The others would take seconds.

    Raises:
        InputError: If it is missing, foreign, damaged or from a newer release.
    """
    try:
        path = find_record(locate(run))
        with path.open("rb") as file:
            return _read(path, file, for_report)
    except OSError as error:
        raise InputError(f"cannot read {run}: {error.strerror or describe(error)}") from None


def _read(path: Location, file: BinaryIO, for_report: bool) -> RecordedRun:
    run = _start(path, file.readline(_LONGEST_FIRST_LINE))
    names: dict[str, list[str]] = {}
    lines = enumerate(file, 2)
    for number, line in _with_fewer_samples(lines) if for_report else lines:
        try:
            if not line.isspace():
                _take(run, json_text.loads(line), names)
        except _MISREAD:
            if line.endswith(b"\n"):  # Otherwise it is the line that a kill cut short.
                raise InputError(f"{path} is damaged at line {number}") from None
    run.steps = {index: dict(sorted(steps.items())) for index, steps in sorted(run.steps.items())}
    return run


def _with_fewer_samples(lines: Iterable[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
    """Samples with other topics are thinned apart, or a topic that is seldom sampled would go."""
    groups: dict[tuple[bytes, ...], Spaced[tuple[int, bytes]]] = defaultdict(Spaced)
    others = []
    for number, line in lines:
        if line.startswith(b'{"kind":"sample"'):
            groups[tuple(_TOPIC.findall(line))].keep((number, line))
        else:
            others.append((number, line))
    return sorted(chain(others, *(group.items for group in groups.values())))


def _start(path: Location, line: bytes) -> RecordedRun:
    try:
        start = json_text.loads(line.removeprefix(BOM_UTF8))
        version = {"start": int(start["version"])}[start["kind"]]
        if version <= RECORD_VERSION:
            return RecordedRun(
                path, str(start["time"]), dict(start["versions"]), dict(start["settings"])
            )
    except _MISREAD:
        problem = "is not a run record (JSON lines in UTF-8)" if line else "is empty"
        raise InputError(f"{path} {problem}") from None
    raise InputError(
        f"{path} has format version {version}, and this release reads up to {RECORD_VERSION}; "
        "upgrade lightning_nndebug"
    )


def _numbers(stored: list[float | None]) -> np.ndarray:
    return np.array(stored, float).reshape(len(stored))


def _take(run: RecordedRun, line: dict[str, Any], names: dict[str, list[str]]) -> None:
    match line["kind"]:
        case "model":
            stored = line["parameters"].items()
            run.parameters = {n: (int(size), bool(a), bool(b)) for n, (size, a, b) in stored}
            run.order = list(map(str, line["order"]))
        case "layers":
            names[line["topic"]] = list(map(str, line["names"]))
        case "sample":
            run.samples.append(_sample(line, names))
        case "steps":
            steps = run.steps.setdefault(int(line["optimizer"]), {})
            columns = (_numbers(line[name]).tolist() for name in ("loss", "norm", "rate"))
            for step, loss, norm, rate in zip(map(int, line["step"]), *columns, strict=True):
                outcome = str(line["not_applied"].get(str(step), APPLIED))
                steps[step] = Step(step, loss, norm, rate, outcome=outcome)
        case "validation":
            run.validation.update((int(s), _numbers([loss]).item()) for s, loss in line["losses"])
        case "preflight":
            curve = _numbers(line["result"]["curve"]).tolist()
            run.preflight = Overfit(line["result"]["verdict"], line["result"]["reason"], curve)
        case "finding":
            finding = replace(Finding.from_dict(line["finding"]), symptoms=())
            rule = RULES.get(finding.rule)
            run.announced[rule.key(finding) if rule else (finding.rule, None)] = finding
        case "end":
            run.end = Summary.from_dict(line["summary"])
        case kind:
            raise ValueError(kind)


def _sample(line: dict[str, Any], names: dict[str, list[str]]) -> RecordedSample:
    layers = {
        topic: (names[topic], _numbers(values).reshape(len(names[topic])))
        for topic, values in line["layers"].items()
    }
    values = _numbers(list(line["scalars"].values())).tolist()
    scalars = dict(zip(line["scalars"], values, strict=True))
    return RecordedSample(int(line["step"]), line["batch"], scalars, layers)
