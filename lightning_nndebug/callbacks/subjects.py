"""The callbacks for what surrounds the optimization: scores, tokens and stored weights."""

from collections.abc import Sequence
from math import prod

from torch import nn

from lightning_nndebug.callbacks.base import DebugCallback
from lightning_nndebug.checks.copies.rules import COPY_RULES
from lightning_nndebug.checks.data.repeats import RepeatProbe
from lightning_nndebug.checks.evaluation.rules import eval_mode_in_a_test
from lightning_nndebug.checks.feeding.rules import resume_repeats
from lightning_nndebug.checks.loading.probes import LoadProbe
from lightning_nndebug.checks.loading.rules import LOADING_RULES, Loads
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
    validation_changes,
    validation_constant,
    validation_scale,
)
from lightning_nndebug.checks.steps.rules import evaluation_writes
from lightning_nndebug.checks.tokens.rules import TOKEN_RULES, Supervision
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.rule import Rule


class EvalCheck(DebugCallback):
    """Give a second opinion on what validation logs. Idle in a fit without validation.

    It computes the standard scores again, tries each score's formula on perfect predictions, and
    holds the splits against each other. It also works in ``validate`` and ``test``.

    Example:
        >>> Trainer(callbacks=[EvalCheck()]).test(model, loader)
    """

    rules = (
        wrong_score, stale_metric, rows_dropped, monitor_direction, class_numbering,
        validation_scale, validation_changes, validation_constant, score_formula, score_stuck,
        validation_skipped, split_of_the_test, evaluation_writes,
    )  # fmt: skip

    def rules_in(self, fit: Fit) -> Sequence[Rule]:
        if not fit.trains:
            return [*super().rules_in(fit), eval_mode_in_a_test]
        return [rule for rule in self.rules if fit.evaluates and rule is not split_of_the_test]

    def probes(self, fit: Fit) -> list[Probe]:
        """A later test is held against the fit's rows."""
        return [RepeatProbe(fit)] if fit.trains and fit.evaluates else []


class TokenCheck(DebugCallback):
    """Check a sequence model's labels and padding. Idle in a model without ``nn.Embedding``.

    The summary gives the share of supervised tokens and of trainable weights.

    Reports ``label-shift``, ``padding-mask``, ``padding-in-loss``, ``end-token``,
    ``rows-without-labels``, ``frozen-tokens``, ``packed-attention``, ``doubled-start``,
    ``token-averaging`` and ``unknown-tokens``.
    """

    rules = TOKEN_RULES

    def rules_in(self, fit: Fit) -> Sequence[Rule]:
        embeds = any(isinstance(module, nn.Embedding) for module in fit.modules.values())
        return super().rules_in(fit) if embeds else ()

    def conclude(self, monitor: Monitor) -> list[str]:
        fit, seen = monitor.fit, monitor.facts[Supervision]
        if not seen.positions:
            return []
        sizes = [(prod(fit.shape(p)), p.requires_grad) for p in fit.parameters.values()]
        trainable = sum(size for size, trains in sizes if trains) / sum(size for size, _ in sizes)
        share = seen.labels / seen.positions
        return [
            f"{share:.0%} of the first tokens had a label; {trainable:.1%} of the weights train."
        ]


class CheckpointCheck(DebugCallback):
    """Check that weights stay, follow or are stored as they are meant to.

    Puts a few hashes into each checkpoint, to compare when a fit resumes from it.

    Reports ``lost-state``, ``resume-repeats``, ``copy-out-of-step``, ``freeze-without-effect`` and
    ``frozen-statistics``. Under ``nndebug run``, also ``weights-not-loaded`` and
    ``weights-reinitialised``.
    """

    rules = (*COPY_RULES, resume_repeats, *LOADING_RULES)

    def probes(self, fit: Fit) -> list[Probe]:
        """All ranks must have the same, and those that Lightning starts follow no loads."""
        return [LoadProbe(fit)]

    def rules_in(self, fit: Fit) -> Sequence[Rule]:
        return [r for r in super().rules_in(fit) if Loads.are_followed or r not in LOADING_RULES]
