"""The one test of whether a run is learning: its error rate, and its verdicts in real fits."""

import copy

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import signal, stats
from torch import nn
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from lightning_nndebug.checks.loss.learning import LEAST_GAIN, Learning
from lightning_nndebug.checks.loss.rules import Baseline, Exchanges, Objective
from lightning_nndebug.checks.loss.sequential import BLOCKS, ERROR_RATE, bounds
from lightning_nndebug.core.run import Plan, Run, Step, Track
from tests.support import (
    Classifier,
    assert_identical,
    blobs,
    fit,
    loader,
    rules,
    training_state,
    whole_summary,
)

NOISES = {
    "normal": lambda rng, n: 1 + 0.2 * rng.standard_normal(n),
    "skewed": lambda rng, n: rng.lognormal(-0.5, 1, n),
    "one-sample-batches": lambda rng, n: 5.0 * (rng.random(n) < 0.2),
    "correlated": lambda rng, n: 1 + signal.lfilter([0.1], [1, -0.5], rng.standard_normal(n)),
}


def is_ever_stuck(losses, baseline):
    run = Run(plan=Plan(steps=60), tracks=[Track()])
    learning = Learning(run, Objective(), Baseline(baseline), Exchanges())
    for step, loss in enumerate(losses.tolist()):
        run.tracks[0].add(Step(step, loss, 1.0, 0.1))
        if (step + 1) % (10 if step < 100 else 50) == 0 and learning.stuck:
            return True
    return False


def share_ever_stuck(noise, level, runs, steps=1000):
    draws = (NOISES[noise](np.random.default_rng(seed), steps) for seed in range(runs))
    return np.mean([is_ever_stuck(level * 0.69 * each, 0.69) for each in draws])


def test_the_bounds_are_students_on_the_means_of_blocks():
    values = np.random.default_rng(0).standard_normal(5 * BLOCKS + 3)
    means = values[3:].reshape(BLOCKS, 5).mean(1)

    low, _, high = bounds(values.tolist())

    expected = stats.t.interval(0.999, BLOCKS - 1, means.mean(), stats.sem(means))
    assert (low, high) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("noise", NOISES)
def test_a_run_at_the_least_gain_is_called_stuck_within_the_error_rate(noise):
    assert share_ever_stuck(noise, 1 - LEAST_GAIN, runs=150) <= ERROR_RATE


def test_replays_at_the_least_gain_keep_the_error_rate_too():
    gains = np.random.default_rng(0).normal(LEAST_GAIN, 0.02, (400, 60)).tolist()

    wrong = [any(bounds(run[:n][-BLOCKS:]).high < LEAST_GAIN for n in range(60)) for run in gains]

    assert np.mean(wrong) <= ERROR_RATE


def test_a_run_that_guesses_is_found_and_a_noisy_task_is_not():
    assert share_ever_stuck("normal", 1.0, runs=20, steps=2000) >= 0.9
    assert share_ever_stuck("normal", 0.60 / 0.69, runs=20) == 0


class Spy(nnd.LossCheck):
    def begin(self, monitor):
        self.monitor = monitor


class Regression(Classifier):
    def __init__(self, loss):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2)), lr=3e-3)
        self.loss = loss

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])


def masked(output, y):
    known = y > -2
    return (F.mse_loss(output[:, 0], y, reduction="none") * known).sum() / known.sum()


def pinball(output, y):
    errors, levels = y[:, None] - output, torch.tensor([0.25, 0.75])
    return torch.maximum(levels * errors, (levels - 1) * errors).mean()


def likelihood(output, y):
    return -torch.distributions.Normal(output[:, 0], F.softplus(output[:, 1])).log_prob(y).mean()


@pytest.mark.parametrize("loss", [masked, pinball, likelihood])
def test_unrelated_targets_show_under_a_loss_that_is_written_by_hand(loss):
    def found(shift):
        x, _ = blobs(8192, seed=shift)
        data = loader(x, x[:, 0].roll(shift), batch_size=64)
        return rules(fit(Regression(loss), data, [nnd.LossCheck()], max_steps=120))

    related, *unrelated = map(found, range(5))

    assert related == []
    assert unrelated.count(["labels-unrelated"]) >= 3  # Replays may agree by chance.


def test_one_replay_gives_the_loss_of_exchanged_outputs_and_changes_nothing():
    x, _ = blobs(2)
    data, spy, seen = loader(x, x[:, 0], batch_size=2), Spy(), []

    def noting(output, y):
        seen.append([pinball(output, y).item(), pinball(output.flip(0), y).item()])
        return pinball(output, y)

    watched = fit(Regression(noting), data, [spy], max_steps=60)

    (exchange,) = spy.monitor.facts[Exchanges].latest
    assert len(seen) == 60
    assert list(exchange) == pytest.approx(seen[29])
    bare = fit(Regression(pinball), data, max_steps=60)
    assert_identical(training_state(watched), training_state(bare))


