"""A fused optimizer skips on the device. On a CPU, that device is a stand-in."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop
from torchmetrics import MeanSquaredError

import lightning_nndebug as nnd
from lightning_nndebug.core import meter
from lightning_nndebug.core.undo import on_device
from lightning_nndebug.integrations.lightning.driver import driver_of
from tests.backends.test_gpu import During, host_syncs
from tests.like_a_device import like_a_device
from tests.support import (
    Classifier,
    alarms,
    assert_identical,
    blobs,
    fit,
    loader,
    make_trainer,
    mlp,
    training_state,
    whole_summary,
)

slow = partial(pytest.param, marks=pytest.mark.slow)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FUSED = partial(AdamW, fused=True)
MOMENTUM = partial(SGD, momentum=0.9, fused=True)
# After the opening, no step is sampled.
guard = partial(nnd.NonFiniteGuard, every_n_steps=1000)


def data(batches, bad=()):
    x, y = blobs(16 * batches)
    x[[16 * index for index in bad]] = torch.nan
    return loader(x, y)


@contextmanager
def skipping_on(device):
    """Gives the steps that were left to the device."""
    steps, arm = [], on_device.DeviceSkip.arm

    def note(self, first, *args):
        steps.append(first.raw[-1])
        arm(self, first, *args)

    stand_in = like_a_device() if device == "cpu" else nullcontext()
    with stand_in, patch.object(on_device.DeviceSkip, "arm", note):
        yield steps


class AfterEachBatch(L.Callback):
    def __init__(self):
        self.states = []

    def on_train_batch_end(self, trainer, module, *args):
        gradients = [p.grad.nan_to_num(7.0) for p in module.parameters() if p.grad is not None]
        buffers = [buffer.nan_to_num(7.0) for buffer in module.buffers()]
        self.states.append(copy.deepcopy([training_state(trainer), gradients, buffers]))


def both_ways(make_model, batches, device="cpu", callbacks=lambda: [guard()], **options):
    """Asserts that each batch ends as if the host had decided. Gives the Trainers and the steps."""

    def run():
        seen = AfterEachBatch()
        where = {"accelerator": device, "devices": 1, "max_epochs": 1}
        return fit(make_model(), batches, [*callbacks(), seen], **where, **options), seen.states

    with patch.object(on_device, "SKIPPING_DEVICES", ()):
        waited, expected = run()
    with skipping_on(device) as steps:
        trainer, states = run()
    assert_identical(states, expected)
    assert not hasattr(trainer.optimizers[0], "found_inf")
    return trainer, waited, steps


def outcomes(trainer):
    (track,) = driver_of(trainer).state_dict()["tracks"]
    return [(row[0], row[5]) for row in track["recent"]]


@devices
@pytest.mark.parametrize(
    ("optimizer", "bad", "options"),
    [
        (FUSED, [12], {"gradient_clip_val": 0.1}),
        (MOMENTUM, [0, 12, 13, 14, 17], {}),
        slow(FUSED, [24, 31], {"accumulate_grad_batches": 2}),
        slow(FUSED, [0, 12, 13, 14, 19], {}),
        slow(FUSED, [12], {"precision": "bf16-mixed"}),
        slow(FUSED, [12], {"precision": "bf16-true"}),
        slow(FUSED, [12], {"precision": "64-true"}),
        slow(FUSED, [12], {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}),
        slow(partial(Adam, fused=True, amsgrad=True, weight_decay=0.1), [12], {}),
        slow(partial(SGD, fused=True), [12], {}),
        slow(partial(Adagrad, fused=True), [12], {}),
    ],
)
def test_a_skip_on_the_device_is_one_on_the_host(device, optimizer, bad, options):
    if device == "cuda" and optimizer.func is Adagrad:
        pytest.skip("not every torch has that kernel")
    window = options.get("accumulate_grad_batches", 1)
    make_model = partial(Classifier, optimizer=optimizer)

    trainer, waited, steps = both_ways(make_model, data(20 * window, bad), device, **options)

    assert 12 in steps and 13 not in steps
    skipped = [step for step, outcome in outcomes(trainer) if outcome == "non-finite"]
    assert skipped == [index // window for index in bad]
    assert outcomes(trainer) == outcomes(waited)
    assert list(map(str, alarms(trainer))) == list(map(str, alarms(waited)))
    assert (alarms(trainer)[0].step, alarms(trainer)[0].evidence["stage"]) == (skipped[0], "input")


@devices
def test_a_healthy_fit_is_unchanged_and_an_ordinary_step_reads_nothing(device):
    def run(callbacks):
        counter = During(host_syncs(device), 110, 130) if device == "cuda" else Reads(110, 130)
        options = {"accelerator": device, "devices": 1, "max_epochs": 1, "gradient_clip_val": 0.1}
        with like_a_device() if device == "cpu" else nullcontext() as counter.device:
            trainer = fit(Classifier(optimizer=FUSED), data(131), [counter, *callbacks], **options)
        return training_state(trainer), counter

    (bare, unwatched), (state, watched) = run([]), run(nnd.default_callbacks(preflight=False))

    assert_identical(state, bare)
    assert len(watched.result) == len(unwatched.result)
    # Each step's numbers are taken up once the next backward is queued behind them.
    assert device == "cuda" or watched.waits == [1] * 20


class Reads(L.Callback):
    """The stand-in's reads and waits from the start of one step to the start of another."""

    def __init__(self, first, last):
        self.first, self.last = first, last

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.first:
            self.before = self.device.reads, len(self.device.waits)
        elif trainer.global_step == self.last:
            self.result = range(self.device.reads - self.before[0])
            self.waits = self.device.waits[self.before[1] :]


