"""What the examination of one batch found."""

from dataclasses import astuple, dataclass, field

from lightning_nndebug.finding import Finding
from lightning_nndebug.names import counted
from lightning_nndebug.output.table import Table, Tabulated, cell

_MOST_CLASSES = 10
_MOST_SAMPLE_COLUMNS = 5


def fault(message: str, fix: str = "", where: str | None = None) -> Finding:
    """A finding that comes from no rule."""
    return Finding(severity="error", where=where, message=message, fix=fix)


@dataclass(frozen=True)
class BatchTensor:
    """One tensor of the batch. The statistics are those of its finite values.

    Attributes:
        name: The expression that leads to it, such as ``batch['labels']``.
        role: ``"input"``, ``"target"`` or ``"both"``, if the step showed which.
    """

    name: str
    role: str | None
    shape: tuple[int, ...]
    dtype: str
    device: str
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None


@dataclass(frozen=True)
class LayerOutput:
    """One call of a layer. Later calls of the same layer end in ``#2`` and so on.

    Attributes:
        zeros: The share of the output that is exactly zero.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    mean: float
    std: float
    min: float
    max: float
    zeros: float


@dataclass(frozen=True)
class ParameterStep:
    """One parameter in one step.

    Attributes:
        gradient: Its norm before clipping. None if no gradient arrived.
        change: The most that an element moved. None if the step did not finish.
    """

    name: str
    shape: tuple[int, ...]
    trainable: bool
    in_optimizer: bool
    gradient: float | None
    change: float | None


@dataclass(frozen=True)
class Span:
    """Tokens in a row that all count in the loss, or none of which does."""

    is_supervised: bool
    length: int
    text: str


@dataclass(frozen=True, repr=False)
class Examination(Tabulated):
    """One training step on one batch, as far as it went.

    Attributes:
        error: What the step raised.
        class_counts: How often each label occurs among the targets.
        samples: Per tensor of the batch, the start of its first five samples.
        losses: What was handed to backward. Manual optimization may have several.
        criterion: The loss function that makes up the loss, if it is a known one.
        baseline: The loss of the best constant prediction on this batch.
        majority_accuracy: What always answering with its most common class gives.
        misplaced: The tensors that are not on the model's device, each with its own.
        first_row: Of a sequence model's tokens, decoded if a tokenizer is at hand.
        notes: What the tables lack through a fault of ours.
    """

    error: str | None
    batch: list[BatchTensor]
    class_counts: dict[int, int]
    samples: dict[str, list[str]]
    layers: list[LayerOutput]
    parameters: list[ParameterStep]
    device: str
    misplaced: dict[str, str]
    losses: list[float]
    criterion: str | None
    baseline: float | None
    majority_accuracy: float | None
    first_row: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        """Each finding as one line, with its fix."""
        parts = ((f.rule and f"[{f.rule}]", f.message, f.fix) for f in self.findings)
        return [" ".join(filter(None, each)) for each in parts]

    @property
    def passed(self) -> bool:
        return not self.findings

    @property
    def headline(self) -> str:
        found = counted(len(self.problems), "problem") if self.problems else "no problem"
        return f"Examination: {found} found in one step on one batch."

    def _remarks(self) -> list[str]:
        numbered = [f"{position}. {problem}" for position, problem in enumerate(self.problems, 1)]
        return [*numbered, *self.notes]

    def _tables(self) -> list[Table]:
        samples = dict(list(self.samples.items())[-_MOST_SAMPLE_COLUMNS:])
        return [
            Table(
                "Batch",
                ("tensor", "role", "shape", "dtype", "device", "min", "max", "mean", "std"),
                [astuple(tensor) for tensor in self.batch],
            ),
            self._class_table(),
            Table("First samples", list(samples), list(zip(*samples.values(), strict=True))),
            Table(
                "First row's tokens",
                ("supervised", "tokens", "text"),
                [astuple(span) for span in self.first_row],
            ),
            Table(
                f"Tensors that are not on {self.device}",
                ("tensor", "device"),
                list(self.misplaced.items()),
            ),
            Table(
                "Layer outputs" + (", until the step raised" if self.error else ""),
                ("layer", "kind", "shape", "mean", "std", "min", "max", "zeros"),
                [(*astuple(layer)[:-1], f"{layer.zeros:.0%}") for layer in self.layers],
                lists_modules=True,
            ),
            self._loss_table(),
            Table(
                "Parameters",
                ("parameter", "shape", "trainable", "in optimizer", "gradient", "change"),
                [astuple(parameter) for parameter in self.parameters],
                lists_modules=True,
            ),
        ]

    def _class_table(self) -> Table:
        total, title = sum(self.class_counts.values()), "Class balance"
        common = sorted(self.class_counts.items(), key=lambda pair: -pair[1])[:_MOST_CLASSES]
        if len(common) < len(self.class_counts):
            title += f", the {len(common)} most common of {len(self.class_counts)}"
        rows = [(label, count, f"{count / total:.0%}") for label, count in sorted(common)]
        return Table(title, ("label", "count", "share"), rows)

    def _loss_table(self) -> Table:
        majority = self.majority_accuracy and f"{self.majority_accuracy:.0%}"
        row = ", ".join(map(cell, self.losses)), self.criterion, self.baseline, majority
        columns = "loss", "criterion", "loss of guessing", "accuracy of guessing"
        return Table("Loss, and the baseline to beat", columns, [row] if self.losses else [])
