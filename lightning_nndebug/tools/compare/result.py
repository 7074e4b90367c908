"""The answer of ``nndebug compare``, as text and as JSON."""

from dataclasses import asdict, dataclass
from typing import Literal

from lightning_nndebug.output.text import printable
from lightning_nndebug.storage import json_text

JSON_VERSION = 1
What = Literal[
    "model", "data", "learning rate", "layer", "loss", "gradient norm", "update", "validation loss"
]
_HINTS = {
    "loss": "Look at the weights, the seed, the loss's code, and batches between two samples.",
    "gradient norm": "Look at hooks, accumulation, and kernels that are not deterministic.",
    "validation loss": "Look at the validation data, its scaling, the mode, and how it is scored.",
}


@dataclass(frozen=True)
class Parting:
    """One thing in which two runs differ.

    Attributes:
        step: The first recorded step that shows it.
        detail: A sentence with the values of A and of B.
        where: For a layer, its name.
    """

    what: What
    step: int
    detail: str
    where: str | None = None

    def __str__(self) -> str:
        what = f"{self.what} {self.where}" if self.where else self.what
        return f"{what} (seen at step {self.step}): {self.detail}"


@dataclass(frozen=True)
class Comparison:
    """Where two runs parted, and in what.

    Attributes:
        records: The two files that were read.
        last_steps: The last recorded step of each.
        step: The first recorded step at which anything differs. None if nothing does.
        agreed_until: The last recorded step before that, or the last that both have.
        cause: What parted first.
        others: What else parted, in order of time.
        settings: The versions and settings that differ, each with the values of A and of B.
        not_compared: What one of the records lacks.
    """

    records: tuple[str, str]
    last_steps: tuple[int, int]
    step: int | None
    agreed_until: int | None
    cause: Parting | None
    others: list[Parting]
    settings: dict[str, tuple[object, object]]
    not_compared: list[str]

    @property
    def same(self) -> bool:
        """Whether they agree on every step that both recorded."""
        return self.cause is None

    def to_text(self) -> str:
        if self.cause is None:
            lines = [f"The runs agree on every step that both recorded, to {self.agreed_until}."]
        else:
            before = self.agreed_until
            agreed = (
                "the first both recorded" if before is None else f"and agree up to step {before}"
            )
            lines = [f"The runs part at step {self.step}, {agreed}.", f"  First: {self.cause}"]
            if self.cause.what in _HINTS:
                lines.append(f"         {_HINTS[self.cause.what]}")
            lines += [f"  Also:  {parting}" for parting in self.others]
        lines += [f"  Setting {name}: {a} against {b}" for name, (a, b) in self.settings.items()]
        if self.not_compared:
            lines.append(f"  Not compared, as a record lacks it: {', '.join(self.not_compared)}")
        for side, record, last in zip("AB", self.records, self.last_steps, strict=True):
            lines.append(f"{side}: {record} (to step {last})")
        return printable("\n".join(lines))

    def to_json(self) -> str:
        return json_text.printed({"version": JSON_VERSION, "same": self.same, **asdict(self)})

    def __str__(self) -> str:
        return self.to_text()
