"""No replay changes a real tensor, whatever the step writes to and however it gets there."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_nndebug.checks.preflight.outputs import Rows
from lightning_nndebug.checks.preflight.training import Training
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording import effects
from lightning_nndebug.recording.replay import replaying
from tests.recording.steps import on_recording, preflight_of
from tests.support import (
    Classifier,
    assert_identical,
    fit,
    loader,
    random_state,
    suite_in_full,
    training_state,
)

# Too large to be copied as a matter of course.
SHAPE = 16, 512

TARGETS = {
    "trained": lambda model, batch: model.trained,
    "frozen": lambda model, batch: model.frozen,
    "buffer": lambda model, batch: model.buffer,
    "attribute": lambda model, batch: model.attribute,
    "view kept from before": lambda model, batch: model.view_of_frozen,
    "array": lambda model, batch: torch.from_numpy(model.array),
    "wrapped array": lambda model, batch: torch.as_tensor(model.array),
    "batch": lambda model, batch: batch[0],
}
WAYS = {
    "itself": lambda t: t,
    "data": lambda t: t.data,
    "detach": lambda t: t.detach(),
    "slice": lambda t: t[1:5, ::2],
    "transpose": lambda t: t.T,
    "reshape": lambda t: t.reshape(2, -1),
    "chunk": lambda t: t.chunk(2)[1],
    "cast": lambda t: t.to(torch.float32).contiguous(),
    "Variable": lambda t: torch.autograd.Variable(t),
}


class Nudge(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.sub_(0.125).sum()


def set_item(t):
    t[0] = t[1] + 1


def add_in_place(t):
    t += 0.25


def set_data(t):
    t.data = t.data * 0.5 + 0.1


WRITES = {
    "method": lambda t: t.mul_(0.9).add_(0.01),
    "operator": add_in_place,
    "item": set_item,
    "data=": set_data,
    "out=": lambda t: torch.add(t.detach(), 0.5, out=t.detach()),
    "inplace=True": lambda t: F.leaky_relu(t, 0.5, inplace=True),
    "foreach": lambda t: torch._foreach_add_([t], 0.5),
    "init": lambda t: nn.init.normal_(t),
    "noise": lambda t: t.add_(torch.randn_like(t), alpha=0.1),
    "aten": lambda t: torch.ops.aten.add_.Scalar(t, 0.5),
    "max_norm": lambda t: F.embedding(torch.tensor([0, 1]), t, max_norm=0.5),
    "statistics": lambda t: F.batch_norm(torch.rand(4, t.shape[1]), t[0], t[1], training=True),
    "custom function": lambda *args: Nudge.apply(*args),  # A stored `apply` has its own test.
}
EDITS = st.tuples(*(st.sampled_from(list(table)) for table in (TARGETS, WAYS, WRITES)))


class Writer(Classifier):
    def __init__(self, edits):
        super().__init__(nn.Linear(SHAPE[1], 3))
        self.edits = edits
        self.trained = nn.Parameter(torch.randn(SHAPE))
        self.frozen = nn.Parameter(torch.randn(SHAPE), requires_grad=False)
        self.register_buffer("buffer", torch.randn(SHAPE))
        self.attribute, self.view_of_frozen = torch.randn(SHAPE), self.frozen.data.view(SHAPE)
        self.array = torch.randn(SHAPE).numpy()

    def training_step(self, batch, batch_idx):
        self.batch = batch
        with torch.no_grad():
            for target, way, write in self.edits:
                WRITES[write](WAYS[way](TARGETS[target](self, batch)))
        total = sum(target(self, batch) for target in TARGETS.values())
        return F.cross_entropy(self.net(total / 8), batch[1])

    def real_tensors(self):
        own = [target(self, self.batch).detach() for target in TARGETS.values()]
        return deepcopy([own, self.net.state_dict(), self.trained.grad, random_state()])


def wide_rows():
    generator = torch.Generator().manual_seed(0)
    return loader(torch.randn(SHAPE, generator=generator), torch.arange(16) % 3)


def train_on_replays(model):
    def work(fit, recording):
        before, problem = model.real_tensors(), None
        try:
            with replaying(recording) as replay:
                rows = Rows(recording.inputs())
                replay.run([tensor.flip(0) for tensor in rows.tensors])
                training = Training(fit, replay, rows)
                for _ in range(2):
                    training.step(recording.inputs())
        except Unavailable as error:
            problem = str(error)
        assert_identical(before, model.real_tensors())
        return problem

    return on_recording(work, model, wide_rows())


@settings(
    max_examples=80,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(EDITS, min_size=1, max_size=5))
@example([("trained", "itself", "data="), ("trained", "slice", "method")])
@example([("frozen", "itself", "method"), ("view kept from before", "slice", "item")])
def test_no_replay_changes_a_real_tensor(edits):
    problem = train_on_replays(Writer(edits))

    # Two tensors from outside the step that share memory are copied apart, so a replay differs.
    assert problem is None or "real loss" in problem


@pytest.mark.parametrize("write", WRITES)
def test_each_kind_of_write_is_replayed_on_a_copy(write):
    edits = [(target, "itself", write) for target in ("trained", "buffer", "attribute", "batch")]

    assert train_on_replays(Writer(edits)) is None


def test_a_write_that_nothing_foretold_ends_the_recording(monkeypatch):
    monkeypatch.setattr(effects, "written_by", lambda *args: [])

    assert "without saying so" in train_on_replays(Writer([("buffer", "slice", "method")]))


def test_a_write_that_nothing_shows_is_stopped_below_the_replay(monkeypatch):
    monkeypatch.setattr(effects, "written_by", lambda *args: [])
    monkeypatch.setattr("lightning_nndebug.backends.private.times_written", lambda tensor: 0)

    assert "would write" in train_on_replays(Writer([("buffer", "data", "method")]))


class WithTeacher(Classifier):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(8, 1024), nn.ReLU(), nn.Linear(1024, 3)), lr=1e-3)
        self.teacher = deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        for own, student in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            own.data.lerp_(student.data, 0.1).mul_(0.99)
        scores = self.net(batch[0])
        return F.cross_entropy(scores, batch[1]) + 0.01 * F.mse_loss(scores, self.teacher(batch[0]))


def test_a_teacher_that_the_step_updates_stays_as_in_a_bare_fit():
    suite = suite_in_full()

    states = [training_state(fit(WithTeacher(), None, each, max_steps=3)) for each in ([], suite)]

    assert_identical(*states)
    assert suite[-1].result.passed


def test_a_bank_that_is_too_large_to_copy_is_not_checked():
    class WithBank(Classifier):
        bank = torch.from_numpy(np.zeros(2**25, np.float32))

        def training_step(self, batch, batch_idx):
            self.bank[:16] += batch[0][:, 0]
            return super().training_step(batch, batch_idx)

    assert "too large to copy" in preflight_of(WithBank()).not_checked["cannot-overfit"]
