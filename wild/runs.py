"""Loads each source in a fork, and trains each of its runs in a fork of that."""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from wild.observe import LIGHTNINGS, Outcome, describe, observe

T = TypeVar("T")
_THREAD_LIMITS = ("OMP", "MKL", "OPENBLAS", "NUMBA")
# A fit would import these by itself, and every run would pay for it.
_SLOW_IMPORTS = ("torch._dynamo", "torch.utils.tensorboard", "matplotlib.figure")


@dataclass
class Selection:
    """Which runs to train, and how."""

    patterns: Sequence[str]
    kind: str | None
    bare: bool
    weights: bool
    timeout_s: int

    def takes(self, source: str, name: str, kind: str) -> bool:
        names = (source, name, f"{source}.{name}")
        matches = (fnmatchcase(each, pattern) for pattern in self.patterns for each in names)
        return self.kind in (None, kind) and (not self.patterns or any(matches))

    def may_take(self, source: str) -> bool:
        """Spares an import. A pattern without a dot may be the name of any source's run."""
        heads = [pattern.partition(".") for pattern in self.patterns]
        return not heads or any(not dot or fnmatchcase(source, head) for head, dot, _ in heads)


@dataclass
class Run:
    """``kind`` is "healthy", "planted", or "source" for one that could not be loaded."""

    name: str
    kind: str
    outcome: Outcome
    expected: tuple[str, ...] = ()
    same_weights: bool | None = None

    @property
    def is_right(self) -> bool:
        """A planted fault may end in an exception, such as a guard's."""
        if self.kind == "planted":
            return self.outcome.first in self.expected
        return not (self.outcome.alarms or self.outcome.crash or self.same_weights is False)

    @property
    def fails_the_sweep(self) -> bool:
        return self.kind != "planted" and not self.is_right


def prepare() -> None:
    """Before torch is imported. What this imports, the forks share."""
    os.environ.update({f"{library}_NUM_THREADS": "1" for library in _THREAD_LIMITS})
    os.environ.update(MPLBACKEND="Agg", TOKENIZERS_PARALLELISM="false")
    import torch

    torch.set_num_threads(1)
    if torch.version.cuda is None and find_spec("torchvision"):
        _admit_torchvision()
    for name in (*LIGHTNINGS, *_SLOW_IMPORTS):
        importlib.import_module(name)


def _admit_torchvision() -> None:
    """PyPI's build cannot load its operators without CUDA, yet registers shape rules for them."""
    from unittest import mock

    with mock.patch("torch.library.register_fake", lambda *_, **__: lambda rule: rule):
        importlib.import_module("torchvision")


def _from_fork(produce: Callable[[], Iterable[T]], on_death: Callable[[str], T]) -> Iterator[T]:
    """What ``produce`` yields in a child that has an empty folder and no console."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work(folder: str) -> None:
        os.chdir(folder)
        with open(os.devnull, "w") as nowhere:
            for stream in (1, 2):
                os.dup2(nowhere.fileno(), stream)
        for item in produce():
            sender.send(item)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, receiver:
        child = context.Process(target=work, args=(folder,))
        child.start()
        sender.close()
        try:
            while True:
                yield receiver.recv()
        except EOFError:
            child.join()
    if child.exitcode:
        is_late = child.exitcode == -signal.SIGALRM
        yield on_death("timed out" if is_late else f"the process ended with {child.exitcode}")


def _train(train: Callable[[], object], is_watched: bool, timeout_s: int) -> Outcome:
    def produce() -> Iterator[Outcome]:
        signal.alarm(timeout_s)
        yield observe(train, is_watched)

    outcomes = list(_from_fork(produce, lambda why: Outcome(crash=why)))
    return outcomes[0] if outcomes else Outcome(crash="the process ended early")


def _load(file: Path) -> ModuleType:
    """As a member of a package, so that it can import its neighbours and not hide a library."""
    package = sys.modules["wild_sources"] = ModuleType("wild_sources")
    package.__path__ = [str(file.parent)]
    sys.path.append(str(file.parent))
    return importlib.import_module(f"{package.__name__}.{file.stem}")


def _runs_of(file: Path, selection: Selection) -> Iterator[Run]:
    try:
        source = _load(file)
        cases = [(name, "healthy", (), train) for name, train in source.HEALTHY.items()]
        cases += [(name, "planted", *case) for name, case in getattr(source, "PLANTED", {}).items()]
    except Exception as error:
        outcome = Outcome(crash=describe(error), traceback=traceback.format_exc())
        yield Run(file.stem, "source", outcome)
        return
    for name, kind, expected, train in cases:
        if selection.takes(file.stem, name, kind):
            outcome = _train(train, not selection.bare, selection.timeout_s)
            run = Run(f"{file.stem}.{name}", kind, outcome, tuple(expected))
            if selection.weights and kind == "healthy":
                bare = _train(train, False, selection.timeout_s)
                run.same_weights = outcome.weights == bare.weights
            yield run


def sweep(files: Sequence[Path], selection: Selection) -> Iterator[Run]:
    named = [file for file in files if file.stem in selection.patterns]
    if named and len(named) == len(selection.patterns):
        files = named
    for file in files:
        if selection.may_take(file.stem):
            yield from _from_fork(
                lambda file=file: _runs_of(file, selection),
                lambda why, file=file: Run(file.stem, "source", Outcome(crash=why)),
            )
