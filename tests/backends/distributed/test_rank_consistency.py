"""Faults that only several ranks can have are named, with place and rank."""

import random
from functools import partial
from math import nan

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import lightning_nndebug as nnd
from lightning_nndebug.checks.ranks.probes import find_difference
from lightning_nndebug.integrations.lightning.driver import driver_of
from tests.backends.distributed.engines import ENGINES
from tests.backends.distributed.fitting import BATCH, Net, rank_data, train
from tests.support import Classifier, blobs, fit, loader


def alone():
    return [nnd.RankConsistency()]


def found(seen, rule):
    every = [each for cause in seen.findings for each in (cause, *cause.symptoms)]
    return next((finding for finding in every if finding.rule == rule), None)


def test_one_process_neither_checks_nor_misses_the_rank_rules():
    trainer = fit(Classifier(), callbacks=[nnd.RankConsistency(), nnd.DeadReLU()])

    summary = driver_of(trainer).summary
    assert (summary.checked, summary.not_checked, summary.notes) == (["dead-units"], {}, [])


def test_the_majority_decides_which_rank_is_the_odd_one():
    hashes = [{"w": (rank % 2, 7 + rank % 2), "own": (rank, rank)} for rank in range(6)]
    hashes[0]["w"] = 0, 99

    count, difference = find_difference(5, hashes)

    assert (count, difference.names, difference.ranks, difference.reference) == (1, ["w"], [0], 2)


class Nudged(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3 and self.global_rank == 1:
            weight = self.head.weight.data
            weight[2, 5] = torch.nextafter(weight[2, 5], torch.tensor(9.0))


@pytest.mark.parametrize("engine", ["ddp", "tp", "zero0", "zero1", "zero2"])
def test_one_bit_of_one_weight_on_one_rank_shows(on_both_ranks, engine):
    for seen in on_both_ranks(train, engine, Nudged):
        assert seen.rules == ["rank-divergence"]
        finding = seen.alarms[0]
        assert (finding.where, finding.step) == ("head.weight", 3)
        assert (finding.evidence["differs"], finding.evidence["ranks"]) == ("weights", [1])
        assert "still equal at step 2" in finding.message


class Edited(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3 and self.global_rank == 1:
            self.head.weight.data[2] += 0.1


def test_an_edited_weight_is_not_mistaken_for_the_gradients_that_it_upsets(on_both_ranks):
    for seen in on_both_ranks(train, "tp", Edited):
        finding = seen.alarms[0]
        assert (finding.where, finding.evidence["differs"]) == ("head.weight", "weights")


class HeadLeftOut(Net):
    left_out = ("head.bias",)


def train_with_ignored_head():
    model = Net()
    strategy = {"ignored_states": [model.head.bias]}
    return train("fsdp", lambda: model, strategy=strategy)


def test_a_parameter_outside_the_sharding_is_named(on_both_ranks):
    for seen in (
        *on_both_ranks(train, "fsdp2", HeadLeftOut),
        *on_both_ranks(train_with_ignored_head),
    ):
        assert seen.rules == ["rank-divergence"]
        finding = seen.alarms[0]
        assert (finding.where, finding.evidence["ranks"]) == ("head.bias", [1])
        assert "The sharding leaves out head.bias" in finding.message


class Bypassing(Net):
    """The head joins after DDP has wrapped the model. Rank 1 has a NaN in that layer alone."""

    def __init__(self):
        super().__init__()
        self.head.requires_grad_(False)

    def on_train_start(self):
        self.head.requires_grad_(True)

    def on_after_backward(self):
        if self.global_step == 12 and self.global_rank == 1:
            self.head.bias.grad[0] = nan


def test_gradients_that_bypass_the_all_reduce_are_named_and_part_no_ranks(on_both_ranks):
    for seen in on_both_ranks(train, "ddp", Bypassing, batches=16):
        finding = seen.alarms[0]
        assert (finding.rule, finding.where, finding.step) == ("rank-divergence", "head", 0)
        assert (finding.evidence["differs"], finding.evidence["ranks"]) == ("gradients", [1])
        assert [step.step for step in seen.steps if step.outcome != "applied"] == [12]
        assert seen.states[12] == seen.states[11]


class Stream(IterableDataset):
    def __init__(self, noise=0.0):
        self.noise = noise

    def __iter__(self):
        own = torch.Generator().manual_seed(dist.get_rank())
        for x, y in zip(*blobs(12 * BATCH), strict=True):
            yield x + self.noise * torch.randn(8, generator=own), y


def unsplit_stream(noise=0.0):
    return DataLoader(Stream(noise), BATCH)


@pytest.mark.parametrize("engine", [engine for engine in ENGINES if engine != "tp"])
def test_ranks_that_read_the_same_batches_are_named(on_both_ranks, engine):
    for seen in on_both_ranks(train, engine, data=unsplit_stream, use_distributed_sampler=True):
        assert seen.rules == ["rank-data"]
        assert "ranks 0, 1 got the same data" in seen.alarms[0].message


def test_the_same_samples_show_through_different_augmentation(on_both_ranks):
    seen, _ = on_both_ranks(train, "ddp", callbacks=alone, data=partial(unsplit_stream, 0.1))

    assert [(f.rule, f.where) for f in seen.alarms] == [("rank-data", "batch[1]")]


def own_share():
    return loader(*rank_data(dist.get_rank(), 12))


def test_tensor_parallel_ranks_need_the_same_batches(on_both_ranks):
    seen, _ = on_both_ranks(train, "tp", callbacks=alone, data=own_share)

    assert seen.rules[0] == "rank-data"
    assert seen.alarms[0].evidence == {"ranks": [0, 1], "same": False}


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * random.uniform(0.9, 1.1), y


def sampled(kind, seeds_by_rank=False):
    if seeds_by_rank:
        L.seed_everything(dist.get_rank(), verbose=False)
    return DataLoader(kind(*blobs(24 * BATCH)), BATCH, shuffle=True)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(partial(sampled, Augmented), ["rank-noise"], id="one-seed"),
        pytest.param(partial(sampled, Augmented, True), [], id="a-seed-per-rank"),
        pytest.param(partial(sampled, TensorDataset), [], id="no-augmentation"),
    ],
)
def test_equal_augmentation_noise_is_information(on_both_ranks, data, expected):
    seen, _ = on_both_ranks(train, "ddp", callbacks=alone, data=data, use_distributed_sampler=True)

    assert [finding.rule for finding in seen.findings] == expected
    assert seen.alarms == []


