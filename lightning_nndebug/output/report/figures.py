"""The plots of a run, and which of them shows a finding."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.finding import Finding
from lightning_nndebug.names import is_within, layer_of, some
from lightning_nndebug.output.record_reader import RecordedRun
from lightning_nndebug.output.report import plots
from lightning_nndebug.output.report.plots import Line
from lightning_nndebug.output.report.timeline import IDLE, PICTURED, Grid, Timeline

_MEASURES = {**PICTURED, "dead": "share of dead units", "weight_scale": "weight RMS"}
_OVERVIEW = ("loss", "norm", "rate", "grad_norm", "activation_std", "preflight")
_BY_RUNG = {
    "forward": "activation_std",
    "gradients": "grad_norm",
    "optimizer": "update_ratio",
    "overfit test": "preflight",
}


@dataclass(frozen=True)
class Figure:
    title: str
    svg: str
    caption: str = ""


class Figures:
    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        timelines: dict[str, Timeline] = defaultdict(Timeline)
        for sample in run.samples:
            for topic in _MEASURES.keys() & sample.layers.keys():
                timelines[topic].add(sample.step, *sample.layers[topic])
        self._timelines = timelines
        self._numbers = count()
        self._grids: dict[str, Grid | None] = {}
        self._plots: dict[str, Callable[[Finding | None], Figure | None]] = {
            "loss": partial(self._course, "loss", "loss"),
            "norm": partial(self._course, "norm", "gradient norm"),
            "rate": partial(self._course, "rate", "learning rate"),
            "preflight": self._preflight,
            **{topic: partial(self._depth, topic) for topic in _MEASURES},
        }

    def overview(self) -> list[Figure]:
        return [figure for name in _OVERVIEW if (figure := self._plots[name](None))]

    def showing(self, finding: Finding) -> Figure | None:
        """The plot of what the rule judged, marked at the finding's step or layer."""
        rule = RULES.get(finding.rule)
        name = "loss" if rule is None else rule.plot or _BY_RUNG.get(rule.rung, "loss")
        return self._plots[name](finding) or self._plots["loss"](finding)

    def heat_maps(self) -> list[Figure]:
        return [
            Figure(f"{measure} by layer and step", plots.heat_map_svg(grid, measure))
            for topic, measure in PICTURED.items()
            if (grid := self._grid(topic))
        ]

    def _svg(self, lines: list[Line], x_label: str, y_label: str, mark: int | None = None) -> str:
        return plots.lines_svg(lines, x_label, y_label, mark=mark, name=str(next(self._numbers)))

    def _grid(self, topic: str) -> Grid | None:
        if topic not in self._grids:
            # No optimizer measures a tensor that it lacks, and that is the one to show.
            parameters = self._run.parameters if topic == "update_ratio" else {}
            trainable = [name for name, (_, is_trainable, _) in parameters.items() if is_trainable]
            self._grids[topic] = self._timelines[topic].grid(self._run.order, trainable)
        return self._grids[topic]

    def _course(self, column: str, measure: str, finding: Finding | None) -> Figure | None:
        run = self._run
        lines = [
            Line(
                f"optimizer {index}" if len(run.steps) > 1 else "training",
                list(steps),
                [getattr(step, column) for step in steps.values()],
            )
            for index, steps in run.steps.items()
        ]
        values = np.hstack([[], *(np.asarray(line.ys) for line in lines)])
        if not np.isfinite(values).any():
            return None
        if column == "loss" and run.validation:
            lines.append(Line("validation", list(run.validation), list(run.validation.values())))
        mark = finding.step if finding else None
        gaps = {
            "NaN or not measured": np.isnan(values).sum(),
            "inf": np.isposinf(values).sum(),
            "-inf": np.isneginf(values).sum(),
        }
        caption = " ".join(
            f"It is {what} at {n} of {len(values)} steps." for what, n in gaps.items() if n
        )
        if mark is not None:
            caption = f"The upright line is at step {mark}, where it was found. {caption}"
        return Figure(measure, self._svg(lines, "step", measure, mark), caption)

    def _preflight(self, finding: Finding | None) -> Figure | None:
        result = self._run.preflight
        if result is None or not result.curve:
            return None
        svg = self._svg([Line("loss", range(len(result.curve)), result.curve)], "step", "loss")
        return Figure("pre-flight on one batch", svg, f"{result.verdict}: {result.reason}")

    def _depth(self, topic: str, finding: Finding | None) -> Figure | None:
        grid = self._grid(topic)
        if grid is None:
            return None
        names, measure = grid.names, _MEASURES[topic]
        places = range(1, len(names) + 1)
        lines = [Line(label, places, values) for label, values in grid.profiles().items()]
        caption, mark = f"From {names[0]} to {names[-1]}.", None
        if finding and finding.where:
            where = finding.where
            inside = [i for i, name in enumerate(names) if is_within(layer_of(name), where)]
            if 0 < len(inside) < len(names):
                mark = inside[0] + 1
                caption += f" The upright line is at {names[inside[0]]}."
        idle = np.flatnonzero(grid.idle).tolist() if topic != "dead" else []
        if idle:
            lines.append(Line(IDLE, [index + 1 for index in idle], None))
            caption += f" On the floor: {some([names[i] for i in idle])}."
        svg = self._svg(lines, "layer, in order of execution", measure, mark)
        return Figure(f"{measure} by depth", svg, caption)
