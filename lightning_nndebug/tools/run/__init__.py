"""``nndebug run``: run a script as Python would, with the suite on in either Trainer."""

import os
import runpy
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_nndebug.core import outcomes
from lightning_nndebug.errors import InputError
from lightning_nndebug.finding import Severity
from lightning_nndebug.tools.run import hooks

_OUR_FRAMES = (__name__, runpy.__name__)


def run(
    command: Sequence[str],
    is_module: bool,
    fail_on: Severity | None,
    suite: Callable[[], list[Any]],
) -> str | int | None:
    """Run the script in this process. Returns what to exit with.

    Args:
        command: The script or module, and its arguments.
        fail_on: Turn a status of 0 into 1 on a finding this grave, and if nothing was checked.
        suite: Makes the callbacks that ``NNDEBUG`` asks for.
    """
    target = command[0]
    _prepare(target, is_module)
    sys.argv = list(command)
    hooks.install(suite)
    # A file, since a fit may run in processes that the script starts.
    descriptor, name = tempfile.mkstemp(prefix="nndebug-outcomes-")
    os.close(descriptor)
    os.environ[outcomes.VARIABLE], process = name, os.getpid()
    try:
        status = _execute(target, is_module)
        # A launcher kills all ranks once one fails, and rank 0 may still be saving the model.
        if status or os.getpid() != process or os.environ.get("RANK", "0") != "0":
            return status
        found = outcomes.read(Path(name))
    finally:
        if os.getpid() == process:  # A child that the script has forked returns here too.
            Path(name).unlink(missing_ok=True)
    return _judge(found, fail_on) or status


def _prepare(target: str, is_module: bool) -> None:
    """Give it the ``sys.path`` that Python would, and refuse what cannot be run."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if not is_module:
        if not os.path.isfile(target):
            raise InputError(f"{target} is not a file; give the path of a Python script")
    # Only its first part, since looking for the rest would run that package.
    elif not (package := target.partition(".")[0]) or find_spec(package) is None:
        raise InputError(f"there is no module named {target!r}")


def _execute(target: str, is_module: bool) -> str | int | None:
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as request:
        return request.code
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in _OUR_FRAMES:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _judge(found: set[str], fail_on: Severity | None) -> int:
    failing = {outcomes.UNCHECKED, "error", fail_on}
    if not found:
        print("nndebug: no Trainer was watched, so nothing was checked.", file=sys.stderr)
    elif fail_on is not None and found & failing:
        print(f"nndebug: exit status 1, for --fail-on {fail_on}.", file=sys.stderr)
    return int(fail_on is not None and (not found or bool(found & failing)))
