"""``nndebug compare``: at which step did two runs part, and what parted first?"""

import os
from collections.abc import Iterator

import numpy as np

from lightning_nndebug.errors import InputError
from lightning_nndebug.names import some
from lightning_nndebug.output.record_reader import RecordedRun, read_run
from lightning_nndebug.tools.compare.layers import LayerPair, gaps
from lightning_nndebug.tools.compare.result import Comparison, Parting, What

_COLUMNS: dict[What, str] = {"loss": "loss", "gradient norm": "norm", "learning rate": "rate"}


def compare(
    run_a: str | os.PathLike[str], run_b: str | os.PathLike[str], tolerance: float = 1e-6
) -> Comparison:
    """Compare two runs on the steps that both recorded.

    Args:
        run_a, run_b: A log folder, its ``nndebug`` folder or a record file. A folder means its
            latest fit.
        tolerance: The largest relative difference that still counts as equal.

    Raises:
        InputError: If a record cannot be read, or the two have no step in common.
    """
    if not 0 <= tolerance < 1:
        raise InputError(f"tolerance must be at least 0 and under 1, got {tolerance}")
    a, b = read_run(run_a), read_run(run_b)
    steps_a, steps_b = _recorded_steps(a), _recorded_steps(b)
    common = sorted(steps_a & steps_b)
    if not common:
        spans = f"{a.path} has {_span(steps_a)} and {b.path} has {_span(steps_b)}"
        raise InputError(f"the runs have no recorded step in common: {spans}")
    others = {sample.step: sample for sample in b.samples}
    pairs = [LayerPair(s, others[s.step], tolerance) for s in a.samples if s.step in others]
    partings: dict[What, Parting] = {}
    found = [*_data(pairs), *_columns(a, b, tolerance), *_layers(pairs)]
    validation = _validation(a, b, tolerance)
    for parting in sorted([*found, *validation], key=lambda parting: parting.step):
        partings.setdefault(parting.what, parting)
    step = min((parting.step for parting in found), default=None)
    is_validation_first = bool(validation) and _is_before(validation[0].step, step, common)
    step = validation[0].step if is_validation_first else step
    agreed_until = max((s for s in common if step is None or s < step), default=None)
    cause = None
    if is_validation_first:
        cause = validation[0]
    elif step is not None:
        other_model = _model(a, b, step) if agreed_until is None else None
        cause = other_model or _cause(step, agreed_until, partings, pairs)
    return Comparison(
        records=(str(a.path), str(b.path)),
        last_steps=(max(steps_a), max(steps_b)),
        step=step,
        agreed_until=agreed_until,
        cause=cause,
        others=[p for p in partings.values() if cause and p.what not in (cause.what, "layer")],
        settings=_settings(a, b),
        not_compared=_lacking(a, b, pairs),
    )


def _cause(
    step: int, agreed_until: int | None, partings: dict[What, Parting], pairs: list[LayerPair]
) -> Parting:
    """A step runs data, loss, gradient, update: what parts late in it cannot explain the rest.

    Batches and layers are only sampled, so the first sample from ``step`` on speaks for them.
    """
    now = {what: parting for what, parting in partings.items() if parting.step == step}
    pair = next((pair for pair in pairs if pair.a.step >= step), None)
    data = partings.get("data")
    if data and pair and data.step == pair.a.step and now.keys() & {"data", "loss"}:
        return data
    early = now.get("loss") or now.get("gradient norm")
    # In steps that were not recorded, the learning rate has had time to move everything else.
    follows_gap = agreed_until is not None and agreed_until < step - 1
    if "learning rate" in now and (follows_gap or not early):
        return now["learning rate"]
    if "update" in now and not early:
        return now["update"]
    layer = pair and (pair.switched_off() or pair.odd_one_out())
    if not layer and pair and pair.a.step == step and not follows_gap:
        layer = pair.first_output()
    return layer or early or now["layer"]


def _is_before(validated_at: int, parted_at: int | None, common: list[int]) -> bool:
    """Whether training is seen to agree at that validation, or at a recorded step after it."""
    return parted_at is None or any(validated_at <= step < parted_at for step in common)


def _validation(a: RecordedRun, b: RecordedRun, tolerance: float) -> list[Parting]:
    """The first validation, of those at the same step, whose losses differ."""
    steps = sorted(a.validation.keys() & b.validation.keys())
    left, right = (np.array([run.validation[step] for step in steps]) for run in (a, b))
    return [
        Parting("validation loss", steps[at], f"{left[at]:.7g} against {right[at]:.7g}")
        for at in np.flatnonzero(gaps(left, right) > tolerance)[:1]
    ]


def _model(a: RecordedRun, b: RecordedRun, step: int) -> Parting | None:
    left, right = ({(name, size) for name, (size, _, _) in r.parameters.items()} for r in (a, b))
    names = sorted({name for name, _ in left ^ right})
    if not (left and right and names):
        return None
    return Parting("model", step, f"not in both, or of another size: {some(names)}")


def _recorded_steps(run: RecordedRun) -> set[int]:
    return {sample.step for sample in run.samples}.union(*run.steps.values())


def _span(steps: set[int]) -> str:
    return f"steps {min(steps)} to {max(steps)}" if steps else "no steps"


def _data(pairs: list[LayerPair]) -> Iterator[Parting]:
    for pair in pairs:
        if pair.a.batch and pair.b.batch and pair.a.batch != pair.b.batch:
            yield Parting("data", pair.a.step, "the batches differ in content or in order")
            return


def _layers(pairs: list[LayerPair]) -> Iterator[Parting]:
    for pair in pairs:
        if switched := pair.switched_off():
            yield switched
            return
        if names := pair.differing():
            yield Parting("layer", pair.a.step, f"several differ: {some(names)}")
            return


def _columns(a: RecordedRun, b: RecordedRun, tolerance: float) -> Iterator[Parting]:
    for index in sorted(a.steps.keys() & b.steps.keys()):
        theirs = b.steps[index]
        rows = [(row, theirs[step]) for step, row in a.steps[index].items() if step in theirs]
        which = f" for optimizer {index}" if len(a.steps) > 1 else ""
        for what, column in _COLUMNS.items():
            left, right = (np.array([getattr(r[side], column) for r in rows]) for side in (0, 1))
            for at in np.flatnonzero(gaps(left, right) > tolerance)[:1]:
                detail = f"{left[at]:.7g} against {right[at]:.7g}{which}"
                yield Parting(what, rows[at][0].step, detail)
        for ours, other in rows:
            if ours.outcome != other.outcome:
                yield Parting("update", ours.step, f"{ours.outcome} against {other.outcome}{which}")
                break


def _settings(a: RecordedRun, b: RecordedRun) -> dict[str, tuple[object, object]]:
    left, right = a.training_settings, b.training_settings
    return {n: (left.get(n), right.get(n)) for n in left | right if left.get(n) != right.get(n)}


def _lacking(a: RecordedRun, b: RecordedRun, pairs: list[LayerPair]) -> list[str]:
    has = {
        "data": any(pair.a.batch and pair.b.batch for pair in pairs),
        "layers": any(pair.a.layers.keys() & pair.b.layers.keys() for pair in pairs),
        "validation": bool(a.validation.keys() & b.validation.keys())
        or not (a.validation or b.validation),
    }
    return [what for what, present in has.items() if not present]
