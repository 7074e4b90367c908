"""No error of ours reaches the fit, and none passes for a clean result."""

import copy
import errno
import io
import math
import os
import pickle
import pkgutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from importlib import import_module
from operator import attrgetter

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import lightning_nndebug as nnd
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.diagnosis import Diagnosis
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import Run
from lightning_nndebug.core.sink import Sink
from lightning_nndebug.integrations.lightning.driver import driver_of
from lightning_nndebug.output import console
from tests.callbacks.test_guards import Weighted, loss_scaling, weighted
from tests.callbacks.test_lifecycle import RawOptimizer, assert_no_hooks
from tests.integrations import test_watch as plain
from tests.support import (
    ROOT,
    Classifier,
    assert_identical,
    blobs,
    fit,
    loader,
    make_trainer,
    mlp,
    random_state,
    rules,
    training_state,
)

PACKAGE = "lightning_nndebug"
STEPS = 12


@pytest.fixture(autouse=True)
def as_in_production(monkeypatch):
    monkeypatch.delenv("NNDEBUG_RAISE_INTERNAL_ERRORS")


class Validated(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))


def short_fit(callbacks, steps=STEPS, **options):
    data, val = loader(*blobs(16 * steps)), loader(*blobs(16, seed=1))
    trainer = fit(Validated(), data, callbacks, val, max_epochs=1, log_every_n_steps=2, **options)
    trainer.save_checkpoint("last.ckpt")
    return trainer, [training_state(trainer), random_state()]


@cache
def bare(steps=STEPS):
    return short_fit([], steps)[1]


def break_it(monkeypatch, target, name=None, after=0):
    """Make a function raise from its call number ``after`` on. Returns the list of its failures."""
    if name is None:
        path, _, name = f"{PACKAGE}.{target}".rpartition(".")
        target = pkgutil.resolve_name(path)
    working, calls, failures = getattr(target, name), [], []

    def broken(*args, **kwargs):
        calls.append(name)
        if len(calls) <= after:
            return working(*args, **kwargs)
        if name == "close":  # Nobody else knows which hooks a probe has.
            working(*args)
        failures.append(name)
        raise ZeroDivisionError("planted")

    monkeypatch.setattr(target, name, broken)
    return failures


def subclasses(base):
    for module in pkgutil.walk_packages(nnd.__path__, f"{PACKAGE}."):
        if module.name.split(".")[1] in ("callbacks", "checks", "output"):
            import_module(module.name)
    found, waiting = set(), [base]
    while waiting:
        found.update(children := waiting.pop().__subclasses__())
        waiting += children
    ours = (kind for kind in found if kind.__module__.startswith(PACKAGE))
    return sorted(ours, key=lambda kind: kind.__name__)


def overridden(base):
    """Each class of ours with each method of ``base`` that it has its own version of."""
    return [
        pytest.param(kind, name, id=f"{kind.__name__}.{name}")
        for kind in subclasses(base)
        for name, member in vars(kind).items()
        if callable(member)
        and hasattr(base, name)
        and name not in vars(object).keys() - {"__init__"}
        and (name != "__init__" or base is not Check)
    ]


def whole_suite():
    return [*nnd.default_callbacks(), nnd.GradSpikeGuard(), nnd.StopOnFinding()]


def every_logger():
    return [TensorBoardLogger("board"), CSVLogger("table")]


def assert_contained(trainer, state, failures, capsys, loses_checks=True, steps=STEPS):
    assert_identical(state, bare(steps))
    assert_no_hooks(trainer)
    assert "step" not in vars(trainer.optimizers[0])
    if failures and loses_checks:
        assert "planted" in nnd.findings(trainer)[-1].message
        assert rules(trainer) == ["internal-error"]
        assert "failed and is now off" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), [*overridden(Probe), *overridden(Check)])
def test_each_method_of_each_probe_and_check_may_raise(kind, method, monkeypatch, capsys):
    failures = break_it(monkeypatch, kind, method)

    trainer, state = short_fit(whole_suite(), 3, logger=CSVLogger("table"))

    assert_contained(trainer, state, failures, capsys, steps=3)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), overridden(Sink))
