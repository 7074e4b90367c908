"""What the two guards share: the count of skipped steps."""

from typing import TYPE_CHECKING

from lightning_nndebug.check import Check
from lightning_nndebug.fit import Fit
from lightning_nndebug.record import OVERFLOW

if TYPE_CHECKING:
    from lightning_nndebug.monitor import Monitor


class Guard(Check):
    """Both guards report the same totals, whichever of them skipped."""

    def window_scalars(self, fit: Fit) -> dict[str, float]:
        tracks = fit.history.tracks
        values: dict[str, float] = {"nndebug/skipped_steps": sum(track.skipped for track in tracks)}
        if fit.backend.scaler is not None:
            values["nndebug/scaler_overflows"] = sum(track.outcomes[OVERFLOW] for track in tracks)
        return values

    def conclude(self, monitor: "Monitor") -> list[str]:
        tracks = monitor.history.tracks
        counts = {
            "Steps skipped": sum(track.skipped for track in tracks),
            "Overflows that the loss scaler handled": sum(t.outcomes[OVERFLOW] for t in tracks),
        }
        return [f"{what}: {count}." for what, count in counts.items() if count]
