"""What the two guards share: the count of skipped steps, and their captures."""

from collections.abc import Callable, Iterable

from lightning_nndebug.checks.non_finite.inquiry import Saved
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.run import OVERFLOW
from lightning_nndebug.finding import Notice
from lightning_nndebug.thresholds import Thresholds


class Guard(Check):
    """Both guards report the same totals, whichever of them skipped."""

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
        capture: bool = False,
    ) -> None:
        super().__init__(thresholds, every_n_steps, ignore)
        if not isinstance(capture, bool):
            raise TypeError(f"capture must be True or False, got {capture!r}.")
        self.capture = capture
        self._saved: list[Saved] = []

    def reset(self, fit: Fit) -> None:
        self._saved = []
        self._steps_logged = 0
        self._failed: set[str] = set()

    def _attempt(self, monitor: Monitor, what: str, work: Callable[[], object]) -> bool:
        """Do work that must not cost the guard its skips. After a failure it is left out."""
        if what not in self._failed and not monitor.ranks.attempt(what, work):
            self._failed.add(what)
        return what not in self._failed

    def window_scalars(self, fit: Fit) -> dict[str, float]:
        tracks = fit.run.tracks
        steps = sum(track.count for track in tracks)
        if steps == self._steps_logged:
            return {}
        self._steps_logged = steps
        values: dict[str, float] = {"nndebug/skipped_steps": sum(track.skipped for track in tracks)}
        if fit.backend.scaler is not None or fit.backend.engine_scale:
            values["nndebug/scaler_overflows"] = sum(track.outcomes[OVERFLOW] for track in tracks)
        return values

    def conclude(self, monitor: Monitor) -> list[str]:
        tracks = monitor.run.tracks
        skipped = sum(track.skipped for track in tracks)
        overflows = sum(track.outcomes[OVERFLOW] for track in tracks)
        notices = [
            *([f"Steps skipped: {skipped}."] if skipped else []),
            *(f"Training data of a bad step is saved in {s.path}." for s in self._saved if s.path),
            *(f"A bad step could not be saved: {s.failure}." for s in self._saved if s.failure),
        ]
        routine = [f"Overflows that the loss scaler handled: {overflows}."] if overflows else []
        return [*map(Notice, notices), *routine]
