"""The rules whose evidence is the calls of one step. Their readers lie beside this file."""

from dataclasses import dataclass, field

from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import Finding

_OUTCOMES = "labels-unrelated", "cannot-overfit", "loss-constant"


@dataclass
class Slips(Fact):
    """The first of each kind, by its rule."""

    missing = "no step was recorded"

    found: dict[str, Finding] = field(default_factory=dict)


@rule(
    "same-operands", "loss", "fact", needs=(Slips,), works="without training",
    explains=(*_OUTCOMES, "no-gradient", "wrong-score", "score-formula", "score-stuck"),
)  # fmt: skip
def same_operands(slips: Slips) -> Finding | None:
    """One tensor stands on both sides of a comparison.

    Evidence:
        The operands of a distance, a divergence, a minimum or a test for equality are one tensor,
        or one computation made twice without noise. Or two terms of the loss are.

    Fix:
        Check the two variables.

    False alarms:
        A term that is switched off by giving it the same input twice. Straight-through estimators,
        a policy's ratio to its detached self, and loops over all pairs are recognised.
    """
    return slips.found.get("same-operands")


@rule("term-without-gradient", "loss", "fact", needs=(Slips,), harms=False)
def term_without_gradient(slips: Slips) -> Finding | None:
    """One term of the loss is cut from the graph, so it shows in the value and trains nothing.

    Evidence:
        A summand of the loss was computed from trainable weights, and has no gradient: it passed
        through ``item``, ``detach``, ``torch.tensor``, a hard choice, or ``autograd.grad`` without
        ``create_graph``.

    Fix:
        Keep the term in differentiable operations, or only log it.

    False alarms:
        A term that is added only to be seen. The constant part of a divergence and a surrogate
        such as ``x - x.detach()`` are recognised.
    """
    return slips.found.get("term-without-gradient")


@rule("target-gradient", "loss", "fact", needs=(Slips,), harms=False)
def target_gradient(slips: Slips) -> Finding | None:
    """The gradient flows into a bootstrapped target or an advantage.

    Evidence:
        A distance compares a value with a reward plus a discounted value of the same weights, and
        both have a gradient. Or log-probabilities are multiplied by a return less a critic's value
        that has one.

    Fix:
        Detach the target or the advantage.

    False alarms:
        Residual-gradient methods.
    """
    return slips.found.get("target-gradient")


@rule("weights-after-mean", "loss", "fact", needs=(Slips,), harms=False)
def weights_after_mean(slips: Slips) -> Finding | None:
    """Weights for each sample are applied to a loss that is already the batch's mean.

    Evidence:
        A loss function returns one number, which is then multiplied by a tensor from the batch, or
        turned into a focal weight.

    Fix:
        Pass ``reduction="none"``, and take the mean last.

    False alarms:
        A weight that is meant for the batch as a whole.
    """
    return slips.found.get("weights-after-mean")


@rule("target-overwritten", "loss", "fact", needs=(Slips,), explains=("target-leak",))
def target_overwritten(slips: Slips) -> Finding | None:
    """The input is corrupted in place, and so is the target, which is the same tensor.

    Evidence:
        A tensor of the batch is written to with noise or at random places. It then goes both into
        the model and into the loss as its target.

    Fix:
        Clone the target first.

    False alarms:
        Dequantisation noise that is added in place.
    """
    return slips.found.get("target-overwritten")


@rule("softmax-axis", "forward", "fact", needs=(Slips,), explains=("no-gradient",))
def softmax_axis(slips: Slips) -> Finding | None:
    """Attention scores are normalised over the wrong axis.

    Evidence:
        A layer gives one score for each position, and the softmax runs over that one output. Or
        every product that takes the weights sums over another axis than the softmax's.

    Fix:
        Pass the axis of the positions as ``dim``.

    False alarms:
        A gate over a number of experts that is set to one, and routing in which each input shares
        itself out among the outputs. Slot attention, which normalises again, is recognised. A
        softmax over a layer's own outputs, as in pooling by clusters, gets information.
    """
    return slips.found.get("softmax-axis")


@rule("reshape-for-transpose", "forward", "fact", needs=(Slips,))
def reshape_for_transpose(slips: Slips) -> Finding | None:
    """A reshape stands in for a transpose, which scrambles the values.

    Evidence:
        An axis of a tensor from the batch comes out of ``view`` or ``reshape`` with the same size
        in another place. Or a convolution's channels are reshaped to the last axis.

    Fix:
        Use ``transpose`` or ``permute``.

    False alarms:
        Pretrained weights that have learned the scramble, and a reshape that is later undone. One
        that may split an axis and merge a part with the batch, or follows a permute, gets
        information.
    """
    return slips.found.get("reshape-for-transpose")


