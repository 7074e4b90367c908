"""What the comparison of two precisions found."""

from dataclasses import dataclass, field

from lightning_nndebug.names import spread_evenly
from lightning_nndebug.output.table import Judged, Table

_MOST_ROWS = 12


@dataclass(frozen=True, repr=False)
class PrecisionComparison(Judged):
    """The run's precision against float32, from the same weights and on the same batch.

    Attributes:
        verdict: ``"fail"`` if precision does harm that float32 does not.
        where: The module or parameter at which the harm begins, if it has a place.
        precision: The one that Lightning really used.
        losses: In that precision, before each step and after the last.
        full_losses: The same in float32.
        output_errors: Per module, the norm of the difference over that of the float32 output.
        gradient_errors: The same per parameter, for the first gradient.
        lost_update: The share of float32's first update that left the weights as they were.
    """

    precision: str
    losses: list[float]
    full_losses: list[float]
    output_errors: dict[str, float] = field(default_factory=dict)
    gradient_errors: dict[str, float] = field(default_factory=dict)
    lost_update: float | None = None

    @property
    def headline(self) -> str:
        return f"Precision {self.precision}: {self.verdict}; {self.reason}."

    def _tables(self) -> list[Table]:
        losses = list(zip(range(len(self.losses)), self.full_losses, self.losses, strict=False))
        shown = spread_evenly(list(self.output_errors), _MOST_ROWS)
        worst = sorted(self.gradient_errors.items(), key=lambda pair: -pair[1])[:_MOST_ROWS]
        return [
            Table(
                "Loss on one batch",
                ("step", "float32", self.precision),
                losses[:1] + losses[1:][-1:],
            ),
            Table(
                "Outputs, through the model",
                ("module", "relative error"),
                [pair for pair in self.output_errors.items() if pair[0] in (*shown, self.where)],
            ),
            Table("Gradients, the worst first", ("parameter", "relative error"), worst),
        ]