def test_each_method_of_each_sink_may_raise(kind, method, monkeypatch, capsys):
    if (kind.__name__, method) == ("ConsoleSink", "__init__"):
        pytest.skip("it only assigns, and is what tells of a failure")
    failures = break_it(monkeypatch, kind, method)

    trainer, state = short_fit(whole_suite(), 3, logger=every_logger())

    assert_contained(trainer, state, failures, capsys, method == "__init__", steps=3)


def break_rules(monkeypatch, rule_ids):
    """Each runs at the first chance, whatever it would wait for, and raises."""
    add = Diagnosis.add

    def fail():
        raise ZeroDivisionError("planted")

    def add_broken(self, found, thresholds):
        broken = {"function": fail, "needs": (Run,), "min_steps": 0}
        add(self, [replace(r, **broken) if r.id in rule_ids else r for r in found], thresholds)

    monkeypatch.setattr(Diagnosis, "add", add_broken)


@pytest.mark.parametrize(
    "rule_ids",
    [pytest.param(set(RULES), id="all")]
    + [pytest.param({rule_id}, id=rule_id, marks=pytest.mark.slow) for rule_id in RULES],
)
def test_each_rule_may_raise(rule_ids, monkeypatch, capsys):
    break_rules(monkeypatch, rule_ids)
    suite = whole_suite()

    trainer, state = short_fit(suite, 3)

    idle = nnd.RankConsistency, nnd.TokenCheck
    brought = (callback for callback in suite if not isinstance(callback, idle))
    in_force = rule_ids & {rule.id for callback in brought for rule in callback.rules}
    in_force -= {"test-split", "weights-not-loaded", "weights-reinitialised"}  # Not in this fit.
    assert_contained(trainer, state, in_force, capsys, steps=3)
    assert all("planted" in driver_of(trainer).summary.not_checked[rule] for rule in in_force)


@pytest.mark.parametrize(
    ("target", "after"),
    [
        ("integrations.lightning.driver.TrainerFit", 0),
        ("output.sinks.standard_sinks", 0),
        ("callbacks.diagnostics.DataCheck.probes", 0),
        ("integrations.lightning.private.logger_step", 5),
        ("core.undo.window.Window.add", 1),
        ("core.sampler.Sampler.on_loss", 2),
        ("core.meter.StepMeter.measure", 10),
        ("core.updates.Updates.conclude", 3),
        ("integrations.lightning.private.evaluation_metrics", 0),
        ("integrations.lightning.driver.save", 0),
        ("core.probe.Probe.close", 0),
    ],
)
def test_an_error_on_the_way_turns_the_monitor_off_once(target, after, monkeypatch, capsys):
    break_it(monkeypatch, target, after=after)

    trainer, state = short_fit(nnd.default_callbacks(preflight=False))

    printed = capsys.readouterr().out
    assert_contained(trainer, state, None, capsys)
    assert printed.count("failed and is now off") == printed.count("1 problem found") == 1
    assert rules(trainer) == ["internal-error"]
    assert driver_of(trainer).summary.checked == []


def test_a_lightning_that_has_moved_its_logged_values_costs_only_those(monkeypatch):
    moved = attrgetter("fit_loop._renamed")
    monkeypatch.setattr(f"{PACKAGE}.integrations.lightning.private._LOGGED_VALUES", moved)

    trainer, state = short_fit(nnd.default_callbacks(preflight=False))

    summary = driver_of(trainer).summary
    assert_identical(state, bare())
    assert (rules(trainer), "non-finite" in summary.checked) == ([], True)
    assert "validation-not-finite" in summary.not_checked
    assert "self.log" in summary.notes[0]


def test_a_check_that_fails_takes_no_other_with_it(monkeypatch, capsys):
    failures = break_it(monkeypatch, nnd.GradNormAggregator, "record_step", after=3)

    trainer, state = short_fit(
        [*nnd.default_callbacks(preflight=False), nnd.StopOnFinding("warning")]
    )

    summary = driver_of(trainer).summary
    assert_contained(trainer, state, failures, capsys)
    assert len(failures) == 1
    assert "planted" in summary.not_checked["no-gradient"]
    assert "non-finite" in summary.checked


