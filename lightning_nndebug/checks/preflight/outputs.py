"""What the modules return in a replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_nndebug.backends.batch import first_float, first_rows, row_count
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import is_layer
from lightning_nndebug.core.probe import Interest, Probe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.edits import FewerRows
from lightning_nndebug.recording.memory import memory_of
from lightning_nndebug.recording.player import Edit
from lightning_nndebug.recording.replay import Replay, require_current
from lightning_nndebug.recording.tape import Call, tensors_in


@dataclass
class Output:
    """What one call of a module returned.

    Attributes:
        depends_on_mode: Whether code that branches on ``training`` ran since the output before.
    """

    name: str
    value: Tensor
    depends_on_mode: bool


class Outputs(Probe):
    """Keeps the output of every module, or of just the last layer with weights.

    Args:
        copies: False in a replay that has ``before_call`` among its edits, and so needs fewer.
    """

    def __init__(self, fit: Fit, every_module: bool, copies: bool = True) -> None:
        super().__init__(fit)
        self.found: list[Output] = []
        self._every_module = every_module
        self._copies = copies

    def on_module(self, forward: ForwardPass, name: str, module: nn.Module, output: Any) -> None:
        weighted = is_layer(module) and next(module.parameters(), None) is not None
        value = first_float(output) if name and (weighted or self._every_module) else None
        if value is not None:
            if not self._every_module:
                self.found.clear()
            value = value.detach().clone() if self._copies else value.detach()
            self.found.append(Output(name, value, forward.depends_on_mode))
            forward.depends_on_mode = False

    def before_call(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
        if call.written:
            at_risk = {each for tensor in tensors_in((args, kwargs)) for each in memory_of(tensor)}
            for output in self.found:
                if not at_risk.isdisjoint(memory_of(output.value)):
                    output.value = output.value.clone()


class ReplayedPass(ForwardPass):
    """Needs no hooks, since the replay shows it each call and module."""

    def __enter__(self) -> "ReplayedPass":
        return self


class Rows(NamedTuple):
    """A batch for a replay, with what that needs to take it."""

    tensors: list[Tensor]
    share: Fraction = Fraction(1)
    edits: tuple[Edit, ...] = ()

    def edited(self, *edits: Edit) -> "Rows":
        return self._replace(edits=(*self.edits, *edits))


def trace(
    fit: Fit,
    replay: Replay,
    rows: Rows,
    every_module: bool = False,
    given: Mapping[int, Tensor] = {},
    must_be_current: bool = True,
) -> tuple[ForwardPass, list[Output]]:
    """Replay the step forward. Returns the pass and the modules' outputs."""
    batch, outputs = replay.recording.inputs(rows.tensors), Outputs(fit, every_module, copies=False)
    forward = ReplayedPass(fit.names, batch, [(outputs, Interest(None, lineage=True))])
    run = replay.run(batch, given, (*rows.edits, outputs.before_call), forward, rows.share)
    require_current(run.stale if must_be_current else None)
    forward.losses = [loss.detach() for loss in run.losses]
    forward.__exit__()
    return forward, outputs.found


def fewer_rows(fit: Fit, replay: Replay, count: int) -> Rows | None:
    """The first rows of the batch, if it has more and the recorded calls can do without them."""
    recording = replay.recording
    batch = recording.inputs()
    rows = row_count(batch)
    if rows is None or rows <= count or fit.run.plan.batch_size not in (None, rows):
        return None
    # Labels that the step made from a list or an array would keep all of their rows.
    constants = (replay.leaves[slot].value for slot in recording.constants & replay.leaves.keys())
    if any(not value.is_nested and value.shape[:1] == (rows,) for value in constants):
        return None
    smaller = Rows(first_rows(batch, count), Fraction(count, rows), (FewerRows(rows, count),))
    try:
        inputs = recording.inputs(smaller.tensors)
        run = replay.run(inputs, edits=smaller.edits, share=smaller.share)
    except Unavailable:
        return None
    return smaller if run.stale is None and all(x.isfinite().all() for x in run.losses) else None