class RootOfDropped(Classifier):
    """In one batch it takes a root at zero, but only where dropout has put one."""

    def training_step(self, batch, batch_idx):
        scores = self(batch[0])
        penalty = F.dropout(scores.square() + 1, 0.2, self.training and batch_idx == 12).sqrt()
        return F.cross_entropy(scores, batch[1]) + 1e-3 * penalty.mean()

    def validation_step(self, batch, batch_idx):
        pass


@devices
@pytest.mark.parametrize("interval", [slow(1.0), 13])
def test_the_origin_is_found_late_with_the_same_noise_and_modes(device, interval):
    options = {"val": data(1), "val_check_interval": interval}

    trainer, waited, steps = both_ways(
        partial(RootOfDropped, None, FUSED), data(15), device, **options
    )

    (found,) = alarms(trainer)
    assert 12 in steps and (found.step, found.evidence["stage"]) == (12, "backward")
    assert found.message == alarms(waited)[0].message and "sqrt" in found.message


@pytest.mark.slow
@pytest.mark.parametrize("patience", [2, 10])
def test_too_many_skips_stop_the_fit_at_the_same_step(patience):
    limits = nnd.Thresholds(max_consecutive_skips=patience)
    trainer = make_trainer([guard(limits)])

    with skipping_on("cpu") as steps, pytest.raises(nnd.NonFiniteError, match="in a row"):
        trainer.fit(Classifier(optimizer=FUSED), data(30, range(12, 30)))

    assert steps[-1] == 12 and trainer.global_step == 12 + patience


class Logs(Classifier):
    def __init__(self):
        super().__init__(optimizer=FUSED)
        self.error, self.losses = MeanSquaredError(), []

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.losses.append(loss.item())
        self.error.update(loss.detach()[None], torch.zeros(1))
        self.log("mean", loss, on_step=False, on_epoch=True)
        self.log("square", self.error, on_step=False, on_epoch=True)
        return loss


class ReadsMeans(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        assert trainer.callback_metrics["mean"].isfinite()


@pytest.mark.parametrize(
    ("bad", "batches", "left_out"), [(12, 16, [12, 13]), slow(15, 16, [15]), slow(15, 20, [15])]
)
def test_logged_totals_go_back_to_before_the_skipped_step(bad, batches, left_out):
    with skipping_on("cpu") as steps:
        trainer = fit(model := Logs(), data(batches, [bad]), [ReadsMeans(), guard()], max_steps=16)

    kept = torch.tensor([loss for n, loss in enumerate(model.losses) if n not in left_out])
    assert bad in steps and len(kept) == 16 - len(left_out)
    assert trainer.callback_metrics["mean"] == pytest.approx(kept.mean().item())
    assert trainer.callback_metrics["square"] == pytest.approx(kept.square().mean().item())


@pytest.mark.slow
def test_a_checkpoint_right_after_the_step_knows_of_its_skip():
    saver = L.pytorch.callbacks.ModelCheckpoint("saved", "it", every_n_train_steps=13)
    with skipping_on("cpu") as steps:
        options = {"max_epochs": 1, "enable_checkpointing": True}
        fit(Classifier(optimizer=FUSED), data(15, [12]), [guard(), saver], **options)

    saved = torch.load("saved/it.ckpt")
    assert 12 in steps and all(value.isfinite().all() for value in saved["state_dict"].values())
    assert saved["callbacks"]["lightning_nndebug"]["tracks"][0]["outcomes"] == {"non-finite": 1}


class Repairs(Classifier):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters():
            parameter.grad.nan_to_num_(0.0)


@pytest.mark.slow
def test_gradients_that_a_hook_repairs_are_applied_and_the_buffers_stay_finite():
    with skipping_on("cpu") as steps:
        trainer = fit(Repairs(optimizer=FUSED), data(15, [12]), [guard()], max_epochs=1)

    assert 12 in steps and {outcome for _, outcome in outcomes(trainer)} == {"applied"}
    assert all(buffer.isfinite().all() for buffer in trainer.lightning_module.buffers())
    assert "your own code made finite: 1." in whole_summary(trainer)


class Steep(Classifier):
    """At step 12, one gradient holds this value."""

    def __init__(self, value):
        super().__init__(optimizer=FUSED)
        self.value = value

    def training_step(self, batch, batch_idx):
        term = self.net[0].bias[0] * (self.value if batch_idx == 12 else 0.0)
        return super().training_step(batch, batch_idx) + term


@pytest.mark.slow
def test_an_infinity_that_clipping_by_value_mends_is_applied():
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}

    trainer, _, steps = both_ways(partial(Steep, torch.inf), data(15), **options)

    assert 12 in steps and (12, "applied") in outcomes(trainer)


