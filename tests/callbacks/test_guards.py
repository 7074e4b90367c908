"""What a skipped step leaves behind, and when skipping turns into an alarm or an error."""

import math
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import LBFGS, SGD, AdamW

import lightning_nndebug as nnd
from tests.checks.test_origin import Planted, sqrt_at_zero
from tests.support import (
    Classifier,
    alarms,
    assert_identical,
    blobs,
    fit,
    loader,
    make_trainer,
    mlp,
    scalars,
    training_state,
)


def loss_scaling(scale, **options):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale, **options))


class Weighted(Classifier):
    """The third column multiplies the loss. No dropout, since a skipped step draws noise too."""

    def __init__(self, **options):
        super().__init__(mlp(dropout=0), **options)

    def training_step(self, batch, batch_idx):
        x, y, weight = batch
        return (F.cross_entropy(self(x), y, reduction="none") * weight).mean()


class TwoPlayers(Classifier):
    """Steps two optimizers by hand. The third column divides the second one's loss."""

    def __init__(self):
        super().__init__(mlp(dropout=0))
        self.critic = nn.Linear(8, 3)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        x, y, divisor = batch
        for optimizer, net in zip(self.optimizers(), (self.net, self.critic), strict=True):
            with self.toggled_optimizer(optimizer):
                losses = F.cross_entropy(net(x), y, reduction="none")
                optimizer.zero_grad()
                self.manual_backward((losses if net is self.net else losses / divisor).mean())
                optimizer.step()

    def configure_optimizers(self):
        return [AdamW(net.parameters(), 1e-2) for net in (self.net, self.critic)]


def weighted(batches, weights=None, without=()):
    """``weights`` maps the index of a batch to the weight of its samples."""
    x, y = blobs(16 * batches)
    weight = torch.tensor([(weights or {}).get(i, 1.0) for i in range(batches)])
    kept = torch.tensor([i not in without for i in range(batches)]).repeat_interleave(16)
    return [column[kept] for column in (x, y, weight.repeat_interleave(16))]


def skipped(trainer):
    return {f.rule: f.evidence["skipped"] for f in nnd.findings(trainer) if "skipped" in f.evidence}


