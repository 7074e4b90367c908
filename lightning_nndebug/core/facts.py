"""What has been found out about a fit, by type. Probes write it, and rules read nothing else."""

from typing import ClassVar, Literal, TypeVar, cast


class Fact:
    """Plain data on one subject. Most kinds start empty, and a probe fills them.

    Attributes:
        missing: Why there is none yet, unless something more exact is known.
        seen_in: Where in a forward pass it is measured, which compiled code may hide.
        is_given: Whether only a certain callback or loop supplies it, so that no rule can ask for
            it to be measured: the outcome of an experiment, or what a guard has done.
        outlives_fit: Whether a later ``validate`` or ``test`` of the same loop begins with it.
    """

    missing: ClassVar[str] = "no step was sampled"
    seen_in: ClassVar[Literal["layers", "loss"] | None] = None
    is_given: ClassVar[bool] = False
    outlives_fit: ClassVar[bool] = False


F = TypeVar("F", bound=Fact)


class Facts:
    """One fact of each kind.

    Attributes:
        measured: The kinds that have any data.
        changed: Those with news since the rules last ran.
        unmeasured: Why a kind has none.
        incomplete: Why a kind's data may show a fault, and yet cannot rule one out.
    """

    def __init__(self, *facts: Fact) -> None:
        self._by_kind = {type(fact): fact for fact in facts}
        self.measured: set[type[Fact]] = set()
        self.changed: set[type[Fact]] = set()
        self.unmeasured: dict[type[Fact], str] = {}
        self.incomplete: dict[type[Fact], str] = {}

    def __getitem__(self, kind: type[F]) -> F:
        if kind not in self._by_kind:
            self._by_kind[kind] = kind()
        return cast(F, self._by_kind[kind])

    def get(self, kind: type[F]) -> F | None:
        """For a kind that has no empty form."""
        return cast("F | None", self._by_kind.get(kind))

    def outliving(self) -> list[Fact]:
        return [fact for fact in self._by_kind.values() if fact.outlives_fit]

    def put(self, fact: Fact) -> None:
        self._by_kind[type(fact)] = fact
        self.touch(type(fact))

    def touch(self, kind: type[Fact]) -> None:
        """Note new data, so that the rules which read it run again."""
        self.measured.add(kind)
        self.changed.add(kind)

    def lack(self, kind: type[Fact]) -> str | None:
        """Why it has not been measured, if so."""
        return None if kind in self.measured else self.unmeasured.get(kind, kind.missing)
