"""On a healthy step, the user's Python runs exactly as often as without us."""

import threading
import warnings
from collections import Counter
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import lightning_nndebug as nnd
from tests.recording.steps import preflight_of
from tests.support import (
    Classifier,
    assert_identical,
    blobs,
    fit,
    loader,
    mlp,
    random_state,
    script,
    suite_in_full,
    training_state,
)


def talkative(calls):
    """A model that notes each way in which its code is entered."""
    generator = np.random.default_rng(0)

    def note(what):
        return lambda *args: calls.update([what])

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            note("custom forward")()
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            note("custom backward")()
            return gradient * 2

    class Adam(torch.optim.Adam):
        def step(self, closure=None):
            note("optimizer")()
            return super().step(closure)

    class Model(Classifier):
        def __init__(self):
            super().__init__(optimizer=Adam)
            self.net[0].register_forward_hook(note("forward hook"))
            self.net[4].register_full_backward_hook(note("backward hook"))
            self.net[0].weight.register_hook(note("weight hook"))

        def __deepcopy__(self, memo):
            raise AssertionError("the module was copied")

        def on_train_batch_start(self, batch, batch_idx):
            note("batch start")()

        def forward(self, x):
            note("forward")()
            scores = Twice.apply(self.net(x + 0.1 * generator.normal()))
            scores.register_hook(note("tensor hook"))
            torch.zeros(1).apply_(lambda value: note("apply_")() or value)
            return scores

    return Model()


@pytest.mark.parametrize("overflows", [False, True])
def test_no_hook_function_or_optimizer_runs_more_often(overflows):
    outcomes = []
    for callbacks in ([], suite_in_full()):
        calls = Counter()
        # Its scale doubles until it overflows, again and again.
        scaler = torch.amp.GradScaler("cpu", 2.0**14, growth_interval=1)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)] * overflows
        with register_optimizer_step_post_hook(lambda *_, c=calls: c.update(["global step hook"])):
            trainer = fit(talkative(calls), None, callbacks, plugins=plugins)
        outcomes.append([dict(calls), training_state(trainer), random_state()])

    assert_identical(*outcomes)
    assert len(calls) == 11
    assert (calls["optimizer"] < calls["forward"]) == overflows
    assert callbacks[-1].result.passed


def test_a_mode_that_is_open_at_the_update_sees_no_replay():
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += func is F.linear
            return func(*args, **(kwargs or {}))

    with Counting() as mode:
        result = preflight_of(Classifier())

    assert (mode.calls, result.passed) == (2, True)


def test_a_replay_never_sets_the_generator_that_threads_share():
    drawn = []

    class Drawing(nnd.OverfitBatchSanity):
        def after_first_backward(self, monitor):
            def draw(*args):
                thread = threading.Thread(target=lambda: drawn.append(torch.rand(1).item()))
                thread.start()
                thread.join()

            monitor.reporter.members[-1].progress = draw
            super().after_first_backward(monitor)

    fit(Classifier(), None, [Drawing()], max_steps=1)

    assert len(set(drawn)) == len(drawn) > 1


@pytest.mark.parametrize("action", ["always", "default"])
def test_torchs_warnings_keep_their_place_and_their_number(action):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0])[:, :1], batch[1].float())

    places = []
    for callbacks in ([], nnd.default_callbacks()):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            fit(Model(), None, callbacks, max_steps=12)
        places.append([(w.filename, w.lineno) for w in caught if "broadcast" in str(w.message)])

    assert places[0] == places[1] != []


def test_hooks_on_saved_tensors_see_no_replay():
    counts = []
    for callbacks in ([], [nnd.OverfitBatchSanity()]):
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, p=packed: p.append(0) or t, lambda t: t
        ):
            fit(Classifier(), None, callbacks, max_steps=2)
        counts.append(len(packed))

    assert counts[0] == counts[1] > 0


