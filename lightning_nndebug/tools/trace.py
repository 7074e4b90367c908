"""One traced forward pass of a sandbox."""

from typing import Any

from lightning_nndebug.backends.batch import first_rows, map_tensors, row_count
from lightning_nndebug.checks.preflight.outputs import Output, Outputs
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import Names
from lightning_nndebug.core.probe import Interest
from lightning_nndebug.sandbox.run import Sandbox, reseed


def trace(
    fit: Fit, sandbox: Sandbox, batch: Any, every_module: bool = False
) -> tuple[ForwardPass, list[Output]]:
    """Run the step forward with fixed noise.

    Returns the pass, and the output of every module or of just the last layer with weights.
    """
    batch, outputs = map_tensors(batch), Outputs(fit, every_module)
    reseed(fit.device)
    interests = [(outputs, Interest(modules=None, lineage=True))]
    with ForwardPass(Names(sandbox.model), batch, interests) as forward:
        forward.losses = [loss.detach() for loss in sandbox.run(batch)]
    return forward, outputs.found


def fewer_rows(fit: Fit, sandbox: Sandbox, batch: Any, count: int) -> Any:
    """The first rows of the batch, or all of it if the step cannot do with fewer."""
    rows = row_count(batch)
    if rows is None or rows <= count or fit.history.plan.batch_size not in (None, rows):
        return batch
    smaller = first_rows(batch, count)
    try:
        sandbox.run(map_tensors(smaller))
    except Exception:
        return batch
    return smaller