class Contrastive(Classifier):
    def training_step(self, batch, batch_idx):
        views = torch.cat(batch) + 0.1 * torch.randn(2 * len(batch[0]), 8)
        a, b = F.normalize(self(views), dim=1).chunk(2)
        scores = torch.cat([a @ b.T, b @ a.T]) / 0.2
        return F.cross_entropy(scores, torch.arange(len(a)).repeat(2))


def test_views_that_do_not_belong_together_are_unrelated_and_true_pairs_are_not():
    x, _ = blobs(8192)

    found = [
        rules(fit(Contrastive(), loader(x, other, batch_size=32), [nnd.LossCheck()], max_steps=200))
        for other in (x, x.roll(64, 0))
    ]

    assert found == [[], ["labels-unrelated"]]


@pytest.mark.parametrize("loss", [F.mse_loss, lambda a, b: (a - b).abs().pow(1.5).mean()])
def test_a_loss_that_rises_with_the_targets_of_a_lagging_copy_is_no_fault(loss):
    class Bootstrapped(Classifier):
        def training_step(self, batch, batch_idx):
            if batch_idx == 0:
                self.lagging = [copy.deepcopy(self.net)]
            with torch.no_grad():
                target = 0.1 + 1.5 * self.lagging[0](batch[0].flip(0)).amax(1)
            return loss(self(batch[0])[:, 0], target)

    trainer = fit(Bootstrapped(), None, [nnd.LossCheck()], max_steps=200)

    assert nnd.findings(trainer) == []


@pytest.mark.parametrize(("planned", "found"), [(200, ["labels-unrelated"]), (20_000, [])])
def test_a_run_that_is_stopped_early_has_proved_nothing(planned, found):
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            assert rules(trainer) == []
            trainer.should_stop = trainer.global_step >= 150

    x, y = blobs(4096)

    trainer = fit(Classifier(), loader(x, y.roll(1)), [nnd.LossCheck(), Stop()], max_steps=planned)

    assert rules(trainer) == found
    assert ("too short to tell" in whole_summary(trainer)) == (not found)


def test_a_slow_start_is_no_failure_of_the_overfit_test():
    x, y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([0.0, 1, 1, 0])
    for seed in range(3):
        model = Regression(lambda output, y: F.mse_loss(output[:, 0], y))
        torch.manual_seed(seed)
        model.net = nn.Sequential(nn.Linear(2, 4), nn.Sigmoid(), nn.Linear(4, 1), nn.Sigmoid())

        assert nnd.OverfitBatchSanity().run(model, loader(x, y)).verdict != "fail"


def test_a_learning_rate_that_overflows_never_passes_the_overfit_test():
    x, _ = blobs()
    model = Regression(lambda output, y: F.mse_loss(output[:, 0], y))
    layers = (layer for _ in range(16) for layer in (nn.Linear(32, 32), nn.ReLU()))
    model.net, model.lr = nn.Sequential(nn.Linear(8, 32), *layers, nn.Linear(32, 1)), 3.0

    result = nnd.OverfitBatchSanity().run(model, loader(x, 0.5 + 0.1 * x[:, 0]))

    assert not np.isfinite(result.curve[:3]).all()
    assert (result.verdict, "overflows" in result.reason) == ("inconclusive", True)


@pytest.mark.parametrize(("scale", "advice"), [(1, "Add data"), (255, "is scaled")])
def test_validation_on_another_scale_is_not_told_to_add_data(scale, advice):
    class Validated(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    x, y = blobs(320)
    y[::4] = y[::4].roll(1)
    model = Validated(nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 3)))
    held_out = DataLoader(loader(scale * x[64:], y[64:]).dataset, 256)

    trainer = fit(model, loader(x[:64], y[:64]), [nnd.LossCheck()], held_out, max_epochs=50)

    (finding,) = nnd.findings(trainer)
    assert (finding.rule, advice in finding.fix) == ("overfitting", True)


def test_a_loader_without_a_length_shows_the_plan_with_its_first_epoch():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            x, y = blobs(4096, seed=int(torch.randint(1000, ())))
            return zip(x.split(64), y.roll(1).split(64), strict=True)

    data = DataLoader(Stream(), batch_size=None)

    assert rules(fit(Classifier(), data, [nnd.LossCheck()], max_epochs=3)) == ["labels-unrelated"]
