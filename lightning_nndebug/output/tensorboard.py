"""Scalars, a dashboard, histograms, text and pictures for TensorBoard."""

from time import monotonic
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary as Event

from lightning_nndebug.checks.parameters.rules import Graph
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.core import cadence
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.sink import PROBLEMS, Sample
from lightning_nndebug.finding import Finding, Summary
from lightning_nndebug.output.console import summary_lines
from lightning_nndebug.output.dashboard import Dashboard
from lightning_nndebug.output.loggers import ScalarSink
from lightning_nndebug.output.redaction import redacted_finding, redacted_sample, redacted_summary
from lightning_nndebug.output.report import plots
from lightning_nndebug.output.report.timeline import PICTURED, Timeline
from lightning_nndebug.output.text import markdown_text

_HISTOGRAM_BINS = 24


class TensorBoardSink(ScalarSink):
    """Writes through a ``torch.utils.tensorboard.SummaryWriter``.

    Args:
        prefix: Goes before every tag, as the logger's ``prefix`` does.
    """

    def __init__(self, writer: Any, prefix: str = "", thins: bool = False) -> None:
        super().__init__(thins)
        self._writer = writer
        self._prefix = prefix
        # A histogram costs as much to write as a dozen scalars.
        self._histograms = cadence.histograms()
        self._timelines = {topic: Timeline() for topic in PICTURED}
        self._undrawn: int | None = None
        self._pause, self._longest_pause = cadence.PICTURES_SECONDS
        self._drawn_at = monotonic()
        self._dashboard = Dashboard(prefix)

    def _write(self, event: Event, step: int) -> None:
        self._writer._get_file_writer().add_summary(event, step)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        # One event for all of them is ten times cheaper than one each.
        event = Event()
        add = event.value.add
        for tag, value in values.items():
            add(tag=self._prefix + tag, simple_value=value)
        self._write(event, step)
        self._dashboard.note(values)
        if PROBLEMS in values:  # Once per logging window. By the first, most charts have data.
            self._dashboard.update(self._writer._get_file_writer())

    def sample(self, sample: Sample) -> None:
        super().sample(sample)
        if sample.histograms and self._histograms.admits(sample.step + 1):
            event = Event()
            for name, elements in redacted_sample(sample).histograms.items():
                if len(elements):
                    tag = self._prefix + self._tags.of("activations", name)
                    _fill_histogram(event.value.add(tag=tag).histo, elements.astype(float))
            self._write(event, sample.step)

    def record(self, sample: Sample) -> None:
        for topic in PICTURED.keys() & sample.layers.keys():
            self._timelines[topic].add(sample.step, *sample.layers[topic])
            self._undrawn = sample.step
        if monotonic() - self._drawn_at >= self._pause:
            self._pause = min(2 * self._pause, self._longest_pause)
            self._draw()

    def _draw(self) -> None:
        step, self._undrawn, self._drawn_at = self._undrawn, None, monotonic()
        if step is None:
            return
        event = Event()
        for topic, measure in PICTURED.items():
            if grid := self._timelines[topic].grid(list(self.facts[Graph].order)):
                for kind, draw in (("depth", plots.depth_png), ("time", plots.heat_map_png)):
                    image = event.value.add(tag=f"{self._prefix}nndebug/{topic}_by_{kind}").image
                    (image.width, image.height), image.colorspace = plots.PNG_SIZE, 4
                    image.encoded_image_string = draw(grid, measure)
        self._write(event, step)

    def result(self, fact: Fact) -> None:
        for step, loss in enumerate(fact.curve if isinstance(fact, Overfit) else ()):
            self.scalars(step, {"nndebug_preflight/loss": loss})

    def finding(self, finding: Finding, is_cause: bool) -> None:
        finding = redacted_finding(finding)
        group = "nndebug/findings" if is_cause else "nndebug_symptoms"
        self._text(f"{group}/{finding.rule}", finding.heading, finding.details, finding.step)

    def finish(self, summary: Summary) -> None:
        super().finish(summary)
        summary = redacted_summary(summary)
        self._text("nndebug/summary", summary.verdict, summary_lines(summary), summary.last_step)
        self._draw()
        self._dashboard.update(self._writer._get_file_writer())
        self._writer.flush()

    def _text(self, tag: str, heading: str, lines: list[str], step: int) -> None:
        paragraphs = [f"**{markdown_text(heading)}**", *map(markdown_text, lines)]
        self._writer.add_text(self._prefix + tag, "\n\n".join(paragraphs), step)


def _fill_histogram(histogram: Any, values: np.ndarray) -> None:
    low, high = values.min(), values.max()
    margin = 0.0 if high > low else max(abs(high), 1.0) * 1e-6
    counts, edges = np.histogram(values, _HISTOGRAM_BINS, (low - margin, high + margin))
    histogram.min, histogram.max, histogram.num = low, high, len(values)
    histogram.sum, histogram.sum_squares = values.sum(), values.dot(values)
    histogram.bucket_limit.extend(edges[1:].tolist())
    histogram.bucket.extend(counts.tolist())
