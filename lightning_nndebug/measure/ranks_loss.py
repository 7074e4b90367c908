"""Whether one batch in eval mode gives one loss on every rank, and if not, why."""

import pickle
from dataclasses import replace
from math import inf, isclose, isfinite
from typing import Any

from torch import Tensor

from lightning_nndebug.backends.buffers import set_buffers
from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.backends.sandbox import isolated, reseed
from lightning_nndebug.cadence import OPENING_STEPS
from lightning_nndebug.errors import Unavailable, describe, why_not
from lightning_nndebug.facts.ranks import FixedBatch
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.batch import map_tensors, tensors
from lightning_nndebug.measure.ranks import RankProbe

# Kernels that add in no fixed order stay well within this.
_TOLERANCE = 1e-3
_GROWTH = 8


def _agree(losses: list[float]) -> bool:
    return all(isclose(loss, losses[0], rel_tol=_TOLERANCE, abs_tol=1e-7) for loss in losses)


class FixedBatchProbe(RankProbe):
    """Runs rank 0's batch on a copy of each rank's model: at the start, and ever more rarely."""

    topics = ("rank_loss",)

    def __init__(self, fit: Fit, backend: Distributed) -> None:
        super().__init__(fit, backend)
        self._next_age: float = 0

    def begin_sample(self, batch: Any) -> None:
        history, earlier = self.history, self.ranks.fixed_batch
        if history.age < self._next_age:
            return
        self._next_age = max(OPENING_STEPS - 1, history.age * _GROWTH)
        try:
            result = self._experiment(batch)
        except Unavailable as error:
            history.unmeasured["rank_loss"] = str(error)
            if earlier is None:
                self._next_age = inf
            return
        if earlier is None or not (earlier.cause and earlier.at_start):
            self.ranks.fixed_batch = result
            history.touch("rank_loss")

    def _experiment(self, own_batch: Any) -> FixedBatch:
        """Every branch depends on shared values only, so all ranks take the same."""
        batch = self._from_rank_zero(own_batch)
        losses = self._losses(batch, {})
        result = FixedBatch(self.history.step, losses, at_start=self.history.age == 0)
        if _agree(losses):
            return result
        buffers = self.buffers()
        if (difference := self.compare(buffers)[1]) is not None:
            sent = self._from_rank_zero({name: buffers[name][1] for name in difference.names})
            if _agree(self._losses(batch, sent)):
                return replace(result, cause="buffers", names=difference.names)
        if (difference := self.compare(self.weights())[1]) is not None:
            return replace(result, cause="weights", names=difference.names)
        again = self._losses(batch, {}, runs=2)
        if not all(_agree(list(pair)) for pair in zip(losses, again, strict=True)):
            raise Unavailable("the training step draws noise from a generator of its own")
        return replace(result, cause="other")

    def _from_rank_zero(self, value: Any) -> Any:
        message: Any = None
        if self.backend.rank == 0:
            try:
                # A device's tensor would be rebuilt on rank 0's device.
                on_host = map_tensors(value, lambda tensor: tensor.to("cpu", copy=True))
                message = pickle.dumps((on_host, [tensor.is_cpu for tensor in tensors(value)]))
            except Exception as error:  # The batch may hold any object of the user's.
                message = f"the batch cannot be sent to other ranks: {describe(error)}"
        message = self.backend.broadcast(message)
        if isinstance(message, str):
            raise Unavailable(message)
        on_host, stays = pickle.loads(message)
        staying = {t.data_ptr() for t, stay in zip(tensors(on_host), stays, strict=True) if stay}
        return map_tensors(
            on_host, lambda t: t if t.data_ptr() in staying else t.to(self.fit.device)
        )

    def _losses(self, batch: Any, buffers: dict[str, Tensor], runs: int = 1) -> list[float]:
        outcome: float | str
        try:
            outcome = self._loss(batch, buffers, runs)
        except Exception as error:  # The copy runs the user's code, which may raise anything.
            outcome = why_not(error)
        outcomes = self.backend.all_gather(outcome)
        if reason := next((each for each in outcomes if isinstance(each, str)), None):
            raise Unavailable(reason)
        return [float(loss) for loss in outcomes]

    def _loss(self, batch: Any, buffers: dict[str, Tensor], runs: int) -> float:
        self.fit.require_rewindable()
        with isolated(self.fit.device):
            sandbox = self.fit.sandbox(share_weights=True)
            set_buffers(sandbox.model, buffers)
            sandbox.model.eval()
            for _ in range(runs):
                reseed(self.fit.device)
                losses = sandbox.run(map_tensors(batch))
            loss = sum(float(each.detach().sum()) for each in losses)
        if not losses or not isfinite(loss):
            raise Unavailable("the training step gave no finite loss in eval mode")
        return loss
