"""Under torch.compile: nothing breaks, nothing recompiles, and what is hidden is not checked."""

import copy
import importlib
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention

import lightning_nndebug as nnd
from tests.integrations.test_watch import Unwatched, batches, loss_of, make, state
from tests.support import (
    Classifier,
    alarms,
    assert_identical,
    blobs,
    fit,
    loader,
    mlp,
    random_state,
    rules,
    training_state,
)

AOT = {"backend": "aot_eager", "fullgraph": True}


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()
    sys.modules.pop("compiled_helpers", None)
    sys.modules.pop("user_model", None)


def counting(work):
    """The result, and how many graphs and graph breaks it took."""
    torch.compiler.reset()
    counters.clear()
    result = work()
    return result, (counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))


# A tensor, which compiled code can count in.
CALLS = torch.zeros(())


class Validated(Classifier):
    def training_step(self, batch, batch_idx):
        CALLS.add_(1)
        return F.cross_entropy(self(batch[0]), batch[1])

    validation_step = training_step


def whole_module(net):
    return torch.compile(Validated(net), **AOT)


def submodule(net):
    return Validated(torch.compile(net, **AOT))


def in_place(net):
    model = Validated(net)
    model.compile(**AOT)
    return model


def forward_method(net):
    model = Validated(net)
    model.forward = torch.compile(model.forward, **AOT)
    return model


def helper_in_another_file(net):
    with open("compiled_helpers.py", "w") as file:
        file.write(f"import torch\n@torch.compile(**{AOT})\ndef apply(net, x): return net(x)\n")
    with open("user_model.py", "w") as file:
        file.write(
            "import compiled_helpers\n"
            "class Forward:\n"
            "    def forward(self, x): return compiled_helpers.apply(self.net, x)\n"
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        return type("Model", (importlib.import_module("user_model").Forward, Validated), {})(net)


WAYS = [whole_module, submodule, in_place, forward_method, helper_in_another_file]


def outcome(model, callbacks):
    CALLS.zero_()
    trainer = fit(model, callbacks=callbacks, val=loader(*blobs(32, seed=1)))
    return trainer, copy.deepcopy([training_state(trainer), random_state(), CALLS])


def assert_unchanged(build):
    """Returns the summary of the watched fit."""
    (_, expected), compiled = counting(lambda: outcome(build(), []))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        (trainer, found), recompiled = counting(lambda: outcome(build(), nnd.default_callbacks()))

    assert_identical(found, expected)
    assert recompiled == compiled
    assert compiled[0] > 0 and compiled[1] == 0
    assert rules(trainer) == []
    return next(c.summary for c in trainer.callbacks if hasattr(c, "summary"))


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_fit_is_identical_with_the_same_graphs(way):
    summary = assert_unchanged(lambda: way(mlp()))

    for rule in ("dead-units", "input-scale", "target-leak", "cannot-overfit", "batch-mixing"):
        assert "compiled code" in summary.not_checked[rule]
    assert {"not-in-optimizer", "exploding-gradient"} <= set(summary.checked)
    assert ("double-softmax" in summary.checked) == (way is not whole_module)


@pytest.mark.slow
def test_inductors_own_dropout_is_not_swapped_for_the_eager_one():
    def build():
        net = mlp(norm=False)
        net[3] = torch.compile(net[3], fullgraph=True)
        return Validated(net)

    assert {"dead-units", "double-softmax", "input-scale"} <= set(assert_unchanged(build).checked)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_inserted(position, layer):
    net = mlp(norm=False)
    return nn.Sequential(*net[:position], layer, *net[position:])


def dead_relu():
    net = mlp(norm=False)
    nn.init.constant_(net[0].bias, -50)
    return net


def attend(x):
    heads = x.detach().view(len(x), 1, 2, 16)  # It has no backward on a CPU.
    return x + flex_attention(heads, heads, heads).reshape(x.shape)


def doubled(x):
    return x * 2


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(attend, id="flex_attention", marks=pytest.mark.slow),
        pytest.param(lambda x: torch.cond(x.sum() > 0, doubled, doubled, (x,)), id="cond"),
        pytest.param(lambda x: torch.compile(doubled, **AOT)(x), id="on-first-use"),
    ],
)
def test_code_that_compiles_itself_hides_no_layer(function):
    summary = assert_unchanged(lambda: Validated(with_inserted(2, Apply(function))))

    assert {"dead-units", "double-softmax", "input-scale"} <= set(summary.checked)


FAULTS = {
    "dead-units": (dead_relu, "net.2"),
    "double-softmax": (lambda: with_inserted(5, nn.Softmax(1)), "net.5"),
    "no-gradient": (lambda: with_inserted(3, Apply(lambda x: x.detach())), "net.0"),
    "input-scale": (lambda: with_inserted(0, Apply(lambda x: x * 255)), "net.1"),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_faults_beside_a_compiled_layer_are_named_with_the_users_names(rule):
    build, where = FAULTS[rule]
    net = build()
    head = max(i for i, layer in enumerate(net) if isinstance(layer, nn.Linear))
    net[head] = torch.compile(net[head], **AOT)

    trainer = fit(Validated(net), callbacks=nnd.default_callbacks(), max_epochs=3)

    assert (alarms(trainer)[0].rule, alarms(trainer)[0].where) == (rule, where)


def test_probabilities_that_come_out_of_compiled_code_show_in_the_loss():
    trainer = fit(submodule(with_inserted(5, nn.Softmax(1))), callbacks=nnd.default_callbacks())

    assert rules(trainer) == ["double-softmax"]


def test_the_preflight_on_request_sees_into_compiled_code():
    model = whole_module(with_inserted(3, Apply(lambda x: x + x.roll(1, 0))))

    result = nnd.OverfitBatchSanity().run(model, loader())

    assert [(f.rule, f.where) for f in result.findings] == [("batch-mixing", "net.3")]


def test_a_nan_in_a_compiled_module_is_skipped_and_traced_to_its_layer():
    x, y = blobs()
    x[200] = 100
    root = Apply(lambda x: x * (50 - x).sqrt() / 7)
    model = whole_module(with_inserted(0, root))

    trainer = fit(model, loader(x, y), nnd.default_callbacks(), accumulate_grad_batches=2)

    assert [(f.rule, f.where) for f in alarms(trainer)] == [("non-finite", "net.0")]
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(("gives_batches", "compiles_the_step"), [(True, True), (False, False)])
def test_a_plain_loop_skips_without_recompiling(gives_batches, compiles_the_step):
    def run(data, watched):
        model, optimizer = make(net=mlp(dropout=0))
        compiled = torch.compile(model, **AOT)
        watcher = nnd.watch(compiled, optimizer, step=loss_of) if watched else Unwatched
        update = lambda: optimizer.step()  # noqa: E731
        if compiles_the_step:
            update = torch.compile(update, backend="aot_eager")
        for batch in watcher.batches(data) if gives_batches else data:
            watcher.loss(loss_of(compiled, batch)).backward()
            update()
            optimizer.zero_grad()
        return state(model, optimizer), watched and watcher.close()

    data = batches(14, spoil=[12])
    (expected, _), compiled = counting(lambda: run(data[:12] + data[13:], False))

    (found, summary), recompiled = counting(lambda: run(data, True))

    assert_identical(found, expected)
    assert recompiled[0] == compiled[0]
    assert "dead-units" in summary.not_checked