class Normalised(Net):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(8, momentum=0.9), nn.Dropout(0.1)

    def forward(self, x):
        return super().forward(self.drop(self.norm(x)))


@pytest.mark.parametrize(
    ("engine", "rule"), [("ddp", "rank-loss"), ("zero2", "rank-loss"), ("fsdp2", "rank-buffers")]
)
def test_batch_norm_statistics_are_information(on_both_ranks, engine, rule):
    seen, _ = on_both_ranks(train, engine, Normalised)
    bare, _ = on_both_ranks(train, engine, Normalised, list)

    assert [(f.rule, f.severity, f.where) for f in seen.findings] == [(rule, "info", "norm")]
    assert "as designed" in seen.findings[0].message
    assert ("DDP puts rank 0's" in seen.findings[0].message) == (engine == "ddp")
    assert seen.states == bare.states


class OwnScale(Net):
    """Something that the forward pass uses differs by rank."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        if kind == "buffers":
            self.register_buffer("scale", torch.ones(8))
        else:
            self.scale = nn.Parameter(torch.ones(8)) if kind == "weights" else torch.ones(8)

    def on_train_start(self):
        self.scale.data += 2 * self.global_rank

    def forward(self, x):
        return super().forward(x * self.scale)


@pytest.mark.parametrize("engine", ["zero1", "zero2", "ddp"])
@pytest.mark.parametrize(
    ("kind", "first"),
    [("weights", "rank-divergence"), ("buffers", "rank-buffers"), ("other", "rank-loss")],
)
def test_one_batch_with_two_losses_is_traced_to_its_cause(on_both_ranks, engine, kind, first):
    x, y = (column[:BATCH] for column in rank_data(0, 12))
    strategy = {"broadcast_buffers": False} if engine == "ddp" else {}

    seen, _ = on_both_ranks(train, engine, partial(OwnScale, kind), alone, strategy=strategy)

    assert seen.rules == [first]
    evidence = found(seen, "rank-loss").evidence
    assert evidence["cause"] == kind
    assert evidence["tensors"] == ([] if kind == "other" else ["scale"])
    assert evidence["losses"] == pytest.approx([Net().loss(x * s, y).item() for s in (1, 3)])


class OwnNoise(Net):
    def on_fit_start(self):
        self.generator = torch.Generator().manual_seed(self.global_rank)

    def forward(self, x):
        return super().forward(x + torch.randn(x.shape, generator=self.generator))


def test_noise_that_is_seeded_by_rank_is_not_taken_for_other_state(on_both_ranks):
    seen, _ = on_both_ranks(train, "ddp", OwnNoise, alone)

    assert seen.findings == []
    assert "generator of its own" in seen.summary.not_checked["rank-loss"]


class TrainedBefore(Normalised):
    def on_train_start(self):
        self.norm.running_mean += self.global_rank


@pytest.mark.slow
def test_statistics_from_an_earlier_fit_are_no_alarm(on_both_ranks):
    seen, _ = on_both_ranks(train, "zero1", TrainedBefore, alone)

    assert [(f.rule, f.severity) for f in seen.findings] == [("rank-loss", "info")]


class Reconfigured(Net):
    def on_train_start(self):
        self.trainer.model.set_train_batch_size(2 * BATCH * 4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"strategy": {"logging_batch_size_per_gpu": 64}}, "micro-batches of 64, but the loader"),
        ({"model": Reconfigured}, "updates every 4 batches, but the loop accumulates 1"),
        ({"accumulate_grad_batches": 5}, "12 batches does not hold whole windows of 5"),
    ],
)
@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
@pytest.mark.slow
def test_a_deepspeed_configuration_that_is_not_what_runs_is_reported(
    on_both_ranks, engine, options, words
):
    seen, _ = on_both_ranks(train, engine, callbacks=alone, **options)

    assert seen.rules == ["batch-config"]
    assert words in seen.alarms[0].message
