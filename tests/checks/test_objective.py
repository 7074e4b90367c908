"""A policy beside its reference, and a loss under accumulation."""

import copy

import pytest
import torch
import torch.nn.functional as F

import lightning_nndebug as nnd
from tests.support import (
    Classifier,
    assert_identical,
    fit,
    mlp,
    random_state,
    rules,
    told,
    training_state,
)


def gathered(logits, labels):
    return logits.log_softmax(-1).gather(1, labels[:, None])


def indexed(logits, labels):
    return logits.log_softmax(-1)[torch.arange(len(labels)), labels]


def from_the_loss(logits, labels):
    return -F.cross_entropy(logits, labels, reduction="none")


def preference(score):
    def loss(own, other, labels):
        margin = [score(each, labels) - score(each, (labels + 1) % 3) for each in (own, other)]
        return -F.logsigmoid(margin[0] - margin[1]).mean()

    return loss


def surrogate(own, other, labels):
    return -(gathered(own, labels) - gathered(other, labels)).exp().clamp(0.8, 1.2).mean()


def mean_teacher(own, other, labels):
    return F.cross_entropy(own, labels) + (own.softmax(-1) - other.softmax(-1)).square().mean()


def distillation(own, other, labels):
    return (other.softmax(-1) * (other.log_softmax(-1) - own.log_softmax(-1))).sum(-1).mean()


def of_the_best_two(own, other, labels):
    best = other.topk(2).indices
    student, teacher = (each.log_softmax(-1).gather(1, best) for each in (own, other))
    return (teacher.exp() * (teacher - student)).sum(-1).mean()


class Policy(Classifier):
    def __init__(self, loss, dropout=0.1, reference="copy"):
        super().__init__(mlp(norm=False, dropout=dropout))
        self.loss, self.kind = loss, reference
        self.reference = copy.deepcopy(self.net).requires_grad_(False).eval()
        if reference == "another":
            self.reference[0].weight.neg_()

    def training_step(self, batch, batch_idx):
        with torch.set_grad_enabled(self.kind == "trained"):
            other = (self.net if self.kind in ("itself", "trained") else self.reference)(batch[0])
        return self.loss(self.net(batch[0]), other, batch[1])


@pytest.mark.parametrize(
    ("loss", "options", "disagrees"),
    [
        (preference(gathered), {}, True),
        (preference(indexed), {}, True),
        (preference(from_the_loss), {}, True),
        (surrogate, {"reference": "itself"}, True),
        (preference(gathered), {"dropout": 0.0}, False),
        (preference(gathered), {"reference": "another"}, False),
        (mean_teacher, {}, False),
        (distillation, {}, False),
        (of_the_best_two, {}, False),
        pytest.param(distillation, {"reference": "trained"}, False, id="r-drop"),
    ],
)
def test_a_policy_that_disagrees_with_its_own_weights(loss, options, disagrees):
    trainer = fit(Policy(loss, **options), None, [nnd.LossCheck()], max_steps=1)

    assert [f.severity for f in told(trainer, "reference-disagrees")] == ["warning"] * disagrees


def test_replaying_the_ratio_changes_nothing():
    def outcome(*callbacks):
        trainer = fit(Policy(surrogate), None, callbacks, max_steps=3)
        return [training_state(trainer), random_state()]

    assert_identical(outcome(nnd.LossCheck()), outcome())


class Dividing(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) / self.trainer.accumulate_grad_batches


class Halving(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) / 2


class TwoViews(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("window", float(self.trainer.accumulate_grad_batches))
        x, y = batch
        return (F.cross_entropy(self(x), y) + F.cross_entropy(self(-x), y)) / 2


class ByHand(Classifier):
    accumulate, automatic_optimization = 2, False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx) / self.accumulate)
        if (batch_idx + 1) % self.accumulate == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize(
    ("kind", "optimizer", "options", "expected"),
    [
        (Dividing, torch.optim.SGD, {}, ["warning"]),
        (Dividing, torch.optim.Adam, {"gradient_clip_val": 1.0}, ["info"]),
        (Dividing, torch.optim.Adam, {}, []),
        (Dividing, torch.optim.SGD, {"accumulate_grad_batches": 1}, []),
        (Halving, torch.optim.SGD, {}, []),
        (TwoViews, torch.optim.SGD, {}, []),
        (ByHand, torch.optim.SGD, {"accumulate_grad_batches": 1}, []),
    ],
)
def test_a_loss_that_the_step_and_lightning_both_divide(kind, optimizer, options, expected):
    options = {"accumulate_grad_batches": 2, "max_steps": 2, **options}

    trainer = fit(kind(optimizer=optimizer), None, [nnd.LossCheck()], **options)

    assert [finding.severity for finding in told(trainer, "divided-twice")] == expected
    assert set(rules(trainer)) <= {"divided-twice"}
