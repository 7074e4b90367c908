"""The suite under transformers' Trainer: harmless, silent, and with true numbers."""

import copy
import gc
import pickle
import weakref
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from accelerate.state import GradientState
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.errors import InputError
from lightning_nndebug.integrations.patch import Patch
from lightning_nndebug.integrations.transformers.driver import driver_of
from lightning_nndebug.output.record_reader import read_run
from tests.integrations.transformers.support import (
    END,
    Classifier,
    language_model,
    make_trainer,
    outcome,
    points,
    sentences,
    train,
)
from tests.support import Classifier as LightningClassifier
from tests.support import (
    alarms,
    assert_identical,
    fit,
    needs_duck_callbacks,
    rules,
    skip_unless_transformers_compiles,
)

slow = partial(pytest.param, marks=pytest.mark.slow)
EVERYTHING = {"gradient_accumulation_steps": 5, "gradient_checkpointing": True, "bf16": True}


def summary(trainer):
    return driver_of(trainer).summary


@pytest.mark.parametrize(
    ("lora", "options"),
    [
        pytest.param(False, {"gradient_accumulation_steps": 2, "max_steps": 4}, id="accumulation"),
        slow(False, {"max_steps": 60}, id="plain"),
        slow(True, {}, id="lora"),
        slow(False, {"gradient_checkpointing": True}, id="checkpointing"),
        slow(False, {"bf16": True}, id="bf16"),
        slow(True, EVERYTHING, id="all of them"),
        slow(False, {"label_smoothing_factor": 0.1}, id="labels popped"),
        slow(False, {"neftune_noise_alpha": 5}, id="noisy embeddings"),
        slow(False, {"optim": "adafactor", "max_grad_norm": 0}, id="no clipping"),
        slow(False, {"torch_compile": True, "torch_compile_backend": "eager"}, id="compiled"),
        slow(False, {"warmup_steps": 5, "lr_scheduler_type": "cosine"}, id="warm-up"),
        slow(False, {"eval_on_start": True, "save_strategy": "steps", "save_steps": 6,
                     "load_best_model_at_end": True}, id="best model"),
    ],
)  # fmt: skip
def test_a_healthy_fit_is_bit_identical_and_silent(lora, options):
    if "torch_compile" in options:
        skip_unless_transformers_compiles()
    options = {"eval_strategy": "steps", "eval_steps": 3, **options}
    run = partial(train, given={"eval_dataset": sentences(16, held_out=True)}, **options)

    expected = outcome(run(language_model(lora), sentences()))
    trainer = run(language_model(lora), sentences(), [nnd.transformers_callback()])

    assert_identical(outcome(trainer), expected)
    assert alarms(trainer) == []
    assert summary(trainer).steps == trainer.state.global_step
    needs_calls = () if "torch_compile" in options else ("label-shift", "end-token")
    assert {"non-finite", "lr-schedule", *needs_calls} <= set(summary(trainer).checked)
    assert Path("out/nndebug/report.html").exists()


@pytest.mark.parametrize(
    ("model", "data"), [(language_model, sentences), (Classifier, points)], ids=["tokens", "rows"]
)
def test_the_loss_and_the_norm_are_those_that_the_trainer_logs(model, data):
    """With a short last window, and with a loss that the model or else the Trainer divides."""
    watching = nnd.transformers_callback(callbacks=nnd.GradNormAggregator())
    options = {"gradient_accumulation_steps": 3, "max_steps": 4, "max_grad_norm": 0.01}

    trainer = train(model(), data(64), [watching], logging_steps=1, **options)

    ours, theirs = read_run("out").steps[0].values(), trainer.state.log_history[:4]
    assert [step.loss for step in ours] == pytest.approx([row["loss"] for row in theirs], 1e-5)
    assert [step.norm for step in ours] == pytest.approx([row["grad_norm"] for row in theirs], 1e-5)


def shifted(rows):
    for row in rows:
        row["labels"] = nn.functional.pad(row["labels"][1:], (0, 1), value=-100)
    return rows


def without_end(rows):
    for row in rows:
        row["labels"][row["input_ids"] == END] = -100
    return rows


@pytest.mark.parametrize("smoothing", [0, slow(0.1)])
@pytest.mark.parametrize(
    ("spoil", "rule"), [(shifted, "label-shift"), slow(without_end, "end-token")]
)
def test_wrong_labels_are_named(spoil, rule, smoothing):
    options = {"label_smoothing_factor": smoothing, "max_steps": 4}

    trainer = train(language_model(), spoil(sentences()), [nnd.transformers_callback()], **options)

    assert rules(trainer) == [rule]


