"""The order of causes: the one list of all rules."""

from lightning_nndebug.checks.activations.rules import activation_scale
from lightning_nndebug.checks.copies.rules import (
    best_not_kept,
    copy_is_live,
    copy_out_of_step,
    freeze_without_effect,
    frozen_statistics,
    lost_state,
)
from lightning_nndebug.checks.data.rules import (
    constant_target,
    repeated_batch,
    target_leak,
)
from lightning_nndebug.checks.data.scale import input_scale, target_scale
from lightning_nndebug.checks.decay.rules import decay_exemption
from lightning_nndebug.checks.evaluation.rules import eval_mode, overfitting, validation_not_finite
from lightning_nndebug.checks.feeding import rules as feeding
from lightning_nndebug.checks.gradients.flow import (
    gradients_not_zeroed,
    no_gradient,
    not_in_optimizer,
)
from lightning_nndebug.checks.gradients.rules import exploding_gradient, vanishing_gradient
from lightning_nndebug.checks.gradients.spikes import gradient_spike
from lightning_nndebug.checks.loading.rules import LOADING_RULES
from lightning_nndebug.checks.loss.rules import double_softmax, loss_broadcast, softmax_mismatch
from lightning_nndebug.checks.non_finite.rules import non_finite
from lightning_nndebug.checks.objective.rules import OBJECTIVE_RULES
from lightning_nndebug.checks.optimizer.rules import constant_clipping, lr_too_high, lr_too_low
from lightning_nndebug.checks.optimizer.scaler import LOOP_RULES
from lightning_nndebug.checks.optimizer.schedule import lr_schedule
from lightning_nndebug.checks.optimizer.updates import updates_rounded_away, weights_frozen
from lightning_nndebug.checks.order.rules import borrowed_gradient, clipping_moment
from lightning_nndebug.checks.parameters.rules import unregistered_parameter, weight_scale
from lightning_nndebug.checks.preflight.rules import batch_mixing, cannot_overfit, future_leak
from lightning_nndebug.checks.progress.rules import (
    labels_unrelated,
    latent_ignored,
    loss_constant,
    loss_diverges,
    loss_oscillates,
)
from lightning_nndebug.checks.ranks.rules import RANK_RULES
from lightning_nndebug.checks.resources.rules import data_wait, graph_retained
from lightning_nndebug.checks.scores.bookkeeping import (
    monitor_direction,
    rows_dropped,
    score_formula,
    score_stuck,
    stale_metric,
    validation_skipped,
)
from lightning_nndebug.checks.scores.rules import class_numbering, wrong_score
from lightning_nndebug.checks.splits.rules import (
    split_of_the_test,
    statistics_misfit,
    validation_changes,
    validation_constant,
    validation_scale,
)
from lightning_nndebug.checks.steps import rules as steps
from lightning_nndebug.checks.tokens.rules import TOKEN_RULES
from lightning_nndebug.checks.units.rules import dead_units, saturated_units, symmetric_init
from lightning_nndebug.core.rule import Rule

# Causes before their effects.
_BY_PRECEDENCE = (
    # Exact faults.
    feeding.no_batches, *RANK_RULES, *LOOP_RULES,
    repeated_batch, constant_target, feeding.data_changes, feeding.mask_misaligned,
    feeding.mask_blended,
    softmax_mismatch, future_leak, steps.target_overwritten, target_leak, *TOKEN_RULES,
    steps.narrow_type, statistics_misfit, input_scale, steps.output_range, target_scale,
    steps.wrong_distribution, batch_mixing, steps.softmax_axis, steps.reshape_for_transpose,
    double_softmax, loss_broadcast, steps.rows_mispaired, copy_is_live, steps.same_operands,
    steps.loss_inverted, steps.unused_result, *OBJECTIVE_RULES,
    unregistered_parameter, not_in_optimizer, symmetric_init, gradients_not_zeroed,
    borrowed_gradient, lr_schedule, eval_mode, *LOADING_RULES,
    lost_state, feeding.resume_repeats, freeze_without_effect, copy_out_of_step,
    # A bad start.
    latent_ignored, saturated_units, dead_units, activation_scale,
    no_gradient, steps.term_without_gradient, steps.target_gradient, steps.weights_after_mean,
    clipping_moment, exploding_gradient, vanishing_gradient,
    # The learning rate and the updates.
    updates_rounded_away, weights_frozen, lr_too_high, gradient_spike,
    # Outcomes.
    non_finite, validation_not_finite, constant_clipping, weight_scale, frozen_statistics,
    decay_exemption, feeding.fixed_randomness, feeding.samples_dropped,
    # Numbers that mislead.
    monitor_direction, best_not_kept, validation_skipped, stale_metric, score_formula, wrong_score,
    rows_dropped, steps.evaluation_writes, validation_changes, validation_scale,
    split_of_the_test, class_numbering,
    validation_constant, score_stuck,
    # What the curves show.
    loss_constant, cannot_overfit, lr_too_low, loss_diverges, loss_oscillates, labels_unrelated,
    overfitting,
    data_wait, graph_retained,
)  # fmt: skip

RULES: dict[str, Rule] = {rule.id: rule for rule in _BY_PRECEDENCE}
