"""On several ranks, no step and no collective of the user's runs more often than without us."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy

import scorecard
from tests.backends.distributed.fitting import Net, train
from tests.checks.test_diagnosis import HEALTHY, bare_and_watched, each
from tests.support import assert_identical, suite_in_full


class Exchanging(Net):
    """Uses the world and a group of its own. ``bad_batch`` has a NaN on rank 1."""

    def __init__(self, exchange, bad_batch=None):
        super().__init__()
        self.exchange, self.bad_batch = exchange, bad_batch

    def on_fit_start(self):
        self.groups = lambda group=dist.new_group([0, 1]): group  # noqa: B008

    def training_step(self, batch, batch_idx):
        x, y = batch
        is_bad = (batch_idx, self.global_rank) == (self.bad_batch, 1)
        scores = self((x - 99).sqrt() if is_bad else x)
        return self.exchange(self, scores, y)


def by_all_rows(model, scores, labels):
    count = torch.tensor(float(len(labels)))
    dist.all_reduce(count, group=model.groups())
    dist.barrier(model.groups())
    return F.cross_entropy(scores, labels, reduction="sum") / count


def against_all_scores(model, scores, labels):
    gathered = [torch.empty_like(scores) for _ in range(2)]
    dist.all_gather(gathered, scores.detach())
    centre = torch.cat(gathered).nan_to_num().mean(0)
    return F.cross_entropy(scores - 0.1 * centre, labels)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its all_reduce passes a function mode by")
@pytest.mark.parametrize(
    ("exchange", "is_checked"), [(by_all_rows, True), (against_all_scores, False)]
)
def test_a_replay_takes_what_a_collective_gave_while_its_input_holds(
    on_both_ranks, exchange, is_checked
):
    model = partial(Exchanging, exchange)

    watched, bare = (
        on_both_ranks(train, "ddp", model, suite_in_full),
        on_both_ranks(train, "ddp", model, list),
    )

    for seen, expected in zip(watched, bare, strict=True):
        assert (seen.states, seen.alarms) == (expected.states, [])
        assert ("cannot-overfit" in seen.summary.checked) == is_checked


@pytest.mark.parametrize("exchange", [by_all_rows, against_all_scores])
def test_the_origin_of_a_nan_is_found_without_the_other_ranks(on_both_ranks, exchange):
    for seen in on_both_ranks(train, "ddp", partial(Exchanging, exchange, bad_batch=3)):
        assert [(f.rule, f.evidence.get("what")) for f in seen.alarms] == [
            ("non-finite", "sqrt")
        ], seen.alarms[0].message
        assert len(seen.states) == 12


class OwnTemperature(Net):
    def on_fit_start(self):
        self.temperature = 1.5 + self.global_rank

    def forward(self, x):
        return super().forward(x) / self.temperature


def test_a_number_that_differs_between_the_ranks_shows_in_the_loss(on_both_ranks):
    seen, _ = on_both_ranks(train, "ddp", OwnTemperature)

    assert [(f.rule, f.evidence["cause"]) for f in seen.alarms] == [("rank-loss", "other")]


def under_ddp(name):
    strategy = partial(DDPStrategy, find_unused_parameters=True)
    options = {"devices": 2, "limit_val_batches": 1}
    outcomes, _ = bare_and_watched(
        scorecard.CASES[name], strategy=strategy, stops_early=True, **options
    )
    assert_identical(*outcomes)
    return outcomes[1][-1]["training_step"]


# A line search on each rank's own loss takes other steps on each, and hangs a bare fit too.
@pytest.mark.slow
@pytest.mark.parametrize(
    "case", each([c for c in HEALTHY if c.name != "lbfgs_runs_on_after_converging"])
)
def test_a_healthy_run_is_unchanged_and_its_code_runs_as_often(on_both_ranks, case):
    assert min(on_both_ranks(under_ddp, case.name)) > 0