FUSED = partial(AdamW, fused=True)
SETUPS = {
    "plain": (AdamW, dict),
    "accumulation": (partial(SGD, momentum=0.9), lambda: {"accumulate_grad_batches": 3}),
    "fused": (FUSED, dict),
    "clip-norm": (AdamW, lambda: {"gradient_clip_val": 0.1}),
    "clip-value": (AdamW, lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "scaler": (AdamW, lambda: {"plugins": [loss_scaling(4.0, growth_interval=7)]}),
    "fused-scaler": (FUSED, lambda: {"plugins": [loss_scaling(4.0)], "accumulate_grad_batches": 3}),
    "lbfgs": (partial(LBFGS, max_iter=3), dict),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("rule", ["non-finite", "gradient-spike"])
def test_a_run_with_one_bad_window_ends_as_the_run_without_it(setup, rule):
    optimizer, options = SETUPS[setup]
    window = range(21, 21 + options().get("accumulate_grad_batches", 1))
    x, y, weight = weighted(30, {21: 1000.0} if rule == "gradient-spike" else None)
    if rule == "non-finite":
        x[16 * 21] = math.nan  # Reaches BatchNorm's statistics too.

    def run(columns, callbacks):
        trainer = fit(
            Weighted(optimizer=optimizer), loader(*columns), callbacks, max_epochs=1, **options()
        )
        return trainer, [training_state(trainer), trainer.precision_plugin.state_dict()]

    guarded, state = run((x, y, weight), [nnd.GradSpikeGuard(), nnd.NonFiniteGuard()])

    assert skipped(guarded) == {rule: 1}
    assert_identical(state, run(weighted(30, without=window), [])[1])


class Remembers(nn.Module):
    """Buffers of each rank that change: in place, by being replaced, and by growing."""

    def __init__(self):
        super().__init__()
        for name in "ab":
            self.register_buffer(f"total_{name}", torch.zeros(()))
            self.register_buffer(f"row_{name}", torch.zeros(3))
            self.register_buffer(f"table_{name}", torch.zeros(2, 3))

    def forward(self, x):
        seen = x.detach()
        for position, buffer in enumerate(self.buffers()):
            buffer.add_(seen.mean() + position)
        self.row_b = self.row_b + seen[0] if self.total_b < 40 else self.row_b
        return x


class Growing(Weighted):
    def on_train_batch_end(self, *args):
        if self.global_step in (12, 17):
            row = self.net[-1].row_a
            row.resize_(len(row) + 1).fill_(self.global_step)


def test_a_skip_puts_back_buffers_of_any_rank_also_after_they_were_replaced_or_resized():
    def run(columns, callbacks):
        model = Growing()
        model.net.append(Remembers())
        return training_state(fit(model, loader(*columns), callbacks, max_epochs=1))

    x, y, weight = weighted(24)
    x[16 * 17] = x[16 * 21] = math.nan

    guarded = run((x, y, weight), [nnd.NonFiniteGuard()])

    assert_identical(guarded, run(weighted(24, without=(17, 21)), []))


def test_both_of_two_optimizers_skip_a_bad_batch_under_the_whole_suite():
    x, y, weight = weighted(8)
    x[16 * 3] = math.nan

    guarded = fit(TwoPlayers(), loader(x, y, weight), nnd.default_callbacks(preflight=False))
    plain = fit(TwoPlayers(), loader(*weighted(8, without=[3])))

    assert_identical(training_state(guarded), training_state(plain))
    assert "It began in the data" in alarms(guarded)[0].message


def test_only_the_optimizer_with_the_bad_loss_skips():
    trainer = fit(
        TwoPlayers(),
        loader(*weighted(8, {3: 0.0})),
        nnd.default_callbacks(preflight=False),
        max_epochs=1,
    )

    steps = [next(iter(optimizer.state.values()))["step"] for optimizer in trainer.optimizers]
    assert steps == [8, 7]
    assert alarms(trainer)[0].evidence["cause"] == "division-by-zero"


def test_the_schedule_advances_and_the_guards_log_one_count():
    class Scheduled(Weighted):
        def configure_optimizers(self):
            optimizer = SGD(self.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = fit(
        Scheduled(),
        loader(*weighted(20, {7: math.nan, 12: 1e4})),
        [nnd.NonFiniteGuard(), nnd.GradSpikeGuard()],
        logger=TensorBoardLogger("logs"),
        log_every_n_steps=5,
        max_epochs=1,
    )

    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * 0.9**20)
    assert scalars("logs")["nndebug/skipped_steps"] == [(4, 0), (9, 1), (14, 2), (19, 2)]


@pytest.mark.parametrize(("count", "severity"), [(5, "warning"), (6, "error")])
def test_frequent_skips_are_an_error_that_does_not_stop_the_fit(count, severity):
    data = loader(*weighted(40, dict.fromkeys(range(1, 6 * count, 6), math.nan)))

    trainer = fit(Weighted(), data, [nnd.NonFiniteGuard()], max_epochs=1)

    assert (trainer.global_step, alarms(trainer)[0].severity) == (40, severity)


def test_no_step_is_saved_unless_asked_and_the_findings_say_how():
    data = loader(*weighted(20, {7: math.nan, 12: 1e4}))

    trainer = fit(Weighted(), data, [nnd.NonFiniteGuard(), nnd.GradSpikeGuard()], max_epochs=1)

    assert not list(Path().rglob("step-*"))
    assert ["(capture=True) saves" in found.message for found in nnd.findings(trainer)] == [
        True
    ] * 2


def stopped(model, data, guard, match, **options):
    trainer = make_trainer([guard], **options)
    with pytest.raises(nnd.NonFiniteError, match=match):
        trainer.fit(model, data)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    return trainer


def test_ten_in_a_row_raise_and_nine_do_not():
    bad = dict.fromkeys([*range(2, 11), *range(15, 30)], math.nan)

    trainer = stopped(Weighted(), loader(*weighted(30, bad)), nnd.NonFiniteGuard(), "10 steps in a")

    assert trainer.global_step == 25


def test_the_error_explains_the_steps_that_ended_the_fit_and_not_an_earlier_one():
    x, y, weight = weighted(30, dict.fromkeys(range(15, 30), math.nan))
    x[40] = math.nan

    stopped(Weighted(), loader(x, y, weight), nnd.NonFiniteGuard(), r"batch\[2\]")


def test_action_raise_stops_at_the_first_with_clean_weights():
    x, y = blobs()
    x[16 * 4] = math.nan

    trainer = stopped(Classifier(), loader(x, y), nnd.NonFiniteGuard(action="raise"), "At step 4")

    assert trainer.global_step == 5


@pytest.mark.parametrize(("value", "step"), [(math.nan, 22), (math.inf, 31)])
def test_weights_ruined_between_samples_raise(value, step):
    """An infinity may be a mask, until the steps after it keep failing."""

    class Vandal(Classifier):
        def on_train_batch_end(self, *args):
            if self.global_step == 22:
                self.net[0].bias.data[0] = value

    trainer = make_trainer([nnd.NonFiniteGuard()])
    with pytest.raises(nnd.NonFiniteError, match=rf"in net\.0\.bias, step {step}") as raised:
        trainer.fit(Vandal(), loader())

    assert "intact" not in str(raised.value) and "those from before" not in str(raised.value)


def test_a_weight_that_masks_with_minus_infinity_is_no_ruin():
    model, (x, y) = Classifier(nn.Linear(8, 4)), blobs()
    model.net.bias.data[3] = -math.inf
    x[40] = math.nan

    (finding,) = alarms(fit(model, loader(x, y), [nnd.NonFiniteGuard()]))

    assert (finding.severity, finding.evidence["stage"]) == ("warning", "input")


def test_ignore_silences_the_finding_but_still_guards():
    guard = nnd.NonFiniteGuard(ignore=["non-finite"])
    data = loader(*weighted(20, dict.fromkeys(range(5, 20), math.nan)))

    assert nnd.findings(stopped(Weighted(), data, guard, r"\[non-finite\]")) == []


@pytest.mark.parametrize("optimizer", [AdamW, FUSED])
def test_routine_overflows_are_counted_and_left_to_the_scaler(optimizer):
    def run(callbacks, **options):
        plugin = loss_scaling(2.0**24, growth_interval=2)
        trainer = fit(Classifier(optimizer=optimizer), None, callbacks, plugins=[plugin], **options)
        return trainer, [training_state(trainer), plugin.state_dict()]

    guards = [nnd.NonFiniteGuard(action="raise"), nnd.GradSpikeGuard()]
    trainer, state = run(guards, logger=TensorBoardLogger("logs"))

    applied = next(iter(trainer.optimizers[0].state.values()))["step"]
    assert scalars("logs")["nndebug/scaler_overflows"][-1][1] == 32 - applied > 8
    assert nnd.findings(trainer) == []
    assert_identical(state, run([])[1])


def test_a_nan_gradient_of_a_finite_loss_is_left_to_the_scaler_and_not_run_again():
    class Counted(Planted):
        def training_step(self, batch, batch_idx):
            calls.append(batch_idx)
            return super().training_step(batch, batch_idx)

    def run(callbacks):
        plugin, data = loss_scaling(256.0), loader(*weighted(6, {3: 0.0}))
        trainer = fit(Counted(sqrt_at_zero), data, callbacks, plugins=[plugin])
        return trainer, [training_state(trainer), plugin.state_dict()]

    calls = []
    trainer, state = run([nnd.NonFiniteGuard()])

    assert calls == [*range(6)] * 2
    assert nnd.findings(trainer) == []
    assert_identical(state, run([])[1])


def test_rank_zero_reports_and_saves_what_began_on_another_rank(monkeypatch):
    class Reporting(Weighted):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [column[self.global_rank :: 2] for column in batch]

        def on_train_end(self):
            found = {finding.rule: finding.evidence for finding in nnd.findings(self.trainer)}
            torch.save([found, training_state(self.trainer)[1]], f"rank{self.global_rank}.pt")

    monkeypatch.setattr(os, "environ", os.environ.copy())  # The launcher leaves its port there.
    x, y, weight = weighted(24)
    # Rank 1 gets the odd samples.
    x[32 * 3 + 2 * 4 + 1], weight[32 * 9 + 1] = math.nan, 1e5
    guards = [nnd.NonFiniteGuard(capture=True), nnd.GradSpikeGuard(capture=True)]

    fit(
        Reporting(),
        loader(x, y, weight, batch_size=32),
        guards,
        strategy="ddp_fork",
        devices=2,
        max_epochs=1,
        use_distributed_sampler=False,
    )

    (found, state), (_, other_state) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert (found["non-finite"]["ranks"], found["non-finite"]["samples"]) == ([1], [4])
    assert_identical(state, other_state)
    for evidence in found["non-finite"], found["gradient-spike"]:
        assert nnd.replay(evidence["capture"], Weighted).repeated


def test_an_overflow_stays_routine_when_the_step_edits_its_batch():
    class Editing(Classifier):
        def forward(self, x):
            return self.net(x.log_())  # A second time, this gives NaN.

    x, y = blobs()
    plugin = loss_scaling(2.0**12, growth_interval=1)

    trainer = fit(Editing(), loader(x.exp(), y), [nnd.NonFiniteGuard()], plugins=[plugin])

    assert plugin.scaler.get_scale() < 2.0**30
    assert nnd.findings(trainer) == []


def test_a_collapsing_scale_raises():
    x, y, weight = weighted(16)
    data = loader(x, y, weight * 0)

    stopped(
        Planted(sqrt_at_zero),
        data,
        nnd.NonFiniteGuard(),
        "gradient of sqrt.*scale has collapsed",
        plugins=[loss_scaling(256.0)],
    )


@pytest.mark.parametrize(
    ("guard", "argument"),
    [
        (nnd.NonFiniteGuard, {"action": "warn"}),
        (nnd.NonFiniteGuard, {"capture": "no"}),
        (nnd.GradSpikeGuard, {"max_norm": 0}),
    ],
)
def test_a_bad_argument_names_itself(guard, argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        guard(**argument)
