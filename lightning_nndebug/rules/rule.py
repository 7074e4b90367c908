"""What a rule is: a pure function from the history to at most one finding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import cleandoc
from typing import Any

from lightning_nndebug.core.run import History
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import common_prefix, owner
from lightning_nndebug.thresholds import Thresholds

Judge = Callable[[History, Thresholds], Finding | None]
RUNGS = ("data", "forward", "loss", "gradients", "optimizer", "overfit test", "course of the run")


@dataclass(frozen=True)
class Rule:
    """A rule and how it relates to the others. Its function's docstring is its documentation.

    Attributes:
        rung: Its step on the debugging ladder.
        needs: The topics without which it cannot be checked.
        reads: Further topics whose news make it run again.
        min_steps: The steps that a fit must take before it can be checked.
        explains: The rules that fold under it, besides every derived finding.
        harms: Whether it upsets training at large, so that derived findings fold under it.
        provisional: Whether later evidence may withdraw it.
        disproved: What it takes for that, besides the rule no longer firing.
        escalates: Whether a warning may later become an error.
    """

    id: str
    judge: Judge
    rung: str
    needs: tuple[str, ...]
    reads: tuple[str, ...] = ()
    min_steps: int = 0
    explains: tuple[str, ...] = ()
    harms: bool = True
    provisional: bool = False
    disproved: Callable[[History, Finding], bool] | None = None
    escalates: bool = False

    def may_withdraw(self, history: History, finding: Finding) -> bool:
        return self.provisional and (self.disproved is None or self.disproved(history, finding))

    @property
    def doc(self) -> str:
        return cleandoc(self.judge.__doc__ or "")


def rule(id: str, rung: str, needs: tuple[str, ...], **relations: Any) -> Callable[[Judge], Rule]:
    return lambda judge: Rule(id, judge, rung, needs, **relations)


def place(parameters: Sequence[str]) -> str | None:
    """The smallest module that holds all these parameters, or else the first one's."""
    if len(parameters) == 1:
        return parameters[0]
    return common_prefix(map(owner, parameters)) or owner(parameters[0]) or parameters[0]


def some(names: Sequence[str], most: int = 3) -> str:
    """``a, b, c and 37 more``."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
