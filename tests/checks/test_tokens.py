"""The usual mistakes with labels and padding, each beside the sound way."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import lightning_nndebug as nnd
from lightning_nndebug.output.record_reader import read_run
from tests.support import Classifier, fit, rules, told, whole_summary

PAD, START, END, WORDS, WIDTH = 0, 1, 2, 24, 16


def texts(pad=PAD, shortest=5):
    """Rows of random words between a start and an end token, and their mask."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(END + 1, WORDS, (256, WIDTH), generator=generator)
    lengths, at = (
        torch.randint(shortest, WIDTH + 1, (256, 1), generator=generator),
        torch.arange(WIDTH),
    )
    ids = ids.masked_fill(at == 0, START).masked_fill(at == lengths - 1, END)
    return ids.masked_fill(at >= lengths, pad), (at < lengths).long()


def batches(ids, mask, labels=None, size=16):
    labels = ids.masked_fill(mask == 0, -100) if labels is None else labels
    return DataLoader(StackDataset(input_ids=ids, attention_mask=mask, labels=labels), size)


class Bigram(Classifier):
    def __init__(self, shift=1, **options):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, WORDS, bias=False)))
        self.shift, self.options = shift, options

    def training_step(self, batch, batch_idx):
        logits, labels = (
            self(batch["input_ids"])[:, : -self.shift],
            batch["labels"][:, self.shift :],
        )
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **self.options)


def found(data, model=None, **options):
    return rules(fit(model or Bigram(), data, [nnd.TokenCheck()], max_steps=10, **options))


def test_a_sound_run_is_silent_and_its_shares_are_given():
    ids, mask = texts()
    model = Bigram()
    model.net[0].requires_grad_(False)

    assert found(batches(ids, mask), model) == []
    share = mask[:64, 1:].float().mean()
    said = read_run(".").end.notes
    assert f"{share:.0%} of the first tokens had a label; 50.0% of the weights train." in said


def test_a_model_without_an_embedding_lists_no_rule_as_not_checked():
    trainer = fit(Classifier(), None, [nnd.TokenCheck(), nnd.ModelCheck()])

    assert "label-shift" not in whole_summary(trainer)


def test_labels_that_are_shifted_twice():
    assert found(batches(*texts()), Bigram(shift=2)) == ["label-shift"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["padding-in-loss"]),
        ({"ignore_index": PAD}, []),
        ({"weight": torch.arange(WORDS).clamp(max=1).float()}, []),
    ],
)
def test_padding_in_the_loss(options, expected):
    ids, mask = texts()

    assert found(batches(ids, mask, labels=ids), Bigram(**options)) == expected


def test_an_end_token_that_is_masked_as_padding():
    ids, mask = texts(pad=END)

    assert found(batches(ids, mask, ids.masked_fill(ids == END, -100))) == ["end-token"]
    assert found(batches(ids, mask)) == []


@pytest.mark.parametrize(("every", "expected"), [(3, ["rows-without-labels"]), (64, [])])
def test_rows_whose_answer_was_cut_off(every, expected):
    ids, mask = texts()
    labels = ids.masked_fill(mask == 0, -100)
    labels[::every] = -100

    assert found(batches(ids, mask, labels)) == expected


def test_an_inverted_attention_mask():
    ids, mask = texts()

    assert found(batches(ids, 1 - mask, ids.masked_fill(mask == 0, -100))) == ["padding-mask"]


def test_a_doubled_start_token_but_not_padding_on_the_left_with_it():
    ids, mask = texts()
    doubled = ids.index_fill(1, torch.tensor(1), START)
    left, left_mask = (part.flip(1) for part in texts(pad=END))

    assert found(batches(doubled, mask)) == ["doubled-start"]
    assert not told(fit(Bigram(), batches(left, left_mask), [nnd.TokenCheck()]), "doubled-start")


@pytest.mark.parametrize(
    ("accumulation", "is_even", "expected"),
    [(2, False, ["token-averaging"]), (1, False, []), (2, True, [])],
)
def test_accumulated_means_over_very_different_lengths(accumulation, is_even, expected):
    ids, mask = texts(shortest=WIDTH)
    labels = ids.clone()
    labels[::4, WIDTH if is_even else 3 :] = -100

    data = batches(ids, mask, labels, size=1)

    assert found(data, accumulate_grad_batches=accumulation) == expected


@pytest.mark.parametrize(("is_frozen", "expected"), [(True, [[22, 23]]), (False, [])])
def test_new_tokens_whose_rows_cannot_train(is_frozen, expected):
    model = Bigram()
    head = model.net[1].weight.requires_grad_(not is_frozen)
    head.data[-2:] = head.data[:-2].mean(0)

    trainer = fit(model, batches(*texts()), [nnd.TokenCheck()], max_steps=3)

    assert [finding.evidence["ids"] for finding in told(trainer, "frozen-tokens")] == expected


