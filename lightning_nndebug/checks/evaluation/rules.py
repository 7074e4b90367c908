"""The validation loss, and the mode that the model runs in."""

from collections import deque
from dataclasses import dataclass, field, replace
from math import isfinite

from lightning_nndebug.backends.capability import Capability
from lightning_nndebug.checks.gradients.flow import GradientFlow
from lightning_nndebug.checks.loss.learning import Learning
from lightning_nndebug.checks.non_finite.rules import NonFinite
from lightning_nndebug.checks.parameters.rules import Graph, Wiring
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.core.run import Run, last
from lightning_nndebug.finding import MOST_LISTED, Finding, Severity
from lightning_nndebug.names import common_prefix, counted, is_within, some

_MOST_VALIDATIONS = 500
_MOSTLY = 0.5
_LASTING_STEPS, _LASTING_VALIDATIONS = 2, 3
# A rise must be this share of the best validation loss, and a change this share of the first loss.
_RISE, _CHANGE = 0.15, 0.1
_LOST_AGAIN = 1 / 3
_OTHER_SCALE = 2.0  # Memorising cannot make the best validation loss that much worse than guessing.


@dataclass
class ValidationLosses(Fact):
    """The finite ones and the others, each with its step."""

    missing = "no validation loss was logged or returned"

    losses: deque[tuple[int, float]] = field(
        default_factory=lambda: deque(maxlen=_MOST_VALIDATIONS)
    )
    not_finite: deque[tuple[int, float]] = field(
        default_factory=lambda: deque(maxlen=_MOST_VALIDATIONS)
    )


@dataclass
class LatestValidation(Fact):
    """Each loss of the latest validation run, by its name."""

    missing = "no validation loss was logged or returned"

    losses: dict[str, float] = field(default_factory=dict)


@dataclass
class ValidationMode(Fact):
    """The layers whose dropout or batch statistics were active in the first validation batch."""

    active: list[str] = field(default_factory=list)
    stage: str = "validation"


def _still_active(run: Run, mode: ValidationMode) -> Finding | None:
    if not (active := run.not_ignored(mode.active)):
        return None
    return Finding(
        where=common_prefix(active) or active[0] or None,
        message=f"Dropout or batch statistics stay active during {mode.stage}, in "
        f"{some([name or 'the model itself' for name in active])}.",
        fix="Pass training=self.training to F.dropout, and do not call .train() in validation.",
        evidence={"layers": active},
    )


@rule(
    "eval-mode", "forward", "fact", needs=(Wiring, GradientFlow), harms=False,
    explains=("overfitting", "labels-unrelated", "lr-too-low"), searches=(Graph, ValidationMode),
    plot="loss",
)  # fmt: skip
def eval_mode(
    run: Run, wiring: Wiring, graph: Graph, flow: GradientFlow, mode: ValidationMode
) -> Finding | None:
    """A model that is being trained is in eval mode, or dropout stays active in validation.

    Evidence:
        A module in eval mode holds dropout or batch normalisation, and most of its weights are
        being trained. Or a dropout call had ``training=True`` in the first validation batch.

    Fix:
        Call ``.train()`` after ``from_pretrained`` and after any evaluation of your own;
        ``Trainer.fit`` does not. Pass ``training=self.training`` to ``F.dropout``.

    False alarms:
        Dropout switched off through eval mode on purpose. Frozen modules, single frozen
        BatchNorm layers and Monte Carlo dropout are recognised.
    """
    if active := _still_active(run, mode):
        return active
    idle = dict.fromkeys([*wiring.idle_layers, *sorted(graph.idle_dropout)])
    for root in run.not_ignored(wiring.eval_roots):
        layers = [name for name in idle if is_within(name, root)]
        matrices = {name: p for name, p in wiring.matrices.items() if is_within(name, root)}
        trained = sum(p.size for n, p in matrices.items() if p.trainable and n in flow.received)
        # Adapters on a frozen base, or a few unfrozen blocks, leave it in eval mode on purpose.
        if layers and trained > _MOSTLY * sum(p.size for p in matrices.values()):
            return Finding(
                where=root or common_prefix(layers),
                message=f"{root or 'The model'} is being trained in eval mode, which switches off "
                f"{counted(len(layers), 'dropout or BatchNorm layer')}: {some(layers)}.",
                fix="Call .train() after from_pretrained or after your own evaluation. "
                "Trainer.fit keeps the mode that it finds.",
                evidence={"layers": layers[:MOST_LISTED], "trained_elements": trained},
            )
    return None


eval_mode_in_a_test = replace(
    eval_mode,
    function=_still_active,
    needs=(ValidationMode,),
    searches=(),
    works="without training",
)