@pytest.mark.parametrize(
    "target",
    [
        "checks.non_finite.inquiry.rerun",
        "checks.non_finite.inquiry.Inquiry.save",
        "checks.non_finite.probes.RuinProbe.check",
        "checks.non_finite.probes.RuinProbe.begin_sample",
    ],
)
def test_a_guard_that_cannot_explain_still_skips(target, monkeypatch):
    def run(columns, callbacks):
        return fit(Weighted(), loader(*columns), callbacks, max_epochs=1)

    break_it(monkeypatch, target)
    x, y, weight = weighted(14, {12: 1e4})
    x[16 * 3] = x[16 * 7] = math.nan

    trainer = run((x, y, weight), [nnd.NonFiniteGuard(), nnd.GradSpikeGuard(capture=True)])

    expected = run(weighted(14, without=(3, 7, 12)), [])
    assert_identical(training_state(trainer), training_state(expected))
    assert rules(trainer) == ["non-finite", "internal-error"]
    assert ("intact" in nnd.findings(trainer)[0].message) == ("Ruin" not in target)


def test_the_tests_own_setting_raises_what_would_be_contained(monkeypatch):
    monkeypatch.setenv("NNDEBUG_RAISE_INTERNAL_ERRORS", "1")
    break_it(monkeypatch, "checks.non_finite.inquiry.rerun")

    with pytest.raises(ZeroDivisionError, match="planted"):
        fit(Weighted(), loader(*weighted(3, {1: math.nan})), [nnd.NonFiniteGuard()])


@pytest.mark.parametrize("where", ["closure", "optimizer"])
def test_the_users_own_exception_passes_through_our_step(where):
    class Failing(torch.optim.SGD):
        def step(self, closure):
            if where == "closure":
                model.net = None
            closure()
            raise TypeError("the user's own")

    model, trainer = Classifier(optimizer=Failing), make_trainer([nnd.NonFiniteGuard()])

    with pytest.raises(TypeError, match=r"the user's own|not callable"):
        trainer.fit(model, loader())

    assert nnd.findings(trainer) == []


@pytest.mark.parametrize(
    ("target", "after"),
    [
        ("callbacks.watch.open_outputs", 0),
        ("integrations.plain.fit.backend_for", 0),
        ("integrations.plain.fit.LoopFit.read_loader", 0),
        ("core.monitor.Monitor.begin_batch", 2),
        ("core.monitor.Monitor.before_backward", 2),
        ("integrations.backward.BackwardReadings.measure", 2),
        ("core.monitor.Monitor.before_update", 2),
        ("core.monitor.Monitor.begin_evaluation_batch", 0),
        ("core.monitor.Monitor.finish", 0),
    ],
)
def test_a_plain_loop_goes_on_too(target, after, monkeypatch):
    def run(watch):
        model, optimizer = plain.make()
        watcher = watch(model, optimizer)
        plain.train(model, optimizer, plain.batches(6), watcher, clip=1.0)
        plain.evaluate(model, plain.batches(1), watcher)
        return watcher, optimizer, [plain.state(model, optimizer), torch.get_rng_state()]

    break_it(monkeypatch, target, after=after)

    watcher, optimizer, state = run(lambda *parts: nnd.watch(*parts, callbacks=nnd.DeadReLU()))
    stored, summary = watcher.state_dict(), watcher.close()

    assert_identical(state, run(lambda *parts: plain.Unwatched)[2])
    assert (rules(watcher), summary.checked, stored["version"]) == (["internal-error"], [], 1)
    assert "step" not in vars(optimizer)
    assert not torch.overrides._get_current_function_mode_stack()


class Full(io.StringIO):
    def write(self, text):
        raise OSError(errno.ENOSPC, "No space left on device")


