"""The callbacks that only watch: each names its rules."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.checks.activations.probes import ActivationProbe
from lightning_nndebug.checks.activations.rules import activation_scale
from lightning_nndebug.checks.data.repeats import FingerprintProbe
from lightning_nndebug.checks.data.rules import (
    constant_target,
    repeated_batch,
    target_leak,
)
from lightning_nndebug.checks.data.scale import input_scale, target_scale
from lightning_nndebug.checks.decay.rules import decay_exemption
from lightning_nndebug.checks.evaluation.rules import eval_mode, overfitting, validation_not_finite
from lightning_nndebug.checks.feeding.rules import FEEDING_RULES
from lightning_nndebug.checks.gradients.flow import gradients_not_zeroed
from lightning_nndebug.checks.loss.rules import double_softmax, loss_broadcast, softmax_mismatch
from lightning_nndebug.checks.objective.rules import OBJECTIVE_RULES
from lightning_nndebug.checks.optimizer.rules import constant_clipping, lr_too_high, lr_too_low
from lightning_nndebug.checks.optimizer.schedule import lr_schedule
from lightning_nndebug.checks.order.rules import borrowed_gradient, clipping_moment
from lightning_nndebug.checks.progress.rules import (
    labels_unrelated,
    latent_ignored,
    loss_constant,
    loss_diverges,
    loss_oscillates,
)
from lightning_nndebug.checks.ranks.batches import RankBatches
from lightning_nndebug.checks.ranks.fixed_batch import FixedBatchProbe
from lightning_nndebug.checks.ranks.probes import ReplicaProbe
from lightning_nndebug.checks.ranks.rules import (
    RANK_RULES,
    FixedBatch,
    Replicas,
    agreements,
    rank_loss,
)
from lightning_nndebug.checks.resources.rules import data_wait, graph_retained
from lightning_nndebug.checks.splits.rules import statistics_misfit
from lightning_nndebug.checks.steps.rules import IN_THE_LOSS, IN_THE_MODEL
from lightning_nndebug.checks.units.rules import dead_units, saturated_units, symmetric_init
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.rule import Rule
from lightning_nndebug.thresholds import Thresholds, listed


class DataCheck(DebugCallback):
    """Check the inputs and targets as the first layer and the loss really receive them.

    It also looks at how the loader feeds them: repeats, order, lost samples, masks that are out of
    line, and a data set that changes. ``nndebug explain`` lists the rules.
    """

    rules = (
        input_scale, target_scale, constant_target, target_leak, repeated_batch, data_wait,
        statistics_misfit, *FEEDING_RULES,
    )  # fmt: skip

    def probes(self, fit: Fit) -> list[Probe]:
        return [FingerprintProbe(fit)]


class ModelCheck(DebugCallback):
    """Check the model's mode, its initial weights, its axes and what its attributes hold on to.

    It also reads the first step for results that are dropped, and for types that are too narrow.
    """

    rules = (eval_mode, symmetric_init, *IN_THE_MODEL, graph_retained)


class LossCheck(DebugCallback):
    """Check what the loss is given, and follow it against the loss of guessing.

    It reads each term off the first step: what it compares, and where its gradient goes.
    """

    rules = (
        double_softmax, softmax_mismatch, loss_broadcast, labels_unrelated, validation_not_finite,
        overfitting, loss_diverges, loss_oscillates, loss_constant, latent_ignored, *IN_THE_LOSS,
        *OBJECTIVE_RULES,
    )  # fmt: skip


class OptimizerCheck(DebugCallback):
    """Check the learning rate, its schedule, clipping, weight decay and ``zero_grad``."""

    rules = (
        gradients_not_zeroed, lr_schedule, lr_too_high, lr_too_low, constant_clipping,
        clipping_moment, borrowed_gradient, decay_exemption,
    )  # fmt: skip


class DeadReLU(DebugCallback):
    """Report ReLU units that have stopped firing.

    A unit is a feature or a channel. It is dead once it has been zero for 256 sampled inputs in a
    row. Calls such as ``F.relu`` are seen too; frozen layers are not judged.

    Logs ``nndebug/dead_units_max`` and ``nndebug_dead/<layer>``. Reports ``dead-units``.

    Example:
        >>> trainer = Trainer(callbacks=[DeadReLU(every_n_steps=20)])
    """

    rules = (dead_units,)


class ActivationStats(DebugCallback):
    """Log the mean, std, min, max and share of zeros of the layers' outputs.

    The statistics of an output with over 4,096 elements come from a fixed sample of 2,048.
    Masked values of ``-inf`` are left out.

    Logs ``nndebug_activation_<statistic>/<layer>``, and histograms in TensorBoard. Reports
    ``activation-scale`` and ``saturated-units``.

    Args:
        layers: Glob patterns for module names or class names, and module types. By default up to
            32 layers, spread evenly through the model.

    Example:
        >>> trainer = Trainer(callbacks=[ActivationStats(layers=["encoder.*.mlp", nn.Conv2d])])
    """

    rules = (activation_scale, saturated_units)

    def __init__(
        self,
        thresholds: Thresholds | None = None,
        every_n_steps: int | None = None,
        ignore: Iterable[str] = (),
        layers: Sequence[str | type[nn.Module]] | None = None,
    ) -> None:
        super().__init__(thresholds, every_n_steps, ignore)
        self.layers = None if layers is None else listed(layers)
        for entry in self.layers or ():
            is_module_type = isinstance(entry, type) and issubclass(entry, nn.Module)
            if not (isinstance(entry, str) or is_module_type):
                raise TypeError(f"layers must hold name patterns or module types, got {entry!r}.")
        if self.layers == []:
            raise ValueError("layers must not be empty. Pass None for the default choice.")

    def _chooses(self, name: str, module: nn.Module) -> bool:
        return any(
            isinstance(module, entry)
            if isinstance(entry, type)
            else fnmatchcase(name, str(entry)) or type(module).__name__ == entry
            for entry in self.layers or ()
        )

    def probes(self, fit: Fit) -> list[Probe]:
        return [ActivationProbe(fit, None if self.layers is None else self._chooses)]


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

    def rules_in(self, fit: Fit) -> Sequence[Rule]:
        return super().rules_in(fit) if fit.backend.world_size > 1 else ()

    def probes(self, fit: Fit) -> list[Probe]:
        if not self.rules_in(fit):
            return []
        replicas = ReplicaProbe(fit, thins=self.every_n_steps is None)
        # It records and replays steps, so silencing the rule also spares that time.
        return [replicas] if fit.run.ignores(rank_loss.id) else [replicas, FixedBatchProbe(fit)]

    def conclude(self, monitor: Monitor) -> list[str]:
        facts = monitor.facts
        return agreements(facts[Replicas], facts[RankBatches], facts.get(FixedBatch))