def _training_is_ruined(run: Run, nans: NonFinite) -> bool:
    """Whether ``non-finite`` has reported a lasting fault. One skipped step is none."""
    latest = [[s.norm for s in last(track.recent, _LASTING_STEPS)] for track in run.tracks]
    lasts = any(len(norms) == _LASTING_STEPS and not any(map(isfinite, norms)) for norms in latest)
    is_known = nans.ruined or (nans.first_bad_step and lasts)
    return bool(is_known) and not run.ignores("non-finite")


@rule(
    "validation-not-finite", "course of the run", "fact", needs=(LatestValidation,), harms=False,
    escalates=True,
)  # fmt: skip
def validation_not_finite(
    run: Run, validation: ValidationLosses, latest: LatestValidation, nans: NonFinite
) -> Finding | None:
    """A validation loss is NaN or infinite, so nothing that monitors it can tell a good model.

    Evidence:
        Each value logged in validation under a name with "loss", "mse", "nll" or the like, or else
        the mean of what ``validation_step`` returns, for each loader. It is an error for the total,
        which has the shortest name, and a warning for a further term.

    Fix:
        Look for NaN in the validation data, for a batch in which every target is ignored, and at
        what differs in eval mode, such as BatchNorm's running statistics.

    False alarms:
        None known at error. A term for a task that some batches lack gets a warning. A fit whose
        training is not finite either is left to ``non-finite``.
    """
    losses = latest.losses
    names = run.not_ignored(name for name, value in losses.items() if not isfinite(value))
    if not names:
        return None
    lengths = {name: len(name.partition("/dataloader_idx_")[0]) for name in losses}
    names.sort(key=lengths.__getitem__)
    severity: Severity = "error" if lengths[names[0]] == min(lengths.values()) else "warning"
    sentences = [f"In validation, {some([f'{name} is {losses[name]}' for name in names])}."]
    if validation.losses and (finite_at := validation.losses[-1][0]) < run.step:
        sentences.append(f"The validation loss was last finite at step {finite_at}.")
    if _training_is_ruined(run, nans):
        severity = "info"
        sentences.append("Training is not finite either.")
    else:
        sentences.append("ModelCheckpoint, EarlyStopping and a plateau scheduler cannot use that.")
    return Finding(
        severity=severity,
        message=" ".join(sentences),
        fix="Look for NaN in the validation data, for a batch in which every target is ignored, "
        "and at what differs in eval mode, such as BatchNorm's running statistics.",
        evidence={"losses": names[:MOST_LISTED]},
        derived=severity == "error" and nans.first_bad_step is not None,  # It may share that cause.
    )


@rule(
    "overfitting", "course of the run", "heuristic", needs=(ValidationLosses, Run), harms=False,
    requires=Capability.LOSS,
)  # fmt: skip
def overfitting(learning: Learning, validation: ValidationLosses) -> Finding | None:
    """The validation loss climbs while the training loss falls.

    Evidence:
        The last three validation losses are all well above the best one, on the scale of the
        loss at the start, and the training loss has fallen since that best. It is a warning once
        a third of what validation had gained is lost again.

    Fix:
        Stop at the best checkpoint. Add data, augmentation, dropout or weight decay. If validation
        was far worse than guessing even at its best, compare how the two sets are prepared.

    False alarms:
        A classifier whose accuracy holds while it grows overconfident, and double descent.
    """
    losses, loss = list(validation.losses), learning.progress
    best_step, best = min(losses, key=lambda pair: pair[1])
    later = [value for step, value in losses if step > best_step][-_LASTING_VALIDATIONS:]
    if loss is None or len(later) < _LASTING_VALIDATIONS:
        return None
    then = next((point.loss for point in loss.track.curve if point.step >= best_step), None)
    if then is None or loss.now > then - _CHANGE * abs(then):
        return None
    guess, rise = loss.guess or loss.start, min(later) - best
    if rise < max(_RISE * abs(best), _CHANGE * max(guess - best, 0.0)):
        return None
    message = (
        f"The validation loss rose from {best:.3g} at step {best_step} to {later[-1]:.3g}, while "
        f"the training loss fell from {then:.3g} to {loss.now:.3g}."
    )
    fix = (
        "Keep the best checkpoint with ModelCheckpoint and EarlyStopping. Add data, augmentation, "
        "dropout or weight decay."
    )
    if best > loss.risen(_OTHER_SCALE):
        message += f" Even its best is far over the first training loss, {loss.start:.3g}."
        fix = "Check that the validation data is scaled, labelled and scored as the training data."
    # Validation that beat training so far is scored otherwise, so that its gain is not known.
    is_comparable = _OTHER_SCALE * best > then or then <= 0
    return Finding(
        severity="warning" if is_comparable and rise > _LOST_AGAIN * (guess - best) else "info",
        message=message,
        fix=fix,
        evidence={"best_step": best_step, "best": best, "validation_loss": later[-1]},
        derived=True,
    )
