"""Which steps the guard skips, however the gradients come about and whoever updates the weights."""

import math
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import Precision
from torch.optim import LBFGS, SGD, Optimizer

import lightning_nndebug as nnd
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.undo.window import Window
from lightning_nndebug.integrations.lightning.driver import driver_of
from tests.callbacks.test_guards import Weighted, loss_scaling, skipped, weighted
from tests.integrations import test_watch as plain
from tests.support import (
    Classifier,
    alarms,
    assert_identical,
    blobs,
    fit,
    loader,
    mlp,
    rules,
    training_state,
)


def guard():
    return [nnd.NonFiniteGuard()]


class RareTask(Classifier):
    """Its second task has labels in one batch of five. In the others that loss is 0 / 0."""

    def training_step(self, batch, batch_idx):
        logits, y = self(batch[0]), batch[1]
        rare = y if batch_idx % 5 == 0 else torch.full_like(y, -100)
        return F.cross_entropy(logits, y) + F.cross_entropy(logits, rare)


def test_a_nan_loss_with_sound_gradients_is_reported_and_applied():
    suite = [*nnd.default_callbacks(preflight=False), nnd.NonFiniteGuard(action="raise")]

    trainer = fit(RareTask(), None, suite, max_epochs=4)

    (finding,) = alarms(trainer)
    assert_identical(training_state(trainer), training_state(fit(RareTask(), max_epochs=4)))
    assert (finding.severity, finding.evidence["at_step"]) == ("warning", 1)
    assert "The step was applied" in finding.message


def test_a_nan_loss_does_not_keep_the_scaler_from_backing_off():
    class Always(RareTask):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, 1)

    plugin = loss_scaling(2.0**24, growth_interval=3)

    trainer = fit(Always(), None, guard(), plugins=[plugin])

    assert next(iter(trainer.optimizers[0].state.values()))["step"] > 12
    assert [finding.severity for finding in alarms(trainer)] == ["warning"]


class InfiniteSlope(Classifier):
    """From step 2 on, one gradient is infinite and the loss is finite."""

    def training_step(self, batch, batch_idx):
        bias = self.net[-1].bias[0]
        root = (bias - bias.detach()).sqrt() if batch_idx >= 2 else 0
        return super().training_step(batch, batch_idx) + root


def repair(module):
    for parameter in module.parameters():
        parameter.grad.data.nan_to_num_(0, 1, -1)