class Tracing(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        torch.jit.trace(self.net, batch[0])


class SavingSelectively(Classifier):
    def forward(self, x):
        contexts = partial(
            create_selective_checkpoint_contexts, lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE
        )
        return checkpoint(self.net, x, use_reentrant=False, context_fn=contexts)


class Nesting(Classifier):
    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            fit(Classifier(), None, nnd.default_callbacks(), max_steps=2)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("kind", [Tracing, SavingSelectively, Nesting])
def test_what_traces_the_step_itself_gets_none_of_our_operations(kind):
    if kind is Tracing:
        script(nn.Identity())

    states = [
        training_state(fit(kind(mlp(norm=False, dropout=0)), None, callbacks, max_steps=3))
        for callbacks in ([], nnd.default_callbacks())
    ]

    assert_identical(*states)


def test_the_verdict_comes_before_the_first_update():
    class Blind(Classifier):
        def forward(self, x):
            return self.net(torch.ones_like(x))

    model = Blind(mlp(norm=False))

    with pytest.raises(nnd.PreflightError):
        fit(model, None, [nnd.OverfitBatchSanity()])

    assert_identical(model.net.state_dict(), mlp(norm=False).state_dict())


@pytest.mark.parametrize("dim", [0, 1])
def test_a_plain_loop_gets_its_preflight_without_a_step_function(dim):
    model, preflight = mlp(), nnd.OverfitBatchSanity(on_failure="warn")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    with nnd.watch(model, optimizer, callbacks=[preflight]) as watcher:
        for x, y in watcher.batches(loader()):
            watcher.loss(F.nll_loss(model(x).log_softmax(dim), y)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert [finding.rule for finding in watcher.findings] == ["batch-mixing"] * (dim == 0)
    assert preflight.result.not_checked == {}


def test_an_error_of_ours_is_not_blamed_on_the_model(monkeypatch, capsys):
    monkeypatch.setattr("lightning_nndebug.checks.preflight.mixing._halves", lambda count: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        preflight_of(Classifier())
    monkeypatch.delenv("NNDEBUG_RAISE_INTERNAL_ERRORS")
    preflight_of(Classifier())

    assert "internal error (ZeroDivisionError" in capsys.readouterr().out


def test_the_origin_of_a_nan_is_found_by_one_run_that_leaves_the_weights_alone():
    calls = []

    class WithTeacher(Classifier):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Parameter(torch.ones(8), requires_grad=False)

        def training_step(self, batch, batch_idx):
            calls.append(batch_idx)
            self.teacher.mul_(0.5)
            x = batch[0] * self.teacher
            return F.cross_entropy(self((x - 9).sqrt() if batch_idx == 2 else x), batch[1])

    model = WithTeacher()

    trainer = fit(model, None, [nnd.NonFiniteGuard()], max_steps=4)

    assert calls == [0, 1, 2, 2, 3]
    assert nnd.findings(trainer)[0].evidence["what"] == "sqrt"
    assert model.teacher[0].item() == 0.5**4


def test_a_datamodule_and_a_file_see_only_the_real_steps():
    class Data(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.seen = []

        def train_dataloader(self):
            return loader()

    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            self.trainer.datamodule.seen.append(batch_idx)
            with open("steps.txt", "a") as file:
                file.write(f"{batch_idx} ")
            return super().training_step(batch, batch_idx)

    data = Data()

    fit(Model(), data, nnd.default_callbacks(), max_steps=3)

    with open("steps.txt") as file:
        assert (data.seen, file.read()) == ([0, 1, 2], "0 1 2 ")


def test_the_search_for_a_nan_leaves_the_class_of_an_optimizer_alone():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            self.inner = torch.optim.Adam(parameters, lr)
            self.defaults, self.state = self.inner.defaults, self.inner.state
            self.param_groups = self.inner.param_groups

        def step(self, closure=None):
            return self.inner.step(closure)

        def zero_grad(self, set_to_none=True):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    step, (x, y) = Wrapper.step, blobs()
    x[20] = torch.nan

    trainer = fit(Classifier(optimizer=Wrapper), loader(x, y), [nnd.NonFiniteGuard()], max_steps=3)

    assert nnd.findings(trainer)[0].evidence["stage"] == "input"
    assert Wrapper.step is step
