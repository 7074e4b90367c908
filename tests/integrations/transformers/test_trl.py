"""TRL's trainers, which compute their losses in a fused head and keep tallies of their own."""

import pytest
import tokenizers
import transformers

import lightning_nndebug as nnd
from tests.integrations.transformers.support import (
    END,
    VOCABULARY,
    Snapshots,
    arguments,
    language_model,
    make_trainer,
    outcome,
    sentences,
    spoil,
)
from tests.integrations.transformers.test_fit import shifted, summary, without_end
from tests.support import alarms, assert_identical, rules

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def tokenizer():
    words = {f"w{n}": n for n in range(VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), f"w{END}")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **ends)


def unpadded(rows):
    lengths = [int(row["attention_mask"].sum()) for row in rows]
    return [
        {name: row[name][:length].tolist() for name in ("input_ids", "labels")}
        for row, length in zip(rows, lengths, strict=True)
    ]


def preferences(rows):
    def text(ids):
        return "".join(f"w{n} " for n in ids)

    words = [row["input_ids"][:-1] for row in unpadded(rows)]
    return [
        {"prompt": text(ids[:2]), "chosen": text(ids[2:]), "rejected": text(ids[:1:-1])}
        for ids in words
    ]


def train(kind, model, rows, callbacks=(), **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    trainer, config = getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config")
    prepare = unpadded if kind == "SFT" else preferences
    has_base = kind == "SFT" or hasattr(model, "peft_config")
    trainer = trainer(
        model,
        args=arguments(config, eval_strategy="steps", eval_steps=6, **options),
        train_dataset=datasets.Dataset.from_list(prepare(rows)),
        eval_dataset=datasets.Dataset.from_list(prepare(sentences(16, held_out=True))),
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        **({} if has_base else {"ref_model": language_model()}),
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_healthy_fit_is_bit_identical_and_silent(kind, lora):
    """With TRL's defaults, which are bf16 and gradient checkpointing."""
    options = {"gradient_accumulation_steps": 2}
    expected = outcome(train(kind, language_model(lora), sentences(), **options))

    trainer = train(
        kind, language_model(lora), sentences(), [nnd.transformers_callback()], **options
    )

    assert_identical(outcome(trainer), expected)
    assert (summary(trainer).steps, alarms(trainer)) == (12, [])


def test_dpo_with_dropout_left_on():
    options = {"disable_dropout": False, "max_steps": 2}

    trainer = train("DPO", language_model(), sentences(), [nnd.transformers_callback()], **options)

    assert "reference-disagrees" in rules(trainer)


def test_the_trainers_tokenizer_tells_which_id_is_unknown():
    known, rows = tokenizer(), sentences()
    known.unk_token = "w0"
    for row in rows:
        row["input_ids"][1:-1:2] *= row["input_ids"][1:-1:2] == END

    trainer = make_trainer(
        language_model(), rows, [nnd.transformers_callback()], given={"processing_class": known}
    )
    trainer.train()

    assert "unknown-tokens" in rules(trainer)


@pytest.mark.parametrize(("wrong", "rule"), [(shifted, "label-shift"), (without_end, "end-token")])
def test_wrong_labels_are_named_behind_the_fused_loss(wrong, rule):
    trainer = train("SFT", language_model(), wrong(sentences()), [nnd.transformers_callback()])

    assert rules(trainer) == [rule]


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_nan_is_skipped_and_its_second_run_counts_in_no_tally(kind):
    def tokens_counted(trainer):
        return [row["num_tokens"] for row in trainer.state.log_history if "num_tokens" in row]

    model, snapshots = language_model(), Snapshots()
    spoil(model.transformer.ln_f, {2})

    trainer = train(kind, model, sentences(), [nnd.transformers_callback(), snapshots])

    assert_identical(snapshots.after[2], snapshots.after[1])
    (found,) = alarms(trainer)
    assert (found.rule, found.where) == ("non-finite", "transformer")
    assert tokens_counted(trainer) == tokens_counted(train(kind, language_model(), sentences()))
