"""Brings a fit's findings from the processes that ``ddp_spawn`` starts back to their parent.

The Trainer's ``state`` returns from a fit that succeeds, and carries them. Nothing returns from
one that raises, so each process then leaves a file that only its parent will look for.
"""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import psutil

from lightning_nndebug.backends.select import is_named
from lightning_nndebug.finding import Finding, Findings
from lightning_nndebug.storage import json_text

_VERSION = 1


def is_spawned(trainer: Any) -> bool:
    return is_named(trainer.strategy.launcher, "_MultiProcessingLauncher")


def ignore_termination() -> None:
    """In a spawned process that is about to exit with an error.

    Its parent sends SIGTERM once any other has exited. Lightning answers that with a collective,
    which would raise in the middle of our summary.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _path(parent: int, child: int) -> Path:
    # Process ids are used again; with its time of birth, the parent's is unique.
    born = round(psutil.Process(parent).create_time())
    return Path(tempfile.gettempdir(), f"nndebug-{parent}-{born}-{child}.json")


def hand_over(trainer: Any, findings: Findings, failed: bool) -> None:
    """In a spawned process, once its fit is over."""
    trainer.state.nndebug_findings = findings
    parent = multiprocessing.parent_process()
    if failed and parent is not None and parent.pid is not None:
        stored = json_text.dumps({"version": _VERSION, "findings": findings})
        path = _path(parent.pid, os.getpid())
        path.unlink(missing_ok=True)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(stored)


def handed_over(trainer: Any) -> Findings | None:
    """In the parent: what the processes of the latest fit found. None if none has told."""
    state = trainer.state
    children = [process.pid for process in trainer.strategy.launcher.procs]
    is_news = getattr(state, "nndebug_children", None) != children
    if trainer.interrupted and state.fn == "fit" and is_news:
        state.nndebug_children = children
        taken = (_take(_path(os.getpid(), child)) for child in children)
        left = [found for found in taken if found is not None]
        state.nndebug_findings = next(filter(None, left), []) if left else None
    found = getattr(state, "nndebug_findings", None)
    return None if found is None else Findings(found)


def _take(path: Path) -> list[Finding] | None:
    try:
        stored = json_text.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # The process was killed first.
        return None
    finally:
        path.unlink(missing_ok=True)
    return [Finding.from_dict(finding) for finding in stored["findings"]]