@rule(
    "unused-result", "forward", "fact", needs=(Slips,), works="without training", harms=False,
    explains=("no-gradient",),
)  # fmt: skip
def unused_result(slips: Slips) -> Finding | None:
    """A result is computed and never used.

    Evidence:
        A call such as ``masked_fill``, ``clamp`` or ``dropout`` is a statement by itself. Or a
        layer's output, a sampled latent or a masked tensor goes into a variable that is never read.
        Or a layer's output or a sum of losses is overwritten before anything has used it.
        Installed libraries are not judged.

    Fix:
        Assign the result, and check which variable the next lines use.

    False alarms:
        A line that was left over. Begin the variable's name with an underscore.
    """
    return slips.found.get("unused-result")


@rule(
    "output-range", "loss", "fact", needs=(Slips,),
    explains=(*_OUTCOMES, "target-scale", "saturated-units", "dead-units", "score-stuck"),
)  # fmt: skip
def output_range(slips: Slips) -> Finding | None:
    """The last activation cannot give the targets, or the loss does not take them.

    Evidence:
        A fifth of a distance's targets lie outside the range of the sigmoid, tanh, ReLU or the like
        that made the prediction. Or a binary cross-entropy has targets outside 0 to 1. Or a ReLU or
        a tanh lies between the last linear layer and a cross-entropy.

    Fix:
        Remove the activation, or scale the targets.

    False alarms:
        Targets that stand for missing values. A loss with a mask from the data is not judged.
    """
    return slips.found.get("output-range")


@rule("wrong-distribution", "loss", "fact", needs=(Slips,), explains=(*_OUTCOMES, "batch-mixing"))
def wrong_distribution(slips: Slips) -> Finding | None:
    """A loss that takes distributions gets something else.

    Evidence:
        ``kl_div`` gets a layer's raw output, or a target that does not agree with ``log_target``.
        Or ``log_softmax`` ran over an axis of another size than the loss's classes. Or ``kl_div``
        averages over the classes too, beside another term. Or the probability of an action that the
        step has drawn is maximised with no logarithm. For a stored action or a label, that is
        information.

    Fix:
        Give it ``log_softmax`` over the classes, and ``reduction="batchmean"``.

    False alarms:
        A weight that was tuned for the mean over the classes.
    """
    return slips.found.get("wrong-distribution")


@rule(
    "narrow-type", "forward", "experiment", needs=(Slips,), works="without training",
    explains=("wrong-score", "score-formula"),
)  # fmt: skip
def narrow_type(slips: Slips) -> Finding | None:
    """A type is too narrow for its values, or labels are smoothed into other labels.

    Evidence:
        Arithmetic in 8 or 16 bits gives another result in 64. Or whole numbers are rounded by a
        cast to 16 bits on their way into a sine. Or class labels are interpolated.

    Fix:
        Cast to a wider type first. Resize labels with ``mode="nearest"``.

    False alarms:
        Arithmetic that is meant to wrap around.
    """
    return slips.found.get("narrow-type")


@rule(
    "rows-mispaired", "loss", "experiment", needs=(Slips,), explains=(*_OUTCOMES, "dead-units"),
)  # fmt: skip
def rows_mispaired(slips: Slips) -> Finding | None:
    """Rows meet the wrong partners, or are treated by their place in the batch.

    Evidence:
        The step repeats or sorts rows, or adds a table with one entry for each, and a replay with
        the rows in another order gives another loss. Or stored soft targets agree with the labels
        no more than by chance.

    Fix:
        Repeat, sort and index all tensors of the batch alike.

    False alarms:
        Negatives that may belong to any row, and soft targets for other classes. A step with noise,
        or one that rolls, flips or splits the batch, is not judged.
    """
    return slips.found.get("rows-mispaired")


@rule(
    "evaluation-writes", "evaluation", "fact", needs=(Slips,), works="without training",
    harms=False,
)  # fmt: skip
def evaluation_writes(slips: Slips) -> Finding | None:
    """An evaluation changes the model with its own data.

    Evidence:
        A step leaves a weight changed. Or it writes values from the batch into a buffer that is
        saved and that the output depends on, such as a codebook or a normaliser's mean.

    Fix:
        Update it only ``if self.training``.

    False alarms:
        Adaptation at test time, and the state of a recurrence that is kept in a buffer.
    """
    return slips.found.get("evaluation-writes")


@rule(
    "loss-inverted", "loss", "experiment", needs=(Slips,),
    explains=(*_OUTCOMES, "score-stuck", "saturated-units"),
)  # fmt: skip
def loss_inverted(slips: Slips) -> Finding | None:
    """A hand-written loss is lower for wrong predictions than for right ones.

    Evidence:
        The first step is replayed from the model's output on, once with perfect predictions and
        once with wrong ones.

    Fix:
        Check the sign.

    False alarms:
        Unlearning, and an attack. A loss that also takes rewards or weights is not judged.
    """
    return slips.found.get("loss-inverted")


IN_THE_LOSS = (
    same_operands, target_overwritten, output_range, wrong_distribution, term_without_gradient,
    target_gradient, weights_after_mean, rows_mispaired, loss_inverted,
)  # fmt: skip
IN_THE_MODEL = softmax_axis, reshape_for_transpose, unused_result, narrow_type
STEP_RULES = *IN_THE_LOSS, *IN_THE_MODEL, evaluation_writes
