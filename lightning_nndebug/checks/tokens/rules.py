"""Which tokens a sequence model is taught to predict."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import NamedTuple

from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.rule import rule
from lightning_nndebug.finding import MOST_LISTED, Finding
from lightning_nndebug.names import counted, some

_FEWEST_ROWS = 8
_LARGE_SHARE = 0.1  # Less changes the loss that is shown by less than its noise.
_FEWEST_EMPTY_ROWS = 4
_NEARLY_ALL = 0.8
# The std of the batches' counts of tokens over their mean, and the batches to take it from.
_UNEVEN, _FEWEST_BATCHES = 0.5, 8
_STEPS_FOR_A_SHARE = 3
# A small vocabulary of whole words leaves a tenth of a text unknown, and is meant to.
_MOSTLY_UNKNOWN, _FEWEST_TOKENS = 0.25, 256


@dataclass
class Tokens(Fact):
    """The opening batches' ids, as the embedding got them.

    Attributes:
        starts: How often each id opened a row twice over. None counts the other rows.
        inverted_mask: The batch's attention mask, if that is 1 on the padding.
        real: The tokens that are no padding, if a tokenizer names an id for ``unknown`` ones.
    """

    missing = "no batch of token ids was seen to be embedded"
    seen_in = "layers"

    starts: Counter[int | None] = field(default_factory=Counter)
    inverted_mask: str | None = None
    real: int = 0
    unknown: int = 0


@dataclass
class Supervision(Fact):
    """The opening batches' labels, as the loss got them.

    Attributes:
        shifts: How far ahead of the inputs the labels were, for each loss where they were inputs.
        positions: How many labels there were, ignored ones too.
        padding: By id, the counted labels that were padding.
        endings: How often each id was the last real one of a padded row.
        targets: The ids that counted as labels, of those that end a row or stop generation.
        stop_ids: From the model's own configuration.
        per_batch: The labels that counted, if accumulated batches are each averaged over theirs.
        untrainable: Labels whose row in a frozen output layer was never trained, by that layer.
    """

    missing = "no loss was seen with a label for each token"
    seen_in = "loss"

    shifts: set[int] = field(default_factory=set)
    rows: int = 0
    empty_rows: int = 0
    positions: int = 0
    labels: int = 0
    padding: Counter[int] = field(default_factory=Counter)
    pad_id: int | None = None
    endings: Counter[int] = field(default_factory=Counter)
    targets: set[int] = field(default_factory=set)
    stop_ids: set[int] = field(default_factory=set)
    per_batch: list[int] = field(default_factory=list)
    untrainable: dict[str, set[int]] = field(default_factory=dict)

    @property
    def predicts_next(self) -> bool:
        return 1 in self.shifts


@dataclass
class Pooling(Fact):
    """Of the rows that are padded on the left, how many ignored their last token in a replay."""

    missing = "the pre-flight did not run"
    is_given = True

    rows: int = 0
    deaf_rows: int = 0


class Heard(NamedTuple):
    """How many rows' predictions responded.

    Attributes:
        is_marked: Whether the batch itself marks those tokens.
        is_grave: False if they only dilute a mean, or lead a recurrence in.
    """

    where: str | None
    responding: int
    rows: int
    is_marked: bool = True
    is_grave: bool = True


@dataclass
class Attending(Fact):
    """Tokens that moved a prediction in a replay, and should not have."""

    missing = "no lookup of token ids was replayed"

    padding: Heard | None = None
    packed: Heard | None = None


@rule("label-shift", "tokens", "fact", needs=(Supervision,), explains=("labels-unrelated",))
def label_shift(seen: Supervision) -> Finding | None:
    """The labels are two tokens ahead of the inputs, so they were shifted twice.

    Evidence:
        The labels that reach the loss equal the input ids two places on, and no loss has them one
        place on. Labels that are not shifted at all are a ``future-leak``.

    Fix:
        Shift once. Most of transformers' causal models do it themselves.

    False alarms:
        A head for multi-token prediction that is trained by itself.
    """
    if not seen.shifts or seen.predicts_next:
        return None
    return Finding(
        message="The label at each position is the input two places on, so the model learns to "
        "skip a token. The loss will fall and generation will fail.",
        fix="Shift the labels once. A model that computes its own loss shifts them itself, so give "
        "it labels=input_ids.",
        evidence={"shift": min(seen.shifts)},
    )


@rule("padding-in-loss", "tokens", "fact", needs=(Supervision,), harms=False)
def padding_in_loss(seen: Supervision) -> Finding | None:
    """Padding counts in the loss, which makes it look better than it is.

    Evidence:
        A tenth or more of the labels that count are one id that only comes in runs of varying
        length at the rows' ends. One such label in each row is allowed for, as an end token.

    Fix:
        Set those labels to -100, or pass ``ignore_index``.

    False alarms:
        An output of fixed length that must predict its padding.
    """
    share = seen.padding.total() / max(seen.labels, 1)
    if share < _LARGE_SHARE or seen.rows < _FEWEST_ROWS:
        return None
    ((token, _),) = seen.padding.most_common(1)
    return Finding(
        message=f"{share:.0%} of the labels that count in the loss are padding (id {token}).",
        fix="Set the labels to -100 where the attention mask is 0, or pass ignore_index.",
        evidence={"share": share, "pad_id": token},
    )


@rule("end-token", "tokens", "fact", needs=(Supervision,), harms=False)
def end_token(seen: Supervision) -> Finding | None:
    """The end token is never a label, so generation will not stop.

    Evidence:
        A next-token model's padded rows end in an id that is attended to, is also the padding and
        never counts as a label, nor does a stop id of the model's configuration. Rows that merely
        lack an end token are information.

    Fix:
        Mask the labels by the attention mask, and not by the pad id.

    False alarms:
        An end-of-turn token that stops generation, and is not in the model's configuration.
    """
    ended = seen.endings.total()
    if not seen.predicts_next or ended < _FEWEST_ROWS or seen.targets & seen.stop_ids:
        return None
    ((token, count),) = seen.endings.most_common(1)
    if token == seen.pad_id and count >= _NEARLY_ALL * ended and token not in seen.targets:
        return Finding(
            message=f"Rows end in id {token}, which is also the padding and never counts as a "
            "label, so the model is not taught to stop.",
            fix="Set the labels to -100 where the attention mask is 0, not where the id is the pad "
            "id. Or give padding an id of its own.",
            evidence={"end_id": token, "rows": count},
        )
    if not seen.stop_ids:
        return None
    return Finding(
        severity="info",
        message=f"No label is a stop id ({some([str(n) for n in sorted(seen.stop_ids)])}).",
        fix="If the model is to stop by itself, append the end token to each example.",
        evidence={"stop_ids": sorted(seen.stop_ids)},
    )


@rule(
    "rows-without-labels", "tokens", "fact", needs=(Supervision,), harms=False,
    min_steps=_STEPS_FOR_A_SHARE,
)  # fmt: skip
def rows_without_labels(seen: Supervision) -> Finding | None:
    """Many examples have no label that counts, so nothing is learned from them.

    Evidence:
        In a next-token model's first batches, at least four rows and a tenth of all have only
        ignored labels.

    Fix:
        Raise the length limit or truncate the prompt, and check that the response marker is found.

    False alarms:
        Rollouts that are masked on purpose because they were cut off.
    """
    share = seen.empty_rows / max(seen.rows, 1)
    if not seen.predicts_next or seen.empty_rows < _FEWEST_EMPTY_ROWS or share < _LARGE_SHARE:
        return None
    return Finding(
        message=f"{seen.empty_rows} of the first {seen.rows} rows have no label that counts.",
        fix="Truncation may cut off their answers: raise the limit, or cut the prompt. Otherwise "
        "check that the marker of the response is found.",
        evidence={"share": share},
    )


@rule("token-averaging", "tokens", "fact", needs=(Supervision,), harms=False)
def token_averaging(seen: Supervision) -> Finding | None:
    """Accumulated batches are each averaged over their own tokens, so short ones weigh too much.

    Evidence:
        Gradients are accumulated, each batch's loss is the mean over its labels, and the std of
        their number is over half of its mean.

    Fix:
        Sum the loss, and divide by the labels of the whole window or by their usual number.

    False alarms:
        A loss that is meant to weigh each example alike.
    """
    counts = seen.per_batch
    if len(counts) < _FEWEST_BATCHES or pstdev(counts) < _UNEVEN * fmean(counts):
        return None
    return Finding(
        message=f"Each accumulated batch is averaged over its own {min(counts)} to {max(counts)} "
        f"labels, so one token weighs up to {max(counts) / min(counts):.0f} times another.",
        fix='Use reduction="sum", and divide by the labels of the whole window or by their usual '
        "number.",
        evidence={"labels_per_batch": counts},
    )


@rule("frozen-tokens", "tokens", "fact", needs=(Supervision,), harms=False)
def frozen_tokens(seen: Supervision) -> Finding | None:
    """Tokens that were added to the vocabulary cannot be learned, since their rows are frozen.

    Evidence:
        The output layer is frozen, and a label's row in it is zero or the mean of all rows, as
        resizing leaves it. New rows that were drawn at random are missed.

    Fix:
        Train the embedding and the output layer, or those rows.

    False alarms:
        None known.
    """
    for where, tokens in seen.untrainable.items():
        ids = sorted(tokens)
        return Finding(
            where=where,
            message=f"{counted(len(ids), 'label id')} ({some([str(n) for n in ids])}) have a row "
            "in the output layer that was never trained, and that layer is frozen.",
            fix="Train the embedding and the output layer too. In PEFT, name them in "
            "modules_to_save, or the ids in trainable_token_indices.",
            evidence={"ids": ids[:MOST_LISTED]},
        )
    return None


@rule("doubled-start", "tokens", "fact", needs=(Tokens,), harms=False)
def doubled_start(tokens: Tokens) -> Finding | None:
    """Every row opens with the start token twice.

    Evidence:
        In eight rows or more, and in all, the first two real ids are the same one, and the third
        is another.

    Fix:
        Pass ``add_special_tokens=False`` when tokenizing text that a chat template has formatted.

    False alarms:
        A model whose format repeats that token.
    """
    if len(tokens.starts) != 1 or None in tokens.starts or tokens.starts.total() < _FEWEST_ROWS:
        return None
    (token,) = tokens.starts
    return Finding(
        message=f"Every row opens with id {token} twice, which prompts at inference will not.",
        fix="A template and the tokenizer both add it. Pass add_special_tokens=False.",
        evidence={"id": token},
    )


@rule(
    "unknown-tokens", "tokens", "fact", needs=(Tokens,), min_steps=_STEPS_FOR_A_SHARE,
    explains=("labels-unrelated",), harms=False,
)  # fmt: skip
def unknown_tokens(tokens: Tokens) -> Finding | None:
    """Much of the text reaches the model as the tokenizer's unknown token.

    Evidence:
        A quarter of the first batches' real ids are the ``unk_token_id`` of a tokenizer that the
        model, the data module, the data set, the collate function or the Trainer holds. Without
        such a tokenizer, nothing is judged.

    Fix:
        Check that the vocabulary was loaded, and fits the text's language, case and spacing.

    False alarms:
        A data set that replaces words by that token on purpose.
    """
    if tokens.real < _FEWEST_TOKENS or tokens.unknown < _MOSTLY_UNKNOWN * tokens.real:
        return None
    share = tokens.unknown / tokens.real
    return Finding(
        message=f"{share:.0%} of the first {tokens.real} tokens are the tokenizer's unknown token, "
        "so the model cannot tell what stood there.",
        fix="Decode a row. Check that the vocabulary was loaded, and that it fits the text's "
        "language, case and spacing.",
        evidence={"share": share},
    )


def _heard_padding(heard: Heard) -> Finding:
    marked = ", although the batch has a mask for it" if heard.is_marked else ""
    return Finding(
        severity="warning" if heard.is_grave else "info",
        where=heard.where,
        message=f"The predictions of {heard.responding} of {heard.rows} rows depend on their "
        f"padding{marked}. So they change with the length of the other rows.",
        fix="Give attention the mask, the right way round. Pool over real tokens only, or at the "
        "last real one. Pack the sequences for a recurrent layer.",
        evidence={"responding": heard.responding, "rows": heard.rows},
    )


@rule("packed-attention", "tokens", "experiment", needs=(Attending,), harms=False)
def packed_attention(attending: Attending) -> Finding | None:
    """Examples that are packed into one row see each other.

    Evidence:
        The batch's position ids begin again within a row. In a replay with other tokens in the
        first example, the last one's prediction changes.

    Fix:
        Pass a mask with a block for each example, or use an attention that reads the position ids.

    False alarms:
        Pretraining that accepts it. Rows that are joined without such position ids are not judged.
    """
    if attending.packed is None:
        return None
    return Finding(
        message="The position ids mark several examples in a row, and changing the first one's "
        "tokens changes the last one's prediction.",
        fix="Pass a mask with a block for each example. transformers makes one from position_ids "
        "only if it gets no attention_mask and no cache.",
        evidence={"rows": attending.packed.responding},
    )


@rule(
    "padding-mask", "tokens", "experiment", needs=(Tokens,),
    explains=("labels-unrelated", "no-gradient", "cannot-overfit", "overfitting"),
)  # fmt: skip
def padding_mask(tokens: Tokens, pooling: Pooling, attending: Attending) -> Finding | None:
    """The padding mask is missing, ignored or inverted, or pooling takes the wrong side.

    Evidence:
        The batch's ``attention_mask`` is 1 exactly on the padding. Or, in a replay of the first
        step, most padded rows' predictions respond to other tokens in place of the padding. Or rows
        are padded on the left, and their prediction does not respond to their last token.

    Fix:
        Pass 1 for real tokens. Find the last token from the mask, or pad on the right.

    False alarms:
        A model of your own whose ``attention_mask`` marks what is to be ignored, and one that was
        pretrained without a mask. Models with convolutions or BatchNorm are not replayed. A mean
        that takes in the padding is information, unless the batch has a mask.
    """
    if tokens.inverted_mask is not None:
        return Finding(
            where=f"batch{tokens.inverted_mask}",
            message="The attention mask is 1 on the padding and 0 on the real tokens.",
            fix="Pass 1 for the real tokens. Only torch's key_padding_mask is the other way round.",
        )
    if not pooling.rows or pooling.deaf_rows < _NEARLY_ALL * pooling.rows:
        return attending.padding and _heard_padding(attending.padding)
    return Finding(
        message=f"The rows are padded on the left, and {pooling.deaf_rows} of {pooling.rows} get "
        "the same prediction whatever their last token is.",
        fix="Pool at the last position where the mask is 1, not at its sum less one. Or pad on the "
        "right.",
        evidence={"rows": pooling.rows, "unresponsive": pooling.deaf_rows},
    )


TOKEN_RULES = (
    label_shift, padding_mask, padding_in_loss, end_token, rows_without_labels, frozen_tokens,
    packed_attention, doubled_start, token_averaging, unknown_tokens,
)  # fmt: skip
