"""Whether one batch in eval mode gives one loss on every rank, and if not, why."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from math import inf, isclose, isfinite
from typing import TypeVar

import torch
from torch import Tensor

from lightning_nndebug.backends.buffers import named_buffers
from lightning_nndebug.checks.ranks.probes import RankProbe
from lightning_nndebug.checks.ranks.rules import FixedBatch
from lightning_nndebug.core.cadence import next_fixed_batch
from lightning_nndebug.core.events import Batch, Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.model import user_attributes
from lightning_nndebug.core.probe import Interest
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.edits import OtherNumbers, with_running_statistics, without_dropout
from lightning_nndebug.recording.replay import Replay, replaying, require_current
from lightning_nndebug.recording.tape import Recording

T = TypeVar("T")

# Kernels that add in no fixed order stay well within this.
_TOLERANCE = 1e-3


def _agree(losses: list[float]) -> bool:
    return all(isclose(loss, losses[0], rel_tol=_TOLERANCE, abs_tol=1e-7) for loss in losses)


def _loss_in_eval_mode(
    replay: Replay, batch: list[Tensor], state: dict[int, Tensor], numbers: dict[float, float]
) -> float:
    given = {key: value.clone() for key, value in state.items()}
    edits = without_dropout, with_running_statistics, OtherNumbers(numbers)
    run = replay.run(replay.recording.inputs(batch), given, edits, seed=0)
    require_current(run.stale)
    total = sum(float(each.detach().sum()) for each in run.losses)
    if not isfinite(total):
        raise Unavailable("the training step gave no finite loss in eval mode")
    return total


class FixedBatchProbe(RankProbe):
    """Replays each rank's step with rank 0's batch: at the start, and ever more rarely."""

    makes = (FixedBatch,)

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._next_age: float = 0
        self._is_due = False
        self.close()

    def close(self) -> None:
        self._recording: Recording | None = None
        self._buffers: dict[str, Tensor] = {}
        self._statistics: dict[int, Tensor] = {}
        self._attributes: dict[str, Tensor] = {}

    def begin_sample(self, batch: Batch) -> None:
        self.close()
        run, modules = self.run, self.fit.modules
        self._is_due = run.age >= self._next_age
        if not self._is_due:
            return
        self._next_age = next_fixed_batch(run.age)
        # The state is noted now, since the step may replace it, and DDP overwrites the statistics.
        self._buffers = dict(named_buffers(modules))
        self._statistics = {
            id(self._buffers[name]): buffer.clone()
            for name, (_, buffer) in self.buffers().items()
            if self.is_statistic(name)
        }
        self._attributes = {n: v for n, v in user_attributes(modules) if isinstance(v, Tensor)}
        self._numbers = {
            (name, key): value
            for name, module in modules.items()
            for key, value in vars(module).items()
            if type(value) is float
        }

    def interest(self) -> Interest | None:
        return Interest(recording=True) if self._is_due and not self.fit.cannot_replay() else None

    def on_recording(self, recording: Recording) -> None:
        self._recording = recording

    def before_update(self, update: Update) -> None:
        if not self._is_due:
            return
        earlier, self._is_due = self.facts.get(FixedBatch), False
        reason = self.fit.cannot_replay() or "the start of a forward pass was not seen"
        recording = self._recording or Recording([], failure=reason)
        try:
            with ExitStack() as stack:
                replay = self._everywhere(lambda: stack.enter_context(replaying(recording)))
                result = self._experiment(replay)
        except Unavailable as error:
            self.facts.unmeasured[FixedBatch] = str(error)
            if earlier is None:
                self._next_age = inf
            return
        finally:
            self.close()
        if earlier is None or not (earlier.cause and earlier.at_start):
            self.facts.put(result)

    def _everywhere(self, work: Callable[[], T]) -> T:
        """A collective. If one rank cannot do the work, none goes on."""
        try:
            result, reason = work(), None
        except (Unavailable, torch.OutOfMemoryError) as error:
            reason = str(error).partition("\n")[0]
        if reason := next(filter(None, self.backend.all_gather(reason)), None):
            raise Unavailable(reason)
        return result

    def _experiment(self, replay: Replay) -> FixedBatch:
        """Every branch depends on shared values only, so all ranks take the same."""
        own = replay.recording.inputs()
        layouts = self.backend.all_gather([(tensor.shape, tensor.dtype) for tensor in own])
        if not own or any(layout != layouts[0] for layout in layouts):
            raise Unavailable("the ranks' batches are not tensors of the same shapes")
        batch, state = self._from_rank_zero(own), dict(self._statistics)

        def losses(numbers: dict[float, float]) -> list[float]:
            loss = self._everywhere(lambda: _loss_in_eval_mode(replay, batch, state, numbers))
            return self.backend.all_gather(loss)

        result = FixedBatch(self.run.step, losses({}), at_start=self.run.age == 0)
        if _agree(result.losses):
            return result
        names = self._take_rank_zeros(replay, self._buffers, state)
        if names and _agree(losses({})):
            return replace(result, cause="buffers", names=names)
        if (difference := self.compare(self.weights())[1]) is not None:
            return replace(result, cause="weights", names=difference.names)
        self._take_rank_zeros(replay, self._attributes, state)
        theirs = self.backend.broadcast(self._numbers)
        pairs = ((ours, theirs.get(key, ours)) for key, ours in self._numbers.items())
        if _agree(losses({ours: other for ours, other in pairs if other != ours})):
            return replace(result, cause="other")
        raise Unavailable("the step decides in Python, or draws from a generator of its own")

    def _from_rank_zero(self, own: list[Tensor]) -> list[Tensor]:
        # A device's tensor would be rebuilt on rank 0's device, and a view with all of its storage.
        sent = [tensor.to("cpu", copy=True) for tensor in own if self.backend.rank == 0]
        received = self.backend.broadcast(sent)
        return [theirs.to(ours.device) for theirs, ours in zip(received, own, strict=True)]

    def _take_rank_zeros(
        self, replay: Replay, tensors: dict[str, Tensor], state: dict[int, Tensor]
    ) -> list[str]:
        """Put rank 0's values into ``state`` where the step used one that differs. Names those."""
        values = {id(leaf.source): leaf.value for leaf in replay.leaves.values()} | state
        used = {name: values[id(t)] for name, t in tensors.items() if id(t) in values}
        _, difference = self.compare({n: (self.backend.everything, v) for n, v in used.items()})
        on_all = self.backend.all_gather(set(used))
        differing = difference.names if difference else []
        names = [name for name in differing if all(name in has for has in on_all)]
        sent = self._from_rank_zero([used[name] for name in names])
        state.update({id(tensors[name]): value for name, value in zip(names, sent, strict=True)})
        return names
