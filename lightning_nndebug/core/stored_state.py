"""What a checkpoint holds of a fit. Findings are left out: the fault may be mended on resuming."""

from typing import Any

from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.errors import NNDebugError

STATE_VERSION = 1


def empty_state() -> dict[str, Any]:
    """Of a fit whose monitor is off."""
    return {"version": STATE_VERSION, "tracks": [], "checks": {}}


def state_of(monitor: Monitor) -> dict[str, Any]:
    monitor.meter.drain()
    return {
        "version": STATE_VERSION,
        "tracks": [track.state() for track in monitor.history.tracks],
        "checks": {type(check).__name__: check.state() for check in monitor.roster.checks},
    }


def restore(monitor: Monitor, state: dict[str, Any]) -> None:
    """Take back what ``state_of`` returned, before the first batch."""
    if state["version"] > STATE_VERSION:
        raise NNDebugError(
            f"The checkpoint holds callback state of version {state['version']}, and this "
            f"release reads up to {STATE_VERSION}. Upgrade lightning_nndebug."
        )
    for track, stored in zip(monitor.history.tracks, state["tracks"], strict=False):
        track.restore(stored)
    for check in monitor.roster.checks:
        if stored := state["checks"].get(type(check).__name__):
            check.restore(stored)