def closed():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("stream", [Full, closed, lambda: io.TextIOWrapper(io.BytesIO(), "ascii")])
def test_what_stdout_refuses_goes_to_stderr(stream, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdout", stream())

    console.say("in Größe")

    assert capsys.readouterr().err == "nndebug: in Größe\n"


@pytest.mark.parametrize("is_terminal", ["", pytest.param("1", marks=pytest.mark.slow)])
def test_a_process_whose_stdout_has_no_reader_exits_with_zero(is_terminal):
    reader, writer = os.pipe()
    os.close(reader)
    code = f"from {PACKAGE}.output.console import say; say('first'); say('second')"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""}
    environment.update({"FORCE_COLOR": "1"} if is_terminal else {})

    done = subprocess.run(
        [sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE, env=environment
    )
    os.close(writer)

    assert done.returncode == 0, done.stderr
    assert b"first" in done.stderr


class Copier(L.Callback):
    """Copies everything in reach, from within a sampled step and between two."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 1:
            parts = trainer.callbacks, trainer.optimizers, module
            pickle.loads(pickle.dumps(parts))
            copy.deepcopy(parts)

    def on_train_epoch_end(self, trainer, module):
        torch.save([trainer.callbacks, trainer.strategy, trainer.precision_plugin], "parts.pt")
        copy.deepcopy(trainer.strategy)
        pickle.loads(pickle.dumps(trainer))


@pytest.mark.parametrize("kind", [Classifier, RawOptimizer])
def test_what_can_be_copied_in_mid_fit_without_us_can_be_with_us(kind):
    def run(callbacks):
        options = {"plugins": [loss_scaling(4.0)]} if kind is Classifier else {}
        return fit(kind(), loader(*blobs(48)), [*callbacks, Copier()], max_epochs=1, **options)

    expected = training_state(run([]))

    trainer = run([*nnd.default_callbacks(), nnd.GradSpikeGuard()])

    assert_identical(training_state(trainer), expected)
    assert rules(trainer) == []
    callbacks, strategy, plugin = torch.load("parts.pt", weights_only=False)
    assert strategy.post_training_step.__self__ is strategy
    assert kind is RawOptimizer or plugin.scaler.step.__self__ is plugin.scaler
    assert rules(fit(Classifier(), None, callbacks[:-1], max_steps=2)) == []


def test_pickled_callbacks_do_not_take_the_module_along():
    class Local(Classifier):  # Cannot be pickled.
        def on_after_backward(self):
            sizes.append(len(pickle.dumps(self.trainer.callbacks)))

    sizes = []
    net = torch.nn.Sequential(mlp(), torch.nn.Linear(3, 2**17), torch.nn.Linear(2**17, 3))

    fit(Local(net), loader(*blobs(16)), nnd.default_callbacks(preflight=False), max_epochs=1)

    assert sizes[0] < 2**19


def test_a_watched_optimizer_and_scaler_can_be_copied():
    model, optimizer = plain.make()
    scaler = torch.amp.GradScaler("cpu")
    with nnd.watch(model, optimizer, scaler=scaler, callbacks=nnd.NonFiniteGuard()) as watcher:
        twin, its_optimizer, its_scaler = pickle.loads(pickle.dumps((model, optimizer, scaler)))
        its_scaler.scale(plain.loss_of(twin, plain.batches(1)[0])).backward()
        its_scaler.step(its_optimizer)

    assert watcher.step == 0
    assert not torch.equal(twin[0].weight, model[0].weight)


@pytest.mark.parametrize("is_automatic", [True, False])
def test_a_fit_without_an_optimizer_runs_and_is_not_blamed(is_automatic):
    class Calibrating(Classifier):
        automatic_optimization = is_automatic

        def training_step(self, batch, batch_idx):
            self(batch[0])

        def configure_optimizers(self):
            return None

    trainer = fit(Calibrating(), None, [*nnd.default_callbacks(), nnd.GradSpikeGuard()])

    assert_identical(
        dict(trainer.lightning_module.state_dict()),
        dict(fit(Calibrating()).lightning_module.state_dict()),
    )
    assert nnd.findings(trainer) == []
    assert driver_of(trainer).summary.not_checked["not-in-optimizer"] == "the fit has no optimizer"
