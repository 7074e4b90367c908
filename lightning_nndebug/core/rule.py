"""What a rule is: a pure function from facts to findings, whose signature says what it reads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from inspect import cleandoc, isgeneratorfunction
from typing import Any, Concatenate, Literal, ParamSpec, get_args, get_type_hints

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.core.facts import Fact, Facts
from lightning_nndebug.core.run import Run
from lightning_nndebug.finding import Finding, Severity
from lightning_nndebug.thresholds import Thresholds

P = ParamSpec("P")
Judge = Callable[..., Finding | Iterable[Finding] | None]
Rung = Literal[
    "data", "tokens", "forward", "loss", "gradients", "optimizer", "overfit test",
    "course of the run", "evaluation", "copies and checkpoints",
]  # fmt: skip
RUNGS: tuple[Rung, ...] = get_args(Rung)
Works = Literal["with an optimizer", "without an optimizer", "without training"]


@cache
def _parameters(taker: Any) -> list[tuple[type, bool]]:
    """The type of each, and whether it may be None."""
    hints = (hint for name, hint in get_type_hints(taker).items() if name != "return")
    return [(get_args(hint)[0], True) if get_args(hint) else (hint, False) for hint in hints]


def _kinds_taken(taker: Any) -> Iterator[type[Fact]]:
    for kind, _ in _parameters(taker):
        if issubclass(kind, Fact):
            yield kind
        elif issubclass(kind, tuple):
            yield from _kinds_taken(kind)


def _call(taker: Any, facts: Facts, other: Thresholds | Finding) -> Any:
    def supply(kind: type, is_optional: bool) -> Any:
        if issubclass(kind, Fact):
            return facts.get(kind) if is_optional else facts[kind]
        return _call(kind, facts, other) if issubclass(kind, tuple) else other

    return taker(*(supply(*parameter) for parameter in _parameters(taker)))


@dataclass(frozen=True)
class Rule:
    """A rule and how it relates to the others. Its function's docstring is its documentation.

    Attributes:
        function: Takes facts, named tuples of facts, and ``Thresholds``. It returns at most one
            finding or, as a generator, yields one for each place.
        rung: Its step on the debugging ladder.
        basis: Whether it reads a fact off the run, tries something out, or goes by limits that
            were chosen. A heuristic's findings are warnings at most.
        needs: The facts without which it cannot be checked.
        searches: Further facts in which it looks for the fault, so that it has not passed while one
            of them is incomplete.
        requires: What the loop and the engine must be able to show.
        works: The least that a loop must do. Without training, it is ``validate`` or ``test``.
        min_steps: The steps that a fit must take before it can be checked.
        explains: The rules that fold under it, besides every derived finding.
        harms: Whether it upsets training at large, so that derived findings fold under it.
        stands_alone: Whether one of its findings is nobody's symptom.
        provisional: Whether later evidence may withdraw it.
        disproved: What it takes for that, besides the rule no longer firing. It is given facts
            and the ``Finding``.
        escalates: Whether a warning may later become an error.
        identify: What tells the findings of a generator apart, if not their place.
        plot: What the report shows beside its finding, if not the usual for its rung.
    """

    function: Judge
    id: str
    rung: Rung
    basis: Literal["fact", "experiment", "heuristic"]
    needs: tuple[type[Fact], ...]
    searches: tuple[type[Fact], ...] = ()
    requires: Capability = Capability.NONE
    works: Works = "with an optimizer"
    min_steps: int = 0
    explains: tuple[str, ...] = ()
    harms: bool = True
    stands_alone: Callable[[Finding], bool] | None = None
    provisional: bool = False
    disproved: Callable[..., bool] | None = None
    escalates: bool = False
    identify: Callable[[Finding], str] | None = None
    plot: str | None = None

    @cached_property
    def reads(self) -> tuple[type[Fact], ...]:
        """Every fact that it can see."""
        takers = filter(None, (self.function, self.disproved))
        taken = (kind for taker in takers for kind in _kinds_taken(taker))
        return tuple(dict.fromkeys((*self.needs, *taken)))

    @cached_property
    def wakes_on(self) -> tuple[type[Fact], ...]:
        """Whose news makes it run again. If it follows the steps, the rest waits for the next."""
        return (Run, *self.needs, *self.searches) if Run in self.reads else self.reads

    @cached_property
    def is_per_place(self) -> bool:
        return isgeneratorfunction(self.function)

    @property
    def doc(self) -> str:
        return cleandoc(self.function.__doc__ or "")

    def key(self, finding: Finding) -> tuple[str, str | None]:
        """Equal for a finding and a later one that replaces it."""
        if self.identify:
            return self.id, self.identify(finding)
        return self.id, finding.where if self.is_per_place else None

    def judge(self, facts: Facts, limits: Thresholds) -> list[Finding]:
        found = _call(self.function, facts, limits)
        findings = found if self.is_per_place else filter(None, [found])
        return [replace(f, rule=self.id, severity=self._capped(f.severity)) for f in findings]

    def _capped(self, severity: Severity) -> Severity:
        return "warning" if severity == "error" and self.basis == "heuristic" else severity

    def may_withdraw(self, facts: Facts, finding: Finding) -> bool:
        return self.provisional and (not self.disproved or _call(self.disproved, facts, finding))


def _as_decorator(
    build: Callable[Concatenate[Judge, P], Rule],
) -> Callable[P, Callable[[Judge], Rule]]:
    return lambda *args, **kwargs: lambda function: build(function, *args, **kwargs)


rule = _as_decorator(Rule)
