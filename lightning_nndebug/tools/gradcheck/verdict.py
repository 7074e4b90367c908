"""Decides which of the modules that disagree is to blame."""

from dataclasses import replace

from lightning_nndebug.names import counted, some
from lightning_nndebug.tools.gradcheck.result import STEP, GradientCheck, LayerGradient

_AGREEING = ("agrees", "stopped")
_DISAGREEING = ("wrong", "unclear", "surrogate")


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


def judge(rows: list[LayerGradient], callers: dict[str, set[str]]) -> GradientCheck:
    rows = _blame(rows, callers)
    if wrong := [row for row in rows if row.status == "wrong"]:
        others = [row.name for row in wrong[1:]]
        reason = _describe(wrong[0]) + (f". Also wrong: {some(others)}" if others else "")
        return GradientCheck("fail", reason, None if wrong[0].name == STEP else wrong[0].name, rows)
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
