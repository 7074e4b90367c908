"""What an ordinary step costs, counted and not timed."""

import gc
import json
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, events, fit, loader, make_trainer, mlp

ORDINARY, SAMPLED = 120, 149


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


class Counting(L.Callback):
    """Counts everything from the end of the step before ``step`` to the start of the next."""

    def __init__(self, step, monkeypatch):
        self.step, self.monkeypatch, self.operations = step, monkeypatch, Operations()

    def on_train_batch_start(self, trainer, module, *args):
        if trainer.global_step == self.step:
            for name in ("tolist", "numpy"):  # These do not reach the dispatcher on a CPU.
                self.monkeypatch.setattr(torch.Tensor, name, self.counted(name))
            self.operations.__enter__()
        elif trainer.global_step == self.step + 1:
            self.operations.__exit__(None, None, None)
            self.monkeypatch.undo()

    def counted(self, name):
        original = getattr(torch.Tensor, name)

        def method(tensor, **options):
            self.operations.counts[name] += 1
            return original(tensor, **options)

        return method

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == self.step:
            self.hooks = (
                len(module_hooks._global_forward_hooks)
                + len(_get_current_function_mode_stack())
                + sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in module.modules())
                + sum(p._backward_hooks is not None for p in module.parameters())
            )


@pytest.fixture(autouse=True)
def without_hiding():
    """Some of our operations hide from every dispatch mode, and here they must be counted."""
    with patch("lightning_nndebug.backends.private._disable_current_modes", nullcontext):
        yield


def added_work(callbacks, step, depth, monkeypatch, kind=Classifier, **options):
    counts = []
    for watching in ([], callbacks):
        counting = Counting(step, monkeypatch)
        net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)), *mlp())
        fit(
            kind(net, lr=1e-3),
            None,
            [counting, *watching],
            logger=TensorBoardLogger("logs"),
            max_steps=step + 2,
            **options,
        )
        counts.append(counting.operations.counts)
    added = counts[1] - counts[0]
    del added["detach"], added["view"]
    return dict(added), counting.hooks


@pytest.mark.parametrize("depth", [0, 12])
def test_an_ordinary_step_is_one_pass_and_no_hook(depth, monkeypatch):
    suite = [*nnd.default_callbacks(preflight=False), nnd.GradSpikeGuard()]

    added, hooks = added_work(suite, ORDINARY, depth, monkeypatch)

    # One join is of the gradients. The other and the clone save BatchNorm's statistics and count.
    # The norm and the loss are read where they lie.
    assert added == {"dot": 1, "_local_scalar_dense": 2, "cat": 2, "clone": 1}
    assert hooks == 0


@pytest.mark.parametrize(("clips", "passes"), [(False, 1), (True, 2)])
def test_by_hand_the_gradients_are_read_again_only_if_they_were_written_to(
    clips, passes, monkeypatch
):
    class Manual(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            if clips:
                self.net[0].weight.grad.clamp_(-0.1, 0.1)
            self.optimizers().step()

    suite = [nnd.GradNormAggregator(), nnd.NonFiniteGuard()]

    added, hooks = added_work(suite, 12, 0, monkeypatch, Manual, precision="bf16-true")

    assert (added["_foreach_norm"], hooks) == (passes, 0)


def test_other_gradients_than_float32_on_a_cpu_take_one_kernel_and_one_transfer(monkeypatch):
    suite = nnd.default_callbacks(preflight=False)

    added, _ = added_work(suite, ORDINARY, 12, monkeypatch, precision="bf16-true")

    assert (added["_foreach_norm"], added["tolist"], added.get("dot")) == (1, 1, None)


def test_a_sampled_step_has_hooks_and_a_number_of_transfers_that_ignores_depth(monkeypatch):
    def transfers(depth):
        added, hooks = added_work(
            nnd.default_callbacks(preflight=False), SAMPLED, depth, monkeypatch
        )
        assert hooks > 0
        return sum(added.get(name, 0) for name in ("tolist", "numpy", "_local_scalar_dense"))

    assert transfers(12) == transfers(0) <= 12


def test_nothing_is_written_between_two_logging_steps():
    suite = nnd.default_callbacks(every_n_steps=1, preflight=False)

    fit(
        Classifier(),
        None,
        suite,
        logger=TensorBoardLogger("logs"),
        max_steps=100,
        log_every_n_steps=50,
    )

    per_layer = events("logs")["nndebug_activation_std/net.0"]
    assert [step for step, _ in per_layer] == [0, 49, 99]


def test_tags_are_bounded_for_a_model_of_a_thousand_tensors():
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU()) for _ in range(250)]

    fit(
        Classifier(nn.Sequential(*blocks, nn.Linear(8, 3))),
        None,
        nnd.default_callbacks(preflight=False),
        logger=TensorBoardLogger("logs"),
        max_steps=10,
    )

    assert 200 < len(events("logs")) < 400


@pytest.mark.slow
def test_memory_and_the_record_stop_growing_with_the_steps():
    model = mlp(norm=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x, y = torch.randn(64, 4, 8), torch.randint(3, (64, 4))
    objects = {}
    with nnd.watch(model, optimizer) as watcher:
        for step in range(12_001):
            loss = nn.functional.cross_entropy(model(x[step % 64]), y[step % 64])
            optimizer.zero_grad()
            watcher.loss(loss).backward()
            optimizer.step()
            if step in (4000, 12_000):
                gc.collect()
                objects[step] = len(gc.get_objects())

    assert objects[12_000] - objects[4000] < 500
    (record,) = Path().rglob("record-*.jsonl")
    steps = [
        line["step"]
        for line in map(json.loads, record.read_text().splitlines())
        if line["kind"] == "sample"
    ]
    assert sum(step > 10_000 for step in steps) < sum(100 < step < 2100 for step in steps) / 2


def test_a_validation_over_a_vocabulary_is_followed_only_from_its_last_layer():
    modes = []

    class Counts(nn.Module):
        def forward(self, x):
            modes.append(len(_get_current_function_mode_stack()))
            return x

    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            self.losses.append(nn.functional.cross_entropy(self(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            self.log("val_loss", self.losses[-1])

    model = Model(nn.Sequential(nn.Linear(8, 8), Counts(), nn.Linear(8, 2000), Counts()))
    model.losses = []
    trainer = make_trainer([nnd.EvalCheck()])
    trainer.validate(model, loader(), verbose=False)

    assert modes[:2] + modes[-2:] == [1, 1, 0, 1]
    assert "the last batch's alone" in alarms(trainer)[0].message
