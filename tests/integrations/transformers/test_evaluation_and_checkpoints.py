"""Scores and stored weights under transformers' Trainer."""

from functools import partial
from pathlib import Path

import pytest
import transformers

import lightning_nndebug as nnd
from lightning_nndebug.output.record_reader import read_run
from lightning_nndebug.storage import json_text
from tests.integrations.transformers.support import (
    Classifier,
    accuracy,
    language_model,
    make_trainer,
    points,
    sentences,
    train,
    weights_and_moments,
)
from tests.integrations.transformers.test_fit import summary
from tests.support import alarms, assert_identical, rules, told

SAVING = {"save_strategy": "steps", "save_steps": 5}


def broadcast_accuracy(prediction):
    guesses = prediction.predictions.argmax(-1)
    return {"accuracy": (guesses[:, None] == prediction.label_ids).mean()}


def evaluated(metric, data=None, **options):
    given = {"eval_dataset": data or points(100, seed=1), "compute_metrics": metric}
    watching = nnd.transformers_callback(callbacks=nnd.EvalCheck())
    options = {"eval_strategy": "epoch", "max_steps": 16, "learning_rate": 0.03, **options}
    return train(Classifier(), points(), [watching], given=given, **options)


def test_what_compute_metrics_returns_is_scored_again():
    right, wrong = evaluated(accuracy), evaluated(broadcast_accuracy)

    assert alarms(right) == [] and "wrong-score" in summary(right).checked
    (found,) = alarms(wrong)
    assert found.rule == "wrong-score" and "eval_accuracy" in found.message
    assert f"{right.state.log_history[-2]['eval_accuracy']:.2f}" in found.message


@pytest.mark.slow
@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_scores_are_checked_outside_a_fit_too(method):
    model, given = evaluated(accuracy).model, {"compute_metrics": broadcast_accuracy}
    watching = nnd.transformers_callback()
    trainer = make_trainer(model, None, [watching], given=given, output_dir="other")

    getattr(trainer, method)(points(100, seed=1))

    assert rules(trainer) == ["wrong-score"]
    assert not Path("other/nndebug").exists()


@pytest.mark.slow
def test_of_several_data_sets_the_first_gives_the_curve():
    data = {"first": points(64, seed=1), "second": points(64, seed=2), "train": points(64)}

    trainer = evaluated(accuracy, data, max_steps=32)

    history = trainer.state.log_history
    first = [row["eval_first_loss"] for row in history if "eval_first_loss" in row]
    assert list(read_run("out").validation.values()) == pytest.approx(first)
    assert alarms(trainer) == []


@pytest.mark.slow
def test_only_a_data_set_that_is_called_a_test_must_be_new():
    validation = points(64, seed=1)
    options = {"given": {"eval_dataset": validation}, "eval_strategy": "epoch", "max_steps": 16}
    trainer = train(Classifier(), points(), [nnd.transformers_callback()], **options)

    trainer.evaluate()
    trainer.predict(validation)
    assert alarms(trainer) == []
    trainer.evaluate(points(64), metric_key_prefix="test")
    assert len(alarms(trainer)) == 1 and "64 of 64" in alarms(trainer)[0].message


def test_dropped_rows_and_a_wrong_direction_are_named_in_the_trainers_words():
    options = {"metric_for_best_model": "accuracy", "greater_is_better": False}

    trainer = evaluated(accuracy, points(30), dataloader_drop_last=True, **options)

    assert told(trainer, "rows-dropped")[0].evidence == {"scored": 24, "rows": 30}
    assert told(trainer, "monitor-direction")[0].fix == "Pass greater_is_better=True."


@pytest.mark.parametrize(
    ("model", "data"),
    [
        pytest.param(Classifier, points, id="module", marks=pytest.mark.slow),
        pytest.param(language_model, sentences, id="tied", marks=pytest.mark.slow),
        pytest.param(partial(language_model, True), sentences, id="lora", marks=pytest.mark.slow),
    ],
)
def test_a_resumed_fit_is_identical_and_goes_on_with_our_state(model, data):
    run = partial(train, max_steps=10, restore_callback_states_from_checkpoint=True, **SAVING)
    whole = run(model(), data(), [nnd.transformers_callback(preflight=False)])

    checkpoint = "out/checkpoint-5"
    resumed = run(model(), data(), [nnd.transformers_callback()], checkpoint=checkpoint)

    assert_identical(weights_and_moments(resumed), weights_and_moments(whole))
    for trainer, steps in (whole, 10), (resumed, 5):
        assert (summary(trainer).steps, alarms(trainer)) == (steps, [])
        assert "lost-state" in summary(trainer).checked
    (track,) = json_text.loads(Path("out/checkpoint-10/nndebug.json").read_bytes())["tracks"]
    assert [row[0] for row in track["recent"]] == list(range(10))


@pytest.mark.slow
def test_a_trained_layer_that_peft_leaves_out_of_its_checkpoint_is_named():
    model = language_model(lora=True)
    model.base_model.model.transformer.ln_f.requires_grad_(True)

    trainer = train(model, sentences(), [nnd.transformers_callback()], max_steps=5, **SAVING)

    (found,) = alarms(trainer)
    assert (found.rule, found.where) == ("lost-state", "base_model.model.transformer.ln_f")


@pytest.mark.slow
def test_weights_that_are_reset_after_resuming_are_named():
    class Resets(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.net[4].reset_parameters()

    run = partial(train, max_steps=7, **SAVING)
    run(Classifier(), points(), [nnd.transformers_callback()])

    callbacks = [nnd.transformers_callback(), Resets()]
    trainer = run(Classifier(), points(), callbacks, checkpoint="out/checkpoint-5")

    assert [(f.rule, f.where) for f in alarms(trainer)] == [("lost-state", "net.4")]


@pytest.mark.slow
@pytest.mark.parametrize("state", [None, b'{"version": 1, "tra', b"[]"])
def test_a_checkpoint_without_our_state_or_with_a_damaged_one_resumes(state, capsys):
    run = partial(train, max_steps=7, **SAVING)
    run(Classifier(), points())
    if state is not None:
        Path("out/checkpoint-5/nndebug.json").write_bytes(state)

    callbacks = [nnd.transformers_callback()]
    trainer = run(Classifier(), points(), callbacks, checkpoint="out/checkpoint-5")

    assert (summary(trainer).steps, alarms(trainer)) == (2, [])
    assert ("could not be read" in capsys.readouterr().out) == (state is not None)


@pytest.mark.slow
def test_a_checkpoint_with_only_the_model_may_start_a_new_schedule():
    run = partial(train, max_steps=7, save_only_model=True, **SAVING)
    run(Classifier(), points(), [nnd.transformers_callback()])

    callbacks = [nnd.transformers_callback()]
    trainer = run(Classifier(), points(), callbacks, checkpoint="out/checkpoint-5")

    assert alarms(trainer) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "skips", "expected"), [(5, False, ["resume-repeats"]), (5, True, []), (10, False, [])]
)
def test_a_resumed_fit_that_does_not_skip_what_it_has_seen(step, skips, expected):
    run = partial(train, max_steps=14, train_sampling_strategy="sequential", **SAVING)
    run(Classifier(), points(80), [nnd.transformers_callback()])

    callbacks, checkpoint = [nnd.transformers_callback()], f"out/checkpoint-{step}"
    trainer = run(
        Classifier(), points(80), callbacks, checkpoint=checkpoint, ignore_data_skip=not skips
    )

    assert [finding.rule for finding in alarms(trainer)] == expected