class Repairing(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        repair(module)


class RepairsInHook(InfiniteSlope):
    def on_before_optimizer_step(self, optimizer):
        repair(self)


class RepairsInClipping(InfiniteSlope):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        repair(self)


class DropsGradients(InfiniteSlope):
    def on_before_optimizer_step(self, optimizer):
        if not self.net[-1].bias.grad.isfinite().all():
            optimizer.zero_grad()


class RepairsByHand(InfiniteSlope):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        repair(self)
        self.optimizers().step()


@pytest.mark.parametrize(
    ("kind", "others", "options"),
    [
        (RepairsInHook, [], {}),
        (RepairsInClipping, [], {}),
        (DropsGradients, [], {}),
        (RepairsByHand, [], {}),
        (InfiniteSlope, [Repairing()], {}),
        (InfiniteSlope, [], {"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}),
    ],
)
def test_gradients_are_judged_after_the_users_repair(kind, others, options):
    trainer = fit(kind(), None, [*guard(), *others], max_epochs=1, **options)

    expected = fit(kind(), None, others, max_epochs=1, **options)
    assert_identical(training_state(trainer), training_state(expected))
    assert nnd.findings(trainer) == []
    assert "made finite: 14." in driver_of(trainer).summary.notes[-1]


def test_a_plain_loop_may_repair_its_gradients():
    def run(watch):
        model, optimizer = plain.make(net=mlp(norm=False))
        watcher = watch(model, optimizer)
        for batch in watcher.batches(plain.batches(14, spoil=[12])):
            watcher.loss(plain.loss_of(model, batch)).backward()
            repair(model)
            optimizer.step()
            optimizer.zero_grad()
        return plain.state(model, optimizer), watcher

    state, watcher = run(partial(nnd.watch, callbacks=guard()))

    assert "Your own code had made them so" in watcher.close().findings[0].message
    assert_identical(state, run(lambda *parts: plain.Unwatched)[0])


class Normalises(Weighted):
    """A batch of weight zero has finite gradients, which this divides by their norm of zero."""

    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            parameter.grad /= self.net[0].weight.grad.norm()


class NormalisesByHand(Weighted):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        Normalises.on_before_optimizer_step(self, None)
        self.optimizers().step()


@pytest.mark.parametrize("kind", [Normalises, NormalisesByHand])
@pytest.mark.parametrize("scales", [False, True])
def test_a_nan_that_the_users_code_puts_into_the_gradients_is_skipped(kind, scales):
    def run(columns, callbacks):
        plugins = [loss_scaling(4.0)] if scales else None
        return fit(kind(), loader(*columns), callbacks, max_epochs=1, plugins=plugins)

    trainer = run(weighted(14, {12: 0.0}), guard())

    assert all(parameter.isfinite().all() for parameter in trainer.lightning_module.parameters())
    if not (scales and kind is NormalisesByHand):  # There, the scaler sees it and skips.
        assert skipped(trainer) == {"non-finite": 1}
        assert_identical(training_state(trainer), training_state(run(weighted(14, None, [12]), [])))


class Sam(Optimizer):
    """Sharpness-aware minimisation: climbs along one gradient, and descends along the next."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base = SGD(self.param_groups, lr, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for parameter in parameters:
            self.state[parameter]["climb"] = 0.05 * parameter.grad / (norm + 1e-12)
            parameter += self.state[parameter]["climb"]
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.state[parameter].pop("climb")
        self.base.step()

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()


class LooksAhead(SGD):
    """Moves the weights before it calls the closure, and gives no sign of that."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99)
        return super().step(closure)


def closure_of(module, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        module.manual_backward(loss := Weighted.training_step(module, batch, 0))
        return loss

    return closure


def with_closure(module, optimizer, batch):
    optimizer.step(closure_of(module, optimizer, batch))


def sam_with_closure(module, optimizer, batch):
    closure_of(module, optimizer, batch)()
    with_closure(module, optimizer, batch)


def sam_in_halves(module, optimizer, batch):
    for half in optimizer.first_step, optimizer.second_step:
        closure_of(module, optimizer, batch)()
        half()


class ByHand(Weighted):
    def __init__(self, optimizer, step, is_raw):
        super().__init__(optimizer=optimizer)
        self.automatic_optimization, self.step, self.is_raw = False, step, is_raw

    def training_step(self, batch, batch_idx):
        self.step(self, self.optimizers(use_pl_optimizer=not self.is_raw), batch)


class SamInOptimizerStep(Weighted):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        for half in optimizer.first_step, optimizer.second_step:
            closure()
            half()


def schedule_free(parameters, lr):
    return pytest.importorskip("schedulefree").AdamWScheduleFreeClosure(parameters, lr)


STEPPERS = {
    "raw-closure": partial(ByHand, torch.optim.Adam, with_closure, True),
    "raw-lbfgs": partial(ByHand, partial(LBFGS, max_iter=3), with_closure, True),
    "sam-closure": partial(ByHand, Sam, sam_with_closure, False),
    "raw-sam-closure": partial(ByHand, Sam, sam_with_closure, True),
    "sam-halves": partial(ByHand, Sam, sam_in_halves, False),
    "sam-automatic": partial(SamInOptimizerStep, optimizer=Sam),
    "looks-ahead": partial(Weighted, optimizer=LooksAhead),
}


@pytest.mark.parametrize(
    "build",
    [
        *(pytest.param(build, id=name) for name, build in STEPPERS.items()),
        pytest.param(partial(Weighted, optimizer=schedule_free), marks=pytest.mark.slow, id="free"),
    ],
)
def test_a_skip_leaves_nothing_of_a_step_with_a_closure_or_two_halves(build):
    x, y, weight = weighted(14)
    x[16 * 2] = x[16 * 12] = math.nan

    trainer = fit(build(), loader(x, y, weight), guard(), max_epochs=1)

    expected = fit(build(), loader(*weighted(14, without=[2, 12])), max_epochs=1)
    assert_identical(training_state(trainer), training_state(expected))
    assert skipped(trainer) == {"non-finite": 2}
    assert "the weights are intact" in alarms(trainer)[0].message


@pytest.mark.parametrize("name", ["raw-lbfgs", "sam-closure"])
def test_a_step_is_taken_back_if_only_a_later_evaluation_fails(name):
    def run(columns, callbacks):
        model, calls = STEPPERS[name](), []
        step = model.step

        def marked_step(module, optimizer, batch):
            calls[:] = [math.nan if batch[2][0] == 2 else 1, 1]  # Taken from the end.
            step(module, optimizer, batch)

        model.step = marked_step
        model.net.register_forward_hook(lambda *args: args[-1] * (calls.pop() if calls else 1))
        return fit(model, loader(*columns), callbacks, max_epochs=1)

    trainer = run(weighted(14, {12: 2.0}), guard())

    assert_identical(training_state(trainer), training_state(run(weighted(14, None, [12]), [])))
    assert skipped(trainer) == {"non-finite": 1}


@pytest.mark.parametrize("by_hand", [False, True])
def test_sam_in_a_plain_loop(by_hand):
    def run(data, watch):
        model, sam = plain.make(Sam, mlp(dropout=0))
        watcher = watch(model, sam.base if by_hand else sam)
        for batch in watcher.batches(data):
            for half in sam.first_step, sam.second_step:
                watcher.loss(plain.loss_of(model, batch)).backward()
                half()
            sam.zero_grad()
        return plain.state(model, sam.base), watcher

    data = plain.batches(14, spoil=[12])

    state, watcher = run(data, partial(nnd.watch, callbacks=guard()))

    assert [finding.severity for finding in watcher.close().findings] == ["warning"]
    assert_identical(state, run(data[:12] + data[13:], lambda *parts: plain.Unwatched)[0])


def test_code_after_a_skipped_step_still_finds_gradients():
    class Reading(Weighted):
        def on_train_batch_end(self, *args):
            norms.append(float(self.net[0].weight.grad.norm()))

    norms = []

    fit(Reading(), loader(*weighted(3, {1: math.nan})), guard(), max_epochs=1)

    assert [norm > 0 for norm in norms] == [True, False, True]


def test_the_steps_of_a_tuner_in_mid_fit_are_not_ours():
    class Later(L.pytorch.callbacks.LearningRateFinder):
        def on_fit_start(self, *args):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    def run(callbacks):
        finder = Later(num_training_steps=20, max_lr=1e30, early_stop_threshold=None)
        finder._update_attr = False
        return fit(Classifier(optimizer=SGD), None, [finder, *callbacks], max_epochs=3)

    trainer = run(guard())

    assert nnd.findings(trainer) == []
    assert_identical(training_state(trainer), training_state(run([])))


def test_weights_that_were_moved_before_we_knew_are_not_called_intact():
    data = loader(*weighted(3, {0: math.nan}))

    trainer = fit(Weighted(optimizer=LooksAhead), data, guard(), max_epochs=1)

    assert "intact" not in alarms(trainer)[0].message
    assert "had moved the weights" in alarms(trainer)[0].message


def test_an_optimizer_that_is_built_in_mid_fit_is_guarded():
    class Rebuilding(Weighted):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    trainer = fit(Rebuilding(), loader(*weighted(4, {0: math.nan})), guard())

    expected = fit(Rebuilding(), loader(*weighted(4, without=[0])))
    assert_identical(training_state(trainer), training_state(expected))


def test_a_guard_that_cannot_see_the_updates_says_so_at_the_start(capsys):
    class OwnUpdate(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            printed.append(capsys.readouterr().out)
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            for parameter in self.parameters():
                parameter.data -= 0.1 * parameter.grad

    printed, (x, y) = [], blobs(64)
    healthy = fit(OwnUpdate(), loader(x, y), guard(), max_epochs=1)
    x[40] = math.nan

    assert "NonFiniteGuard cannot guard" in printed[1]
    assert "no step can be skipped" in driver_of(healthy).summary.not_checked["non-finite"]
    ruined = fit(OwnUpdate(), loader(x, y), guard(), max_epochs=1)
    assert [finding.severity for finding in alarms(ruined)] == ["error"]


def test_a_skip_passes_through_the_precision_plugin_as_any_step():
    class LikeXla(Precision):
        """As ``XLAPrecision``, which ends the lazy graph after the step and insists on a loss."""

        marks = 0

        def optimizer_step(self, optimizer, model, closure, **kwargs):
            loss = optimizer.step(closure=partial(self._wrap_closure, model, optimizer, closure))
            self.marks += 1
            assert loss is not None
            return loss

    plugin = LikeXla()

    trainer = fit(Weighted(), loader(*weighted(4, {2: math.nan})), guard(), plugins=[plugin])

    assert (skipped(trainer), plugin.marks) == ({"non-finite": 2}, 8)


def test_a_window_needs_no_module_for_its_device():
    class OnXla(Fit):
        device = torch.device("xla")

    window = Window(OnXla(mlp(), []))
    window.add(blobs(4), 0, is_sampled=True)

    assert window.batches[0][2][1] is None


def test_nothing_is_replaced_without_a_guard():
    class Looking(Classifier):
        def on_train_batch_end(self, *args):
            seen.update(vars(self.trainer.optimizers[0]) | vars(self.trainer.precision_plugin))

    seen = {}
    suite = [c for c in nnd.default_callbacks(preflight=False) if type(c) is not nnd.NonFiniteGuard]

    trainer = fit(Looking(), None, suite, max_steps=12)

    assert seen.keys().isdisjoint({"step", "optimizer_step"})
    assert {"updates-rounded-away", "no-gradient"} <= set(driver_of(trainer).summary.checked)
    assert rules(trainer) == []
