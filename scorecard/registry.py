"""What a case is, and the table of all cases."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader


@dataclass
class Run:
    """Everything that one fit needs. ``test`` measures the harm, and the fit never sees it."""

    model: L.LightningModule
    train: DataLoader
    val: DataLoader | None = None
    trainer_kwargs: dict[str, Any] = field(default_factory=dict)
    test: DataLoader | None = None


@dataclass(frozen=True)
class Case:
    """A run and its label.

    Attributes:
        name: The builder's name.
        fault: The rule that should come first, or None for a healthy run.
        where: The prefix of the module or parameter at fault, where there is one.
        also_fair: Other rules that describe the same mistake truthfully.
        source: A public report with the same mechanism.
        note: What happens in the run.
        group: The subject, which is its file or folder in ``cases/``, or "held-out".
        essential: Every ``make test`` runs it, and no ``also_fair`` rule may come first there.
        builder: Makes the run from the global random state.
    """

    name: str
    fault: str | None
    where: str | None
    also_fair: tuple[str, ...]
    source: str | None
    note: str
    group: str
    essential: bool
    builder: Callable[..., Run] = field(repr=False)

    def build(self, seed: int = 0, mended: bool = False) -> Run:
        """A fresh run. A healthy case has nothing to mend, and ignores ``mended``."""
        torch.manual_seed(seed)
        return self.builder(mended=mended) if self.fault else self.builder()


CASES: dict[str, Case] = {}


def case(fault=None, where=None, source=None, *, also_fair=(), essential=False):
    """Register a builder under its own name, in the group that its module's path gives."""

    def register(builder):
        name = builder.__name__
        if name in CASES:
            raise ValueError(f"Two cases are named {name}.")
        group = builder.__module__.replace(".cases.", ".").split(".")[1].replace("_", "-")
        note = inspect.getdoc(builder)
        CASES[name] = Case(name, fault, where, also_fair, source, note, group, essential, builder)
        return builder

    return register


def make_run(model, data, steps=200, validate=True, test=None, **trainer_kwargs):
    """Pass ``test`` where the mistake spoils the validation data too."""
    train, val = data
    trainer_kwargs = {"max_steps": steps, **trainer_kwargs}
    return Run(model, train, val if validate else None, trainer_kwargs, test or val)
