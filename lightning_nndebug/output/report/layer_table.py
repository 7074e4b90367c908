"""The latest numbers of each tensor and of each watched layer."""

from typing import Any

from lightning_nndebug.output.record_reader import RecordedRun
from lightning_nndebug.output.report.timeline import by_depth
from lightning_nndebug.output.table import Table

_TENSOR_COLUMNS = {
    "grad_norm": "gradient norm",
    "weight_scale": "weight RMS",
    "update_ratio": "update / weight",
}
_OUTPUT_COLUMNS = {
    **{f"activation_{name}": name for name in ("mean", "std", "min", "max")},
    "activation_zeros": "share of zeros",
    "dead": "share of dead units",
}


def layer_tables(run: RecordedRun) -> list[Table]:
    """A row per name, in order of execution. What was not measured is an empty string."""
    tensors: dict[str, dict[str, Any]] = {
        name: {"state": _state(trainable, optimized), "elements": size}
        for name, (size, trainable, optimized) in run.parameters.items()
    }
    tables = [
        _table(run, "tensors", _TENSOR_COLUMNS, tensors),
        _table(run, "layer outputs", _OUTPUT_COLUMNS, {}),
    ]
    return [table for table in tables if table.rows]


def _state(trainable: bool, optimized: bool) -> str:
    return "frozen" if not trainable else "trained" if optimized else "not in optimizer"


def _table(
    run: RecordedRun, title: str, columns: dict[str, str], rows: dict[str, dict[str, Any]]
) -> Table:
    latest = {topic: layers for sample in run.samples for topic, layers in sample.layers.items()}
    headings = list(next(iter(rows.values()), ()))
    for topic, heading in columns.items():
        if topic in latest:
            headings.append(heading)
            names, values = latest[topic]
            for name, value in zip(names, values.tolist(), strict=True):
                no_gradient = topic == "grad_norm" and value < 0
                rows.setdefault(name, {})[heading] = "none" if no_gradient else value
    ordered = by_depth(list(rows), run.order)
    body = [(name, *(rows[name].get(heading, "") for heading in headings)) for name in ordered]
    return Table(title, ["name", *headings], body)
