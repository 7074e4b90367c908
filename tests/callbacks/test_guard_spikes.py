"""What counts as a spike, for the guard and for the rule."""

import math
import random

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from lightning_nndebug.checks.gradients.spikes import gradient_spike
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.run import Run, Step, Track
from scorecard import CASES
from scorecard.harm import held_out_loss
from tests.support import fit


class Dictated(L.LightningModule):
    """Each batch is one number, and that is the gradient. Notes the steps that were applied."""

    def __init__(self, unfreeze_at=None):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.backbone = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.unfreeze_at, self.applied = unfreeze_at, []

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.unfreeze_at:
            self.backbone.requires_grad = True

    def training_step(self, batch, batch_idx):
        return (self.weight + 100 * self.backbone) * batch

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1e-3)
        optimizer.register_step_post_hook(lambda *_: self.applied.append(self.global_step))
        return optimizer


def batches(norms):
    return DataLoader(torch.tensor(norms, dtype=torch.float32), batch_size=None)


def skipped_steps(norms, model=None, max_norm=None, **options):
    model, guard = model or Dictated(), nnd.GradSpikeGuard(max_norm=max_norm)
    trainer = fit(model, batches(norms), [guard], **{"max_epochs": 1, **options})
    return sorted(set(range(model.applied[0], trainer.global_step)) - set(model.applied))


@pytest.mark.parametrize(
    ("norms", "expected"),
    [
        pytest.param([1] * 30 + [15, 1, 8, 1], [30], id="over-and-under"),
        pytest.param([1, 500, 1, 50, 1], [1, 3], id="early"),
        pytest.param([500] + [1] * 8 + [50, 1], [9], id="after-a-first-spike"),
        pytest.param([1] * 30 + [50] * 3 + [1] * 25 + [50, 1], [30, 31, 32, 58], id="burst"),
        pytest.param([1] * 30 + [1000] * 20, [30, 31, 32], id="new-level"),
        pytest.param([1] * 30 + [100] * 4 + [5, 100] * 5, [30, 31, 32], id="noisy-new-level"),
        pytest.param([1] * 30 + [100] * 9 + [1e4, 100], [30, 31, 32, 39], id="spike-on-new-level"),
        pytest.param([1] * 30 + [100, 1] * 30, [30, 32, 34, 36, 38, 40], id="second-task"),
        pytest.param([1.3**i for i in range(50)], [], id="steady-growth"),
        pytest.param([0] * 30 + [1] * 5, [], id="from-zero"),
    ],
)
def test_the_guard_skips_outliers_and_follows_levels(norms, expected):
    assert skipped_steps(norms) == expected


def test_a_fixed_limit_is_never_relaxed():
    assert skipped_steps([1, 2, 3] + [3.1] * 6, max_norm=3) == list(range(3, 9))


def test_unfreezing_costs_no_step():
    assert skipped_steps([1] * 40, Dictated(unfreeze_at=30)) == []


def test_a_tiny_short_window_does_not_make_the_next_one_a_spike():
    assert skipped_steps([1] * 4 + [0.001], accumulate_grad_batches=4, max_epochs=30) == []


def test_a_new_level_is_followed_across_short_windows():
    class Louder(Dictated):
        def training_step(self, batch, batch_idx):
            return self.weight * (100 if self.global_step >= 50 else 1)

    skipped = skipped_steps([1] * 3, Louder(), accumulate_grad_batches=2, max_epochs=40)

    assert skipped == [50, 51, 52]


def test_the_baseline_survives_a_resume():
    first = fit(Dictated(), batches([1] * 30), [nnd.GradSpikeGuard()], max_epochs=1)
    first.save_checkpoint("last.ckpt")
    torch.load("last.ckpt", weights_only=True)
    model = Dictated()

    fit(model, batches([15, 1, 1]), [nnd.GradSpikeGuard()], ckpt_path="last.ckpt")

    assert model.applied == [31, 32]


@pytest.mark.parametrize(("spikes", "severity"), [(2, "info"), (6, "warning")])
def test_skips_are_information_until_they_are_frequent(spikes, severity):
    norms = [1] * 25 + [50, 1, 1, 1, 1, 1, 1] * spikes

    (finding,) = nnd.findings(fit(Dictated(), batches(norms), [nnd.GradSpikeGuard()], max_epochs=1))

    assert (finding.severity, finding.evidence["skipped"]) == (severity, spikes)


def test_the_guard_rescues_a_run_with_missing_value_codes():
    case = CASES["sentinel_values_in_targets"]

    guarded = held_out_loss(case.build(), callbacks=[nnd.GradSpikeGuard()])

    assert guarded < 1.5 * held_out_loss(case.build(mended=True))


def reported_step(norms):
    """Runs the rule as seldom as a fit may."""
    run = Run(tracks=[Track()])
    for number, norm in enumerate(norms):
        run.tracks[0].add(Step(number, 1.0 + norm / 10, norm, 1e-3))
        run.finished = number == len(norms) - 1
        if number % 800 == 799 or run.finished:
            for finding in gradient_spike.judge(Facts(run), nnd.Thresholds()):
                return finding.evidence["at_step"]
    return None


def noisy(levels, spread=0.3):
    generator = random.Random(0)
    return [level * generator.lognormvariate(0, spread) for level in levels]


@pytest.mark.parametrize("step", [0, 1, 10, 797, 800, 2345, 3998, 3999])
def test_the_rule_finds_a_spike_at_any_step(step):
    norms = noisy([1.0] * 4000)
    norms[step] = 500.0

    assert reported_step(norms) == step


def test_the_rule_finds_a_spike_that_a_later_level_dwarfs():
    assert reported_step(noisy([1.0] * 300 + [50.0] + [1.0] * 300 + [200.0] * 150)) == 300


@pytest.mark.parametrize(
    "norms",
    [
        pytest.param(noisy([1.0] * 300 + [100.0] * 300), id="new-level"),
        pytest.param(noisy([1 + 50 * 0.7**i for i in range(300)]), id="large-start"),
        pytest.param([1.0] * 50 + [math.inf] + [1.0] * 50, id="overflow"),
        pytest.param(
            noisy([0.99**i for i in range(600)]) + [min(n, 2.0) for n in noisy([2e-3] * 4000, 2.5)],
            id="heavy-tails-near-convergence",
        ),
    ],
)
def test_the_rule_is_silent_without_a_spike(norms):
    assert reported_step(norms) is None
