"""What the gradient check found."""

from dataclasses import dataclass
from typing import Literal

from lightning_nndebug.output.table import Judged, Table

Status = Literal["agrees", "stopped", "wrong", "unclear", "surrogate", "inherited", "not checked"]
STEP = "training_step"
_MOST_AGREEING_ROWS = 8


@dataclass(frozen=True)
class LayerGradient:
    """One module, or the whole step, checked by itself.

    Attributes:
        name: The user's own name for the module, or ``"training_step"``.
        status: ``"stopped"`` agrees once detached values are held still. ``"unclear"`` lies
            between the two limits. ``"surrogate"`` passes a gradient through a flat forward.
            ``"inherited"`` disagrees because a module inside it does.
        of: The gradient that agreed least: the input's, one parameter's, or all at once.
        backward: The derivative along a random direction, by autograd.
        numerical: The same by central differences.
        difference: Between the two, relative to the larger.
        functions: The custom autograd functions that ran in it.
        note: Why it was not checked, or where the gradient is stopped.
    """

    name: str
    status: Status
    of: str | None = None
    backward: float | None = None
    numerical: float | None = None
    difference: float | None = None
    functions: tuple[str, ...] = ()
    note: str = ""


@dataclass(frozen=True, repr=False)
class GradientCheck(Judged):
    """Autograd against finite differences.

    Attributes:
        where: The first module whose own backward is wrong. None if there is none, or if the
            fault lies in the step itself, outside every module.
        layers: Every module that was checked, inner ones first, and then the whole step.
    """

    layers: list[LayerGradient]

    @property
    def headline(self) -> str:
        return f"Gradient check: {self.verdict}; {self.reason}."

    def _remarks(self) -> list[str]:
        by_note: dict[str, list[str]] = {}
        for layer in self.layers:
            if layer.note:
                by_note.setdefault(f"{layer.status}, because {layer.note}", []).append(layer.name)
        return [f"{names[0]}: {note}." for note, names in by_note.items()]

    def _tables(self) -> list[Table]:
        agreeing = [layer for layer in self.layers if layer.status == "agrees"]
        agreeing.sort(key=lambda layer: -(layer.difference or 0.0))
        hidden = {
            id(layer) for layer in agreeing[0 if self.verdict == "fail" else _MOST_AGREEING_ROWS :]
        }
        rows = [
            (row.name, row.status, row.of, row.backward, row.numerical, row.difference)
            for row in self.layers
            if id(row) not in hidden
        ]
        title = "Derivatives along a random direction"
        if hidden:
            title += f" ({len(hidden)} others agree)"
        columns = "module", "status", "gradient of", "backward", "numerical", "difference"
        return [Table(title, columns, rows)]