@pytest.mark.slow
def test_a_norm_beyond_float32_is_skipped_and_booked_as_skipped():
    seen = AfterEachBatch()
    with skipping_on("cpu"):
        trainer = fit(Steep(1e20), data(15), [guard(), seen], max_epochs=1)

    assert_identical(seen.states[12][0], seen.states[11][0])
    assert (12, "non-finite") in outcomes(trainer)


@pytest.mark.slow
def test_the_default_suite_finds_the_same_around_its_samples_and_writes():
    def run():
        logger = L.pytorch.loggers.CSVLogger(".")
        model, suite = Classifier(optimizer=FUSED), nnd.default_callbacks(preflight=False)
        batches = data(160, [118, 139, 148])
        return fit(model, batches, suite, max_epochs=1, logger=logger, log_every_n_steps=20)

    waited = run()
    with skipping_on("cpu") as steps:
        trainer = run()

    assert {118, 139, 148} <= set(steps)
    assert_identical(training_state(trainer), training_state(waited))
    assert outcomes(trainer) == outcomes(waited)
    assert list(map(str, alarms(trainer))) == list(map(str, alarms(waited)))


class Unfreezes(Classifier):
    """Its first layer has a gradient, and so a state, only from the bad step on."""

    def configure_optimizers(self):
        return MOMENTUM([{"params": layer.parameters()} for layer in self.net[::4]], self.lr)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(batch_idx >= 12)


class ReplacesBuffer(Classifier):
    def forward(self, x):
        self.register_buffer("mean", x.mean(0))
        return self.net(x)


class Manual(Classifier):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def hooked(*args, **kwargs):
    optimizer = FUSED(*args, **kwargs)
    optimizer.register_step_post_hook(lambda *args: None)
    return optimizer


def wrapped(*args, **kwargs):
    optimizer = FUSED(*args, **kwargs)
    optimizer.step = partial(optimizer.step)
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "optimizer", "callbacks"),
    [
        (Unfreezes, None, lambda: [guard()]),
        (ReplacesBuffer, FUSED, lambda: [guard()]),
        (Manual, FUSED, lambda: [guard()]),
        (Classifier, AdamW, lambda: [guard()]),
        (Classifier, hooked, lambda: [guard()]),
        (Classifier, wrapped, lambda: [guard()]),
        (Classifier, FUSED, lambda: [guard(capture=True)]),
        (Classifier, FUSED, lambda: [guard(), nnd.GradSpikeGuard(every_n_steps=1000)]),
    ],
)
def test_the_host_decides_where_the_device_cannot(kind, optimizer, callbacks):
    trainer, _, steps = both_ways(partial(kind, None, optimizer), data(15, [12]), "cpu", callbacks)

    assert 12 not in steps and (12, "non-finite") in outcomes(trainer)


