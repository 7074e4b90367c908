"""RankConsistency."""

from typing import TYPE_CHECKING

from lightning_nndebug.backends.distributed import Distributed
from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.measure.graph import GraphProbe
from lightning_nndebug.measure.ranks import CopiesProbe
from lightning_nndebug.measure.ranks_data import FeedingProbe
from lightning_nndebug.measure.ranks_loss import FixedBatchProbe
from lightning_nndebug.rules.ranks import RANK_RULES, agreements, rank_loss

if TYPE_CHECKING:
    from lightning_nndebug.core.monitor import Monitor


class RankConsistency(DebugCallback):
    """Check that the ranks train one model, each on data of its own. Idle on one process.

    Replicated weights, reduced gradients and buffers are compared by hashes of every bit. Rank 0's
    batch runs through a replay of each rank's step, in eval mode. The summary states what was found
    equal, and the effective batch size.

    Reports ``rank-divergence``, ``rank-buffers``, ``rank-loss``, ``rank-data``, ``rank-noise`` and
    ``batch-config``.

    Args:
        every_n_steps: Optimizer steps between comparisons. None widens the spacing from 1 to 500
            as the run goes on. The weights are also compared at the end.

    Example:
        >>> trainer = Trainer(callbacks=[RankConsistency()], strategy="ddp", devices=2)
    """

    rules = RANK_RULES

    def reset(self, fit: Fit) -> None:
        # On one process these rules are neither checked nor missed.
        vars(self)["rules"] = RANK_RULES if fit.backend.world_size > 1 else ()

    def probes(self, fit: Fit) -> list[Probe]:
        backend = fit.backend
        if not (isinstance(backend, Distributed) and self.rules):
            return []
        probes = [
            CopiesProbe(fit, backend, thins=self.every_n_steps is None),
            FeedingProbe(fit, backend),
            GraphProbe(fit),
        ]
        # It records and replays steps, so silencing the rule also spares that time.
        if not fit.history.ignores(rank_loss.id):
            probes.append(FixedBatchProbe(fit, backend))
        return probes

    def conclude(self, monitor: "Monitor") -> list[str]:
        return agreements(monitor.history.ranks) if self.rules else []
