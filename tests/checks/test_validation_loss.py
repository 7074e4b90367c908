"""A validation loss that is not finite."""

import math

import pytest
import torch
import torch.nn.functional as F

import lightning_nndebug as nnd
from lightning_nndebug.cli import main
from lightning_nndebug.output.record_reader import read_run
from tests.support import Classifier, alarms, blobs, fit, loader, mlp, rules

RULE = "validation-not-finite"


class Validated(Classifier):
    def __init__(self, report):
        super().__init__(mlp(norm=False))
        self.report = report

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.report(self, F.cross_entropy(self(batch[0]), batch[1]))


def logs(name="val_loss", **options):
    return lambda module, loss: module.log(name, loss, **options)


def held_out(is_spoiled=False):
    x, y = blobs(32, seed=1)
    x[20] = math.nan if is_spoiled else x[20]
    return loader(x, y)


def validate(report, val, callbacks=(), data=None, **options):
    data = loader(*blobs(48)) if data is None else data
    return fit(Validated(report), data, [nnd.LossCheck(), *callbacks], val, **options)


@pytest.mark.parametrize(
    ("report", "name"),
    [
        (logs(), "val_loss"),
        (logs("val/mse"), "val/mse"),
        (logs(on_step=True, on_epoch=True), "val_loss"),
        (lambda module, loss: loss, "the returned loss"),
        (lambda module, loss: {"loss": loss.item()}, "the returned loss"),
    ],
)
@pytest.mark.parametrize("loaders", [1, 2])
def test_a_nan_is_named_with_its_loader_and_fails_the_gate(report, name, loaders):
    trainer = validate(report, [held_out(), held_out(True)][-loaders:])

    (finding,) = alarms(trainer)
    assert (finding.rule, finding.severity, finding.step) == (RULE, "error", 2)
    assert finding.evidence["losses"] == [name + "/dataloader_idx_1" * (loaders - 1)]
    assert main(["report", ".", "--fail-on", "error", "--json"]) == 1


def test_a_loss_that_turns_infinite_is_told_with_its_last_finite_step():
    def report(module, loss):
        module.log("val_loss", loss / (module.current_epoch != 2))

    (finding,) = alarms(validate(report, held_out(), max_epochs=4))

    assert (finding.rule, finding.step) == (RULE, 8)
    assert "val_loss is inf" in finding.message and "last finite at step 5" in finding.message


def test_a_further_term_is_only_a_warning():
    def report(module, loss):
        module.log_dict({"val_loss": loss, "val_depth_loss": math.nan})

    assert [(f.rule, f.severity) for f in alarms(validate(report, held_out()))] == [
        (RULE, "warning")
    ]


def test_values_that_may_well_be_nan_raise_no_alarm():
    def report(module, loss):
        module.log_dict({"val_loss": loss.nan_to_num(1.0), "val_loss_std": math.nan})
        module.log_dict({"best_val_loss": math.inf, "val_precision": math.nan})
        return loss

    trainer = validate(report, held_out(True))

    assert not alarms(trainer)
    assert RULE in read_run(".").summary.checked


def test_without_a_validation_loss_the_rule_is_not_checked():
    validate(lambda module, loss: None, held_out(True))

    assert "no validation loss" in read_run(".").summary.not_checked[RULE]


def test_a_skipped_step_does_not_explain_it():
    x, y = blobs(48)
    x[20] = math.nan

    trainer = validate(logs(), held_out(True), [nnd.NonFiniteGuard()], loader(x, y))

    assert rules(trainer) == ["non-finite", RULE]


@pytest.mark.parametrize(
    ("callbacks", "expected"), [(lambda: [nnd.NonFiniteGuard()], ["non-finite"]), (list, [RULE])]
)
def test_a_model_that_is_nan_in_training_too_raises_one_alarm(callbacks, expected):
    model = Validated(logs())
    model.net.register_forward_hook(lambda module, args, output: output * math.nan)

    trainer = fit(model, loader(*blobs(48)), [nnd.LossCheck(), *callbacks()], held_out())

    assert rules(trainer) == expected


def test_a_plain_loop_is_told_too():
    model = Classifier()
    with nnd.watch(model, model.configure_optimizers(), callbacks=[nnd.LossCheck()]) as watcher:
        for x, y in watcher.validation(held_out(True)):
            with torch.no_grad():
                watcher.loss(F.cross_entropy(model(x), y))

    assert rules(watcher) == [RULE]
