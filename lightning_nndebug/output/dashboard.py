"""Our charts in TensorBoard's Custom Scalars tab, after those of the user.

TensorBoard shows only a run's latest layout, so ours must repeat the one before it.
"""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG
from torch.utils.tensorboard.summary import custom_scalars

from lightning_nndebug.core.sink import PROBLEMS
from lightning_nndebug.storage.location import Location, children, locate

_CATEGORY = "nndebug"
_ANY_OPTIMIZER = r"nndebug(_optimizer\d+)?"
_CHARTS = {
    "Problems": PROBLEMS,
    "Gradient norm: max, mean, last": f"{_ANY_OPTIMIZER}/grad_norm_(max|mean|last)",
    "Share of steps clipped": f"{_ANY_OPTIMIZER}/clipped_share",
    "Skipped steps": "nndebug/(skipped_steps|scaler_overflows)",
    "Update / weight, median layer": "nndebug/update_ratio",
    "Dead units, worst layer": "nndebug/dead_units_max",
    "Learning rate": f"{_ANY_OPTIMIZER}/learning_rate",
    "Pre-flight loss on one batch": "nndebug_preflight/loss",
}
# In an event file, a record is its length, a checksum of that, the event, and a checksum of that.
_HEADER, _CHECKSUM = struct.Struct("<QI"), 4
_LARGEST_LAYOUT = 2**20


class Dashboard:
    """Has a chart once that has data.

    Args:
        prefix: Goes before every tag.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._seen: set[str] = set()
        self._filled: set[str] = set()
        self._shown: set[str] = set()

    def note(self, tags: Iterable[str]) -> None:
        for tag in set(tags) - self._seen:
            self._seen.add(tag)
            self._filled.update(t for t, pattern in _CHARTS.items() if re.fullmatch(pattern, tag))

    def update(self, file_writer: Any) -> None:
        if self._filled == self._shown:
            return
        self._shown = set(self._filled)
        file_writer.flush()
        try:
            earlier = _latest_layout(locate(file_writer.get_logdir()))
        except OSError:  # A store may allow writing only. The user's layout counts for more.
            return
        charts = {
            title: ["Multiline", [f"^{re.escape(self._prefix)}{pattern}$"]]
            for title, pattern in _CHARTS.items()
            if title in self._shown
        }
        summary = custom_scalars({_CATEGORY: charts})
        stored = summary.value[0].tensor.string_val
        theirs = [category for category in earlier.category if category.title != _CATEGORY]
        ours = Layout.FromString(stored[0]).category
        stored[0] = Layout(category=[*theirs, *ours]).SerializeToString()
        file_writer.add_summary(summary)


def _latest_layout(folder: Location) -> Any:
    files = children(folder, "events.out.tfevents.")
    for file in sorted(files, key=lambda file: file.name, reverse=True):  # By the time in the name.
        if layouts := list(_layouts(file)):
            return Layout.FromString(layouts[-1])
    return Layout()


def _layouts(file: Location) -> Iterator[bytes]:
    """TensorBoard's own reader verifies each byte in Python, which takes minutes for a long run."""
    tag = CONFIG_SUMMARY_TAG.encode()
    with file.open("rb") as stream:
        while len(header := stream.read(_HEADER.size)) == _HEADER.size:
            length, _ = _HEADER.unpack(header)
            record = stream.read(length) if length <= _LARGEST_LAYOUT else b""
            stream.seek(length - len(record) + _CHECKSUM, os.SEEK_CUR)
            if len(record) == length and tag in record:
                values = Event.FromString(record).summary.value
                yield from (v.tensor.string_val[0] for v in values if v.tag == CONFIG_SUMMARY_TAG)
