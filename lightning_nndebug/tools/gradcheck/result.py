"""What the gradient check found, and which of the modules that disagree is to blame."""

from dataclasses import dataclass, replace
from typing import Literal

from lightning_nndebug.finding import Finding, Findings, Judged
from lightning_nndebug.names import counted, some
from lightning_nndebug.output.table import Table, Tabulated

Status = Literal["agrees", "stopped", "wrong", "unclear", "surrogate", "inherited", "not checked"]
STEP = "training_step"
_MOST_AGREEING_ROWS = 8
_AGREEING = ("agrees", "stopped")
_DISAGREEING = ("wrong", "unclear", "surrogate")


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
class GradientCheck(Tabulated, Judged):
    """Autograd against finite differences.

    Attributes:
        where: The first module whose own backward is wrong. None if there is none, or if the
            fault lies in the step itself, outside every module.
        findings: One for each backward that is wrong.
        layers: Every module that was checked, inner ones first, and then the whole step.
    """

    title = "Gradient check"
    where: str | None
    layers: list[LayerGradient]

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


def _blame(rows: list[LayerGradient], callers: dict[str, set[str]]) -> list[LayerGradient]:
    """``rows`` has inner modules first, and ``callers`` all that were running around each."""
    blamed, inheriting = [], set()
    for position, row in enumerate(rows):
        around = callers.get(row.name, set())
        nearest = next((other for other in rows[position + 1 :] if other.name in around), None)
        if row.status in _DISAGREEING and row.name in inheriting:
            row = replace(row, status="inherited")
        elif row.status in _DISAGREEING:
            # torch's CTC loss, for one, is right only for inputs that come from a log-softmax.
            if not row.functions and nearest is not None and nearest.status in _AGREEING:
                continue
            inheriting |= around
        blamed.append(row)
    return blamed


def _describe(row: LayerGradient) -> str:
    assert row.backward is not None and row.numerical is not None
    through = f" (through {some(row.functions)})" if row.functions else ""
    of = "" if row.of == "all" else f" for its {row.of}"
    if row.status == "surrogate":
        return f"{row.name}{through} has a flat forward and a gradient, as straight-through has"
    return (
        f"the backward of {row.name}{through} gives {row.backward:.6g}{of}, where finite "
        f"differences give {row.numerical:.6g}"
    )


def _finding(row: LayerGradient) -> Finding:
    return Finding(
        severity="error",
        where=None if row.name == STEP else row.name,
        message=f"The gradient is wrong: {_describe(row)}.",
        fix="Correct that backward, unless it differs on purpose.",
        evidence={"backward": row.backward, "numerical": row.numerical},
    )


def judge(rows: list[LayerGradient], callers: dict[str, set[str]]) -> GradientCheck:
    rows = _blame(rows, callers)
    if wrong := [row for row in rows if row.status == "wrong"]:
        others = [row.name for row in wrong[1:]]
        reason = _describe(wrong[0]) + (f". Also wrong: {some(others)}" if others else "")
        findings = Findings(map(_finding, wrong))
        return GradientCheck("fail", reason, findings[0].where, rows, findings=findings)
    if doubtful := next((row for row in rows if row.status in _DISAGREEING), None):
        return GradientCheck("inconclusive", _describe(doubtful), None, rows)
    steps = [row for row in rows if row.name == STEP]
    modules = counted(sum(row.status in _AGREEING and row.name != STEP for row in rows), "module")
    if not steps or any(row.status not in _AGREEING for row in steps):
        why = next((row.note for row in steps if row.note), "no loss of it has a gradient")
        reason = f"the whole step was not checked, because {why}; no fault in {modules}"
        return GradientCheck("inconclusive", reason, None, rows)
    reason = f"backward agrees with finite differences in {modules} and in the whole step"
    if any(row.status == "stopped" for row in rows):
        reason += ", except where the code stops the gradient"
    return GradientCheck("pass", reason, None, rows)
