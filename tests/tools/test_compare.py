"""``nndebug compare`` on real fits that differ in one thing."""

import json
import math
import re

import numpy as np
import pytest
import torch.nn.functional as F

import lightning_nndebug as nnd
from lightning_nndebug.cli import main
from lightning_nndebug.errors import InputError
from lightning_nndebug.output.record_reader import RecordedSample
from lightning_nndebug.tools.compare.layers import LayerPair
from tests.support import Classifier, blobs, fit, loader, mlp


class Changed(Classifier):
    """Calls each change once, just before its step."""

    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.batches = loader(*blobs(2048))
        self.factor = 1.0

    def on_train_batch_end(self, *args):
        if change := self.changes.get(self.global_step):
            change(self)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.factor


def run(folder, changes=None, steps=80, **options):
    model = Changed(changes or {})
    callbacks = nnd.default_callbacks(preflight=False, **options)
    fit(model, model.batches, callbacks, max_steps=steps, default_root_dir=folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return run(tmp_path_factory.mktemp("base"))


def raise_rate(model):
    model.trainer.optimizers[0].param_groups[0]["lr"] *= 1.5


def reorder_data(model):
    for column in model.batches.dataset.tensors:
        column.copy_(column.flip(0))


def freeze(model):
    model.net[0].requires_grad_(False)


def freeze_two(model):
    model.net[:2].requires_grad_(False)


def drop_from_optimizer(model):
    del model.trainer.optimizers[0].param_groups[0]["params"][-2:]


def scale_one_gradient(model):
    model.net[4].weight.register_hook(lambda gradient: gradient * 50)


def scale_all_gradients(model):
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * 2)


def scale_loss(model):
    model.factor = 2.0


@pytest.mark.parametrize(
    ("change", "what", "where", "seen_at"),
    [
        (raise_rate, "learning rate", None, 60),
        (reorder_data, "data", None, 69),
        (freeze, "layer", "net.0", 69),
        (freeze_two, "layer", "net", 69),
        (drop_from_optimizer, "layer", "net.4", 69),
        (scale_one_gradient, "layer", "net.4", 69),
        (scale_all_gradients, "gradient norm", None, 60),
        (scale_loss, "loss", None, 60),
    ],
)
def test_a_change_at_step_60_is_named(base, change, what, where, seen_at):
    other = run("other", {60: change})

    for result in (nnd.compare(base, other), nnd.compare(other, base)):
        assert (result.step, result.agreed_until) == (60, 59)
        assert (result.cause.what, result.cause.where, result.cause.step) == (what, where, seen_at)


@pytest.mark.parametrize(
    ("first", "second", "what"),
    [
        (raise_rate, reorder_data, "learning rate"),
        (reorder_data, raise_rate, "data"),
        (freeze, reorder_data, "layer"),
        (raise_rate, freeze, "learning rate"),
    ],
)
def test_of_two_changes_between_samples_the_earlier_is_named(base, first, second, what):
    assert nnd.compare(base, run("other", {60: first, 63: second})).cause.what == what


def test_on_a_sampled_step_the_first_differing_output_is_named(base):
    def change_norm(model):
        model.net[1].eps = 0.1

    cause = nnd.compare(base, run("other", {69: change_norm})).cause

    assert (cause.what, cause.where) == ("layer", "net.1")


def test_the_only_layer_that_trains_is_not_blamed_for_the_loss():
    a, b = run("a", {1: freeze_two}), run("b", {1: freeze_two, 60: scale_loss})

    assert nnd.compare(a, b).cause.what == "loss"


def test_a_rate_that_changed_in_steps_left_out_of_the_record_is_named():
    a, b = (
        run(name, changes, steps=400, every_n_steps=200)
        for name, changes in (("a", {}), ("b", {70: raise_rate}))
    )

    result = nnd.compare(a, b)

    assert result.agreed_until < 70 < result.step and result.cause.what == "learning rate"


def test_another_model_is_named_as_such(base):
    fit(Classifier(mlp(norm=False)), callbacks=[nnd.GradNormAggregator()], max_steps=2)

    cause = nnd.compare(base, ".").cause

    assert cause.what == "model" and "net.1.weight" in cause.detail


def test_a_change_after_the_last_sample_is_seen(base):
    result = nnd.compare(base, run("other", {73: raise_rate}, steps=75))

    assert (result.step, result.cause.what) == (73, "learning rate")


def test_a_shorter_run_at_another_cadence_agrees(base, capsys):
    other = run("other", steps=47, every_n_steps=7)
    capsys.readouterr()

    assert main(["compare", str(base), other]) == 0
    printed = capsys.readouterr().out
    assert "agree on every step that both recorded, to 46" in printed
    assert "max_steps: 80 against 47" in printed