@pytest.mark.slow
def test_the_host_decides_if_it_is_to_raise_under_a_loss_scaler_and_on_a_cpu():
    scaler = torch.amp.GradScaler("cpu", 2.0**8)
    plugins = [L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    with skipping_on("cpu") as steps:
        fit(Classifier(optimizer=FUSED), data(15), [guard(action="raise")])
        fit(Classifier(optimizer=FUSED), data(15), [guard()], plugins=plugins)
    with skipping_on("the real CPU") as more:
        fit(Classifier(optimizer=FUSED), data(15), [guard()])

    assert steps == more == []


def plain_loop(batches, after_step, perturbs=False):
    model = mlp()
    optimizer = FUSED(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    options = {"scheduler": schedule, "callbacks": [guard()]}

    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    with nnd.watch(model, optimizer, step=step, **options) as watcher:
        for batch in watcher.batches(batches):
            optimizer.zero_grad()
            watcher.loss(step(model, batch)).backward()
            if perturbs:  # SAM, by hand.
                moves = [(p.data, 0.01 * p.grad) for p in model.parameters()]
                for weight, move in moves:
                    weight += move
                optimizer.zero_grad()
                watcher.loss(step(model, batch)).backward()
                for weight, move in moves:
                    weight -= move
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            after_step(watcher)
    return watcher, [dict(model.state_dict()), optimizer.state_dict()["state"]]


@pytest.mark.parametrize("perturbs", [False, slow(True)])
def test_a_plain_loop_skips_on_the_device_and_can_ask_for_the_verdict(perturbs):
    verdicts = []
    waited, expected = plain_loop(data(20, [15]), lambda watcher: None, perturbs)

    with skipping_on("cpu") as steps:
        watcher, state = plain_loop(data(20, [15]), lambda w: verdicts.append(w.skipped), perturbs)

    assert_identical(state, expected)
    assert (15 in steps) is not perturbs
    assert verdicts == [step == 15 for step in range(20)]
    assert list(map(str, watcher.findings)) == list(map(str, waited.findings))


def test_an_ordinary_step_of_a_plain_loop_reads_nothing():
    reads = []
    with like_a_device() as device:
        plain_loop(data(24), lambda watcher: reads.append(device.reads))

    assert reads[14] == reads[23] > 0


@pytest.mark.slow
def test_transformers_trainer_skips_on_the_device_and_reads_no_more_than_alone():
    from tests.integrations.transformers import support

    def run(callbacks, rows, device=None):
        snapshots, reads = support.Snapshots(), []
        counter = support.transformers.TrainerCallback()
        counter.on_step_end = lambda *args, **kwargs: reads.append(device and device.reads)
        options = {"optim": "adamw_torch_fused", "train_sampling_strategy": "sequential"}
        watching = [snapshots, counter, *callbacks]
        trainer = support.train(support.Classifier(), rows, watching, max_steps=20, **options)
        return trainer, snapshots.after, reads

    def ours():
        return [nnd.transformers_callback(callbacks=[guard()])]

    spoiled = support.points(160)
    spoiled[8 * 12]["x"] = torch.full((8,), torch.nan)
    waited, expected, _ = run(ours(), spoiled)
    with skipping_on("cpu") as steps:
        trainer, states, _ = run(ours(), spoiled)
    with like_a_device() as device:
        bare, watched = (run(each, support.points(160), device)[2] for each in ([], ours()))

    assert_identical(states, expected)
    assert 12 in steps and list(map(str, alarms(trainer))) == list(map(str, alarms(waited)))
    assert watched[19] - watched[12] == bare[19] - bare[12]


class Clock(L.Callback):
    """A step takes 100 ticks, a read ``wait`` more, and the optimizer's own Python 10."""

    def __init__(self, wait):
        self.now, self.wait = 1.0, wait

    def tick(self, ticks):
        self.now += ticks

    def on_train_start(self, trainer, module):
        optimizer = trainer.optimizers[0]
        begin_group = optimizer._init_group
        optimizer._init_group = lambda *args: (self.tick(10), begin_group(*args))[1]

    def on_before_backward(self, *args):
        self.tick(100)


@pytest.mark.parametrize(
    ("optimizer", "wait", "options", "share"),
    [
        (AdamW, 15, {}, "7%" if torch.__version__ < "2.7" else "8%"),
        slow(SGD, 5, {}, "4%"),
        slow(AdamW, 3, {}, None),
        slow(FUSED, 15, {}, None),
        slow(RMSprop, 15, {}, None),
        slow(partial(AdamW, foreach=True), 15, {}, None),
        slow(AdamW, 15, {"precision": "bf16-mixed", "gradient_clip_val": 1.0}, None),
    ],
)
def test_a_costly_wait_is_mentioned_if_fusing_would_end_it(optimizer, wait, options, share):
    clock = Clock(wait)
    with (
        like_a_device() as device,
        patch.object(meter, "perf_counter", lambda: clock.now),
        patch.object(on_device, "perf_counter", lambda: clock.now),
        patch("torch.optim.adam._get_value", torch._C.TensorBase.item),  # Its count is on the host.
    ):
        device.on_read = partial(clock.tick, wait)
        trainer = fit(
            Classifier(None, optimizer), data(35), [clock, guard()], max_epochs=1, **options
        )

    summary = whole_summary(trainer)
    assert summary.count("fused=True") == (share is not None)
    assert share is None or f"about {share} of each step" in summary
