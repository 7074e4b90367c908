"""Scalars, histograms and text for TensorBoard."""

from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary as Event

from lightning_nndebug.cadence import Thinning
from lightning_nndebug.facts import Overfit
from lightning_nndebug.finding import Finding, Summary
from lightning_nndebug.measure.probe import Sample
from lightning_nndebug.output.console import summary_lines
from lightning_nndebug.output.loggers import Series, layer_tag
from lightning_nndebug.output.sink import Sink
from lightning_nndebug.output.text import markdown_text

_HISTOGRAM_BINS = 24


class TensorBoardSink(Sink):
    """Writes through a ``torch.utils.tensorboard.SummaryWriter``.

    Args:
        prefix: Goes before every tag, as the logger's ``prefix`` does.
    """

    def __init__(self, writer: Any, prefix: str = "") -> None:
        self._writer = writer
        self._prefix = prefix
        self._series = Series()
        # A histogram costs as much to write as a dozen scalars.
        self._histograms = Thinning(1.0, most=2000)

    def _write(self, event: Event, step: int) -> None:
        self._writer._get_file_writer().add_summary(event, step)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        # One event for all of them is ten times cheaper than one each.
        event = Event()
        add = event.value.add
        for tag, value in values.items():
            add(tag=self._prefix + tag, simple_value=value)
        self._write(event, step)

    def sample(self, sample: Sample) -> None:
        if values := self._series.scalars(sample):
            self.scalars(sample.step, values)
        if sample.histograms and self._histograms.admits(sample.step + 1):
            event = Event()
            for name, elements in sample.histograms.items():
                if len(elements):
                    tag = self._prefix + layer_tag("activations", name)
                    _fill_histogram(event.value.add(tag=tag).histo, elements.astype(float))
            self._write(event, sample.step)

    def preflight(self, result: Overfit) -> None:
        for step, loss in enumerate(result.curve):
            self.scalars(step, {"nndebug_preflight/loss": loss})

    def finding(self, finding: Finding, is_cause: bool) -> None:
        heading = finding.heading if is_cause else f"{finding.heading} (a symptom)"
        self._text(f"nndebug/findings/{finding.rule}", heading, finding.details, finding.step)

    def finish(self, summary: Summary) -> None:
        self._text("nndebug/summary", summary.verdict, summary_lines(summary), summary.last_step)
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