@pytest.mark.parametrize("factor", [math.nan, math.inf])
def test_runs_that_fail_alike_agree_and_one_that_fails_alone_does_not(base, factor):
    changes = {5: lambda m: setattr(m, "factor", factor), 6: lambda m: setattr(m, "factor", 1)}
    a, b = (run(name, changes, steps=12) for name in "ab")

    assert nnd.compare(a, b).same
    assert (nnd.compare(base, a).step, nnd.compare(base, a).cause.what) == (5, "loss")


@pytest.mark.parametrize(
    ("a", "b", "differing"),
    [
        (math.inf, math.inf, []),
        (math.nan, math.nan, []),
        (math.nan, math.inf, ["head.weight"]),
        (math.inf, 1.0, ["head.weight"]),
        (math.nan, 0.0, ["head.weight"]),
    ],
)
def test_a_norm_that_is_not_finite_agrees_only_with_its_like(a, b, differing):
    names = ["body.weight", "head.weight"]
    a, b = (RecordedSample(0, None, {}, {"grad_norm": (names, np.array([1, x]))}) for x in (a, b))

    assert LayerPair(a, b, 1e-6).differing() == LayerPair(b, a, 1e-6).differing() == differing


def test_tolerance_lets_drift_pass(base):
    other = run("other", {5: lambda model: setattr(model, "factor", 1.0001)}, steps=8)

    assert nnd.compare(base, other).step == 5
    assert nnd.compare(base, other, tolerance=0.01).same


def test_the_command_prints_text_and_json(base, capsys):
    other = run("other", {60: freeze})
    capsys.readouterr()

    assert main(["compare", str(base), other]) == 1
    assert "First: layer net.0 (seen at step 69): no gradient in B" in capsys.readouterr().out
    assert main(["compare", str(base), other, "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["same"], result["step"], result["cause"]["where"]) == (False, 60, "net.0")
    assert [parting["what"] for parting in result["others"]] == ["gradient norm", "loss"]


def test_runs_without_a_common_step_are_an_error():
    options = {"callbacks": [nnd.NonFiniteGuard()]}
    fit(Classifier(), max_steps=16, default_root_dir="a", **options).save_checkpoint("a.ckpt")
    fit(Classifier(), max_steps=20, default_root_dir="b", ckpt_path="a.ckpt", **options)

    with pytest.raises(InputError, match=r"steps 0 to 15 .* steps 16 to 19"):
        nnd.compare("a", "b")


def test_what_a_record_lacks_is_not_passed_off_as_equal():
    for name in "ab":
        fit(Classifier(), callbacks=[nnd.NonFiniteGuard()], max_steps=3, default_root_dir=name)

    assert "layers" in nnd.compare("a", "b").not_compared


class Validated(Classifier):
    """Its validation loss is multiplied by ``factor`` from the second epoch on."""

    def __init__(self, factor=1.0, lr=1e-2):
        super().__init__(lr=lr)
        self.factor = factor

    def validation_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("val_loss", loss * (self.factor if self.current_epoch else 1))


def validated(folder, **changes):
    data, held_out = loader(*blobs(64)), loader(*blobs(16, seed=1))
    model, options = Validated(**changes), {"max_epochs": 3, "default_root_dir": folder}
    return fit(model, data, [nnd.LossCheck()], held_out, **options).callback_metrics["val_loss"]


@pytest.mark.parametrize("factor", [100.0, math.nan])
def test_runs_that_train_alike_and_validate_otherwise_part(factor):
    validated("a"), validated("same"), validated("b", factor=factor)

    result = nnd.compare("a", "b")

    assert (result.step, result.agreed_until, result.cause.what) == (7, 6, "validation loss")
    left, right = map(float, result.cause.detail.split(" against "))
    assert right == pytest.approx(factor * left, nan_ok=True)
    assert nnd.compare("a", "same").same


def test_validation_is_not_blamed_for_what_training_did():
    validated("a"), validated("b", lr=0.1)
    fit(Classifier(), loader(*blobs(64)), [nnd.LossCheck()], default_root_dir="none")

    result = nnd.compare("a", "b")

    assert (result.cause.what, result.others[-1].what) == ("learning rate", "validation loss")
    assert "validation" in nnd.compare("a", "none").not_compared


def test_markdown_has_the_validation_losses(capsys):
    final = validated("a")

    main(["report", "a", "--markdown"])

    table = capsys.readouterr().out.partition("| Step | Validation loss |")[2]
    assert re.findall(r"^\| (\d+) ", table, re.M) == ["3", "7", "11"]
    assert f"| 11 | {final:.4g} |" in table