@pytest.mark.parametrize(("by_sum", "expected"), [(True, ["padding-mask"]), (False, [])])
def test_pooling_that_takes_the_padding_to_be_on_the_right(by_sum, expected):
    class Pooled(Classifier):
        def training_step(self, batch, batch_idx):
            ids, mask = batch["input_ids"], batch["attention_mask"]
            states = self.net["rnn"](self.net["words"](ids))[0]
            last = mask.sum(1) - 1 if by_sum else torch.full((len(ids),), WIDTH - 1)
            logits = self.net["head"](states[torch.arange(len(ids)), last])
            return F.cross_entropy(logits, batch["labels"])

    layers = nn.Embedding(WORDS, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)
    model = Pooled(nn.ModuleDict(zip(("words", "rnn", "head"), layers, strict=True)))
    ids, mask = (part.flip(1) for part in texts())
    callbacks = [nnd.TokenCheck(), nnd.OverfitBatchSanity(on_failure="warn")]

    assert rules(fit(model, batches(ids, mask, ids[:, -2] % 2), callbacks, max_steps=2)) == expected


class Attending(Classifier):
    """One layer of attention, whose mask `hidden` makes from the batch."""

    def __init__(self, hidden):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)))
        self.hidden = hidden

    def training_step(self, batch, batch_idx):
        states, labels = self.net[0](batch["input_ids"]), batch["labels"]
        scores = (states @ states.mT / 8).masked_fill(self.hidden(batch), -1e9)
        logits = self.net[1](scores.softmax(-1) @ states)
        if labels.ndim == 1:
            return F.cross_entropy(logits[:, 1], labels)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("has_mask", [True, False])
@pytest.mark.parametrize(
    ("hides", "expected"), [(PAD, []), (-1, ["padding-mask"]), (END, ["padding-mask"])]
)
def test_padding_that_attention_takes_in(has_mask, hides, expected):
    ids, mask = texts()
    columns = {"input_ids": ids, "labels": ids[:, 2]} | ({"mask": mask} if has_mask else {})
    model = Attending(lambda batch: (batch["input_ids"] == hides)[:, None])

    assert found(DataLoader(StackDataset(**columns), 16), model) == expected


@pytest.mark.parametrize(("reach", "expected"), [(WIDTH, ["packed-attention"]), (None, [])])
def test_packed_examples_that_see_each_other(reach, expected):
    ids, back = texts(shortest=WIDTH)[0], torch.arange(WIDTH)[:, None] - torch.arange(WIDTH)
    rows = StackDataset(input_ids=ids, labels=ids, places=torch.arange(WIDTH).expand_as(ids) % 8)
    model = Attending(lambda batch: (back < 0) | (back > (reach or batch["places"][..., None])))

    assert found(DataLoader(rows, 16), model) == expected


def test_examine_shows_the_supervised_spans_of_a_row():
    class LetterTokenizer:
        def decode(self, ids):
            return "".join(chr(ord("a") + n) for n in ids)

    ids, mask = texts()
    model, length = Bigram(), int(mask[0].sum())
    model.tokenizer = LetterTokenizer()
    labels = ids.masked_fill((mask == 0) | (torch.arange(WIDTH) < 3), -100)

    spans = nnd.examine(model, batches(ids, mask, labels)).first_row

    assert [(span.is_supervised, span.text) for span in spans[:2]] == [
        (False, model.tokenizer.decode(ids[0, :3].tolist())),
        (True, model.tokenizer.decode(ids[0, 3:length].tolist())),
    ]


class WordTokenizer:
    def __init__(self, **ids):
        vars(self).update(ids)


@pytest.mark.parametrize(
    ("share", "ids", "expected"),
    [
        (0.5, {"unk_token_id": 3}, ["unknown-tokens"]),
        (0.05, {"unk_token_id": 3}, []),
        pytest.param(0.5, {"unk_token_id": 3, "mask_token_id": 3}, [], id="also-the-mask"),
        pytest.param(0.0, {"unk_token_id": PAD}, [], id="also-the-padding"),
        pytest.param(0.5, {}, [], id="has-none"),
    ],
)
def test_a_text_that_the_tokenizer_does_not_know(share, ids, expected):
    (words, mask), model = texts(), Bigram()
    model.tokenizer = WordTokenizer(**ids)
    words = words.masked_fill((torch.rand(words.shape) < share) & (words > END), 3)

    assert found(batches(words, mask), model) == expected
