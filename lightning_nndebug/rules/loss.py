"""Rules on what the loss function is given."""

from lightning_nndebug.core.run import History
from lightning_nndebug.finding import Finding
from lightning_nndebug.rules.rule import rule
from lightning_nndebug.thresholds import Thresholds


@rule("double-softmax", "loss", ("objective",), explains=("vanishing-gradient", "saturated-units"))
def double_softmax(history: History, limits: Thresholds) -> Finding | None:
    """Probabilities go into a loss that expects logits or log-probabilities.

    Evidence:
        The output of a softmax or sigmoid reaches ``cross_entropy``, ``log_softmax``,
        ``binary_cross_entropy_with_logits`` or a loss of their kind, with only reshaping in
        between; or ``nll_loss`` or ``ctc_loss`` gets raw logits.

    Fix:
        Remove the last activation from the model, and apply it at inference only.

    False alarms:
        None known. ``log_softmax`` before ``cross_entropy`` is harmless and is not reported.
    """
    seen = history.objective.squashed
    if seen is None:
        return None
    if seen.squash == "layer":
        return Finding(
            severity="error",
            where=seen.where,
            message=f"{seen.criterion} ({seen.line}) gets positive values, which no "
            "log-probability is. The loss will fall without limit.",
            fix="Apply log_softmax first.",
            evidence=vars(seen).copy(),
        )
    wants_logs = seen.criterion in ("nll_loss", "kl_div", "ctc_loss")
    expects = "expects log-probabilities" if wants_logs else "squashes its input again"
    return Finding(
        severity="error",
        where=seen.where,
        message=f"The output of a {seen.squash} goes into {seen.criterion} ({seen.line}), which "
        f"{expects}. The gradient is weak exactly where the model is most wrong.",
        fix=f"Use log_softmax in place of the {seen.squash}."
        if wants_logs
        else f"Remove the {seen.squash} and give the loss raw logits.",
        evidence=vars(seen).copy(),
    )


@rule("loss-broadcast", "loss", ("objective",))
def loss_broadcast(history: History, limits: Thresholds) -> Finding | None:
    """Prediction and target differ in shape, so every prediction meets every target.

    Evidence:
        Two tensors with the same number of elements, one from the model and one from the data,
        broadcast to a larger result in a loss function or in hand-written arithmetic.

    Fix:
        Give both the same shape, with ``squeeze(-1)`` or ``unsqueeze(-1)``.

    False alarms:
        None known in a torch loss function, where it is an error. Hand-written arithmetic gets a
        warning, since it may form all pairs on purpose from shapes (N, 1) and (N,). Write (N, 1)
        and (1, N) to show the intent.
    """
    seen = history.objective.broadcast
    if seen is None:
        return None
    return Finding(
        severity="warning" if seen.criterion is None else "error",
        message=f"A prediction of shape {seen.prediction} meets data of shape {seen.target} "
        f"({seen.line}) and broadcasts to {seen.result}. Every sample is compared with every "
        "other, so the best answer is the batch mean.",
        fix="Give both the same shape, with squeeze or unsqueeze.",
        evidence={key: list(v) if isinstance(v, tuple) else v for key, v in vars(seen).items()},
    )
