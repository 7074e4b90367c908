"""What a checkpoint holds of a fit. Findings are left out: the fault may be mended on resuming."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_nndebug.core.events import Load, Save
from lightning_nndebug.core.listeners import Listeners, Stateful
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.errors import NNDebugError

STATE_VERSION = 1
EMPTY_STATE: Mapping[str, Any] = {"version": STATE_VERSION, "tracks": [], "checks": {}}


def save(monitor: Monitor, event: Save) -> dict[str, Any]:
    """Under ``checks`` goes what each check and each probe keeps, by the name of its class."""
    monitor.meter.drain()
    kept: dict[str, Any] = {type(check).__name__: {} for check in monitor.roster.members}
    for listeners, member in _keepers(monitor):
        for state in listeners.among([member], Stateful.on_save, event):
            kept[type(member).__name__] = state
    tracks = [track.state() for track in monitor.run.tracks]
    return {"version": STATE_VERSION, "tracks": tracks, "checks": kept}


def load(monitor: Monitor, event: Load) -> None:
    """Before the first batch. The event's state is what ``save`` returned, or empty."""
    state = event.state or EMPTY_STATE
    if state["version"] > STATE_VERSION:
        raise NNDebugError(
            f"The checkpoint holds callback state of version {state['version']}, and this "
            f"release reads up to {STATE_VERSION}. Upgrade lightning_nndebug."
        )
    for track, stored in zip(monitor.run.tracks, state["tracks"], strict=False):
        track.restore(stored)
    for listeners, member in _keepers(monitor):
        own = state["checks"].get(type(member).__name__, {})
        listeners.among([member], Stateful.on_load, replace(event, state=own))


def _keepers(monitor: Monitor) -> list[tuple[Listeners[Any], Stateful]]:
    return [(group, each) for group in (monitor.roster, monitor.sampler) for each in group.members]
