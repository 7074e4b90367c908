"""Leaves ``report.html`` behind every fit."""

from lightning_nndebug.core.sink import Sink
from lightning_nndebug.finding import Summary
from lightning_nndebug.output.record_reader import read_run
from lightning_nndebug.output.run_record import RecordSink
from lightning_nndebug.storage.location import Location


class ReportSink(Sink):
    """Builds the report from the record, as ``nndebug report`` does. Goes after the record's sink.

    Attributes:
        path: The report, once it is written.
    """

    def __init__(self, record: RecordSink) -> None:
        self.path: Location | None = None
        self._record = record

    def finish(self, summary: Summary) -> None:
        if self._record.complete is not None:
            from lightning_nndebug.output.report import page  # Only a fit's end needs it.

            self.path = page.write_html(read_run(self._record.complete, for_report=True))