class Raises(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 2:
            raise KeyError("theirs")


def test_an_exception_gets_a_summary_and_leaves_nothing_behind():
    trainer = make_trainer(Classifier(), points(), [Raises()], max_steps=3)
    trainer.add_callback(nnd.transformers_callback(preflight=False))

    with pytest.raises(KeyError, match="theirs"):
        trainer.train()

    assert (summary(trainer).steps, summary(trainer).error) == (2, "KeyError: 'theirs'")
    assert not {"training_step", "prediction_step", "_prepare_inputs"} & vars(trainer).keys()
    patched = vars(trainer.accelerator) | vars(trainer.optimizer.optimizer)
    assert not any(isinstance(value, Patch) for value in patched.values())
    trainer.remove_callback(Raises)
    trainer.train()
    assert (summary(trainer).steps, summary(trainer).error) == (3, None)


def test_a_callback_that_was_removed_checks_nothing_more():
    watching = nnd.transformers_callback()
    trainer = make_trainer(Classifier(), points(), [watching], max_steps=2)

    trainer.remove_callback(watching)
    trainer.train()

    assert not Path("out/nndebug").exists()
    with pytest.raises(InputError, match="nothing was checked"):
        nnd.findings(trainer)


@pytest.mark.slow
def test_one_callback_serves_several_trainers_and_del_frees_each_model_at_once():
    watching = nnd.transformers_callback()
    gc.disable()
    try:
        for _ in range(2):
            model = Classifier()
            model.large = nn.Parameter(torch.ones(1001, 1000), requires_grad=False)
            trainer = train(model, points(), [watching], max_steps=3)
            trainer.evaluate(points(16, seed=1))
            assert summary(trainer).steps == 3
            held = weakref.ref(model), weakref.ref(model.net[0].weight)
            del trainer, model
            assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_of_the_trainer_is_watched_by_itself(duplicate):
    """A hyperparameter search with Ray sends the Trainer to its workers."""
    GradientState._reset_state()  # After any fit, Accelerate's shared state cannot be pickled.
    watching = nnd.transformers_callback(callbacks=nnd.NonFiniteGuard())
    trainer = make_trainer(Classifier(), points(), [watching], max_steps=2)

    (twin := duplicate(trainer)).train()

    assert (summary(twin).steps, summary(trainer)) == (2, None)


class OwnStep(transformers.Trainer):
    """Goes past the preparation of inputs, and past Accelerate's backward."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model.train()(**inputs)["loss"]
        loss.backward()
        return loss.detach()


@pytest.mark.slow
def test_a_training_step_of_the_users_own_is_followed():
    watching = nnd.transformers_callback()

    trainer = train(Classifier(), points(), [watching], kind=OwnStep, logging_steps=1, max_steps=4)

    losses = [row["loss"] for row in trainer.state.log_history[:4]]
    steps = read_run("out").steps[0].values()
    assert [step.loss for step in steps] == pytest.approx(losses, 1e-5)
    assert alarms(trainer) == []
    assert "cannot-overfit" in summary(trainer).not_checked


def test_a_loop_of_the_users_own_is_not_taken_for_a_healthy_fit(capsys):
    class OwnLoop(transformers.Trainer):
        def train(self, **options):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)
            self.callback_handler.on_train_end(self.args, self.state, self.control)

    trainer = train(Classifier(), points(), [nnd.transformers_callback()], kind=OwnLoop)

    assert summary(trainer).checked == []
    assert "a training loop of its own" in capsys.readouterr().out


@pytest.mark.slow
def test_a_stream_without_a_length_is_watched():
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, seed):
            self.seed = seed

        def __iter__(self):
            return iter(points(56, self.seed))

    options = {"gradient_accumulation_steps": 2, "given": {"eval_dataset": Stream(1)}}
    options |= {"eval_strategy": "steps", "logging_strategy": "epoch", "report_to": ["tensorboard"]}

    trainer = train(Classifier(), Stream(0), [nnd.transformers_callback()], **options)

    assert (summary(trainer).steps, alarms(trainer)) == (12, [])


def test_files_stay_out_of_what_is_pushed_to_the_hub():
    from huggingface_hub.utils import filter_repo_objects

    watching = nnd.transformers_callback(callbacks=nnd.NonFiniteGuard())
    trainer = make_trainer(Classifier(), points(), [watching], max_steps=1)
    trainer.args.push_to_hub = True  # Only now, or the Trainer would create a repository.

    trainer.train()

    ours = [str(path.relative_to("out")) for path in Path("out").rglob("nndebug/*")]
    assert ours
    assert list(filter_repo_objects(ours, ignore_patterns=["_*", "checkpoint-*"])) == []


@pytest.mark.parametrize("callbacks", [nnd.default_callbacks, lambda: [nnd.DebugSuite()]])
def test_a_callback_for_lightning_names_the_right_one(callbacks):
    with pytest.raises(TypeError, match=r"for Lightning.*transformers_callback\(\)"):
        make_trainer(Classifier(), points(), callbacks())
    trainer = make_trainer(Classifier(), points())
    trainer.add_callback(callbacks()[0])
    with pytest.raises(TypeError, match=r"transformers_callback\(\)"):
        trainer.train()


@needs_duck_callbacks
def test_lightning_names_the_right_callback_too():
    with pytest.raises(TypeError, match=r"for transformers.Trainer.*default_callbacks\(\)"):
        fit(LightningClassifier(), callbacks=[nnd.transformers_callback()])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"callbacks": []}, ValueError, "must not be empty"),
        ({"callbacks": [L.Callback()]}, TypeError, "this package's, got Callback"),
        ({"callbacks": nnd.DeadReLU(), "ignore": ["x"]}, ValueError, "to those callbacks"),
        ({"ignore": ["label-shifted"]}, ValueError, "Did you mean 'label-shift'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        nnd.transformers_callback(**arguments)


def test_findings_of_a_trainer_that_was_not_watched_are_an_error():
    with pytest.raises(InputError, match=r"transformers_callback\(\)"):
        nnd.findings(make_trainer(Classifier(), points()))
