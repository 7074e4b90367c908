"""What a report's case is, and how one is run."""

import inspect
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import lightning as L
import torch

from lightning_nndebug.errors import NNDebugError
from scorecard.fitting import QUIET_TRAINER, quiet_lightning


@dataclass(frozen=True)
class Report:
    """A public report, and a program with its mechanism.

    Attributes:
        name: The program's name.
        round: The round in which it was drawn.
        source: The public thread.
        query: The search that found it.
        needs_intent: The faulty run is a sound run of another method. Labelled before any run.
        note: What goes wrong.
        program: Takes a maker of Trainers and ``mended``, and returns figures that show the harm.
    """

    name: str
    round: int
    source: str
    query: str
    needs_intent: bool
    note: str
    program: Callable[..., dict[str, float]] = field(repr=False)

    def run(
        self, mended: bool, callbacks: Callable[[], Iterable[L.Callback]] = tuple
    ) -> tuple[dict[str, float], list[L.Trainer]]:
        """Run it from seed 0, with fresh ``callbacks()`` in every Trainer that it makes."""
        trainers, harm = [], {}
        with quiet_lightning(), tempfile.TemporaryDirectory() as root:

            def make_trainer(**arguments):
                arguments["callbacks"] = [*arguments.get("callbacks", ()), *callbacks()]
                trainers.append(L.Trainer(**QUIET_TRAINER | {"default_root_dir": root} | arguments))
                return trainers[-1]

            L.seed_everything(0, verbose=False)
            torch.set_num_threads(1)
            with suppress(NNDebugError):  # A guard has stopped the fit.
                harm = self.program(make_trainer, mended)
        return {name: round(float(value), 4) for name, value in harm.items()}, trainers


REPORTS: dict[str, Report] = {}


def report(source, query, needs_intent=False):
    """Register a program under its own name, in the round that its module's path gives."""

    def register(program):
        name = program.__name__
        if name in REPORTS:
            raise ValueError(f"Two reports are named {name}.")
        number = int(program.__module__.split("round_")[1].split(".")[0])
        note = inspect.getdoc(program)
        REPORTS[name] = Report(name, number, source, query, needs_intent, note, program)
        return program

    return register
