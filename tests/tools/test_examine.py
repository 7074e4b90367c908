import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

import lightning_nndebug as nnd
from tests.support import Classifier, blobs, loader, mlp


class WithLoss(Classifier):
    def __init__(self, loss, net=None):
        super().__init__(net)
        self.loss = loss

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.zeros(32, device="meta")

    def forward(self, x):
        return x + self.offset


def test_the_tables_hold_what_one_step_by_hand_gives(capsys):
    model = Classifier(mlp(norm=False, dropout=0.0), SGD, lr=0.1)
    model.net[0].bias.requires_grad = False
    x, y = (column[:16] for column in blobs())
    net = copy.deepcopy(model.net)
    hidden, loss = net[:3](x), F.cross_entropy(net(x), y)
    loss.backward()
    shares = y.bincount() / 16

    result = nnd.examine(model, loader())

    assert result.problems == []
    assert [(t.name, t.role, t.shape, t.dtype) for t in result.batch] == [
        ("batch[0]", "input", (16, 8), "float32"),
        ("batch[1]", "target", (16,), "int64"),
    ]
    assert (result.batch[0].min, result.batch[0].max) == (x.min(), x.max())
    assert result.class_counts == dict(enumerate(y.bincount().tolist()))
    assert result.samples["batch[1]"] == [str(label) for label in y[:5].tolist()]
    assert result.losses == [pytest.approx(loss.item())]
    assert result.baseline == pytest.approx(-(shares * shares.log()).sum().item())
    assert result.majority_accuracy == shares.max()
    relu = result.layers[2]
    assert (relu.name, relu.kind, relu.shape) == ("net.2", "ReLU", (16, 32))
    assert relu.std == pytest.approx(hidden.std(correction=0).item())
    assert relu.zeros == (hidden == 0).float().mean()
    weight, bias = result.parameters[:2]
    assert weight.gradient == pytest.approx(net[0].weight.grad.norm().item())
    assert weight.change == pytest.approx(0.1 * net[0].weight.grad.abs().max().item(), rel=1e-4)
    assert (bias.trainable, bias.in_optimizer, bias.gradient, bias.change) == (False, True, None, 0)
    assert capsys.readouterr().out == f"{result}\n"


@pytest.mark.parametrize(
    ("loss", "labels", "expected"),
    [
        (F.cross_entropy, lambda y: y.float(), ["label dtype", "float32", "labels.long()"]),
        (F.cross_entropy, lambda y: y.int(), ["label dtype", "int32", "labels.long()"]),
        (F.cross_entropy, lambda y: y + 1, ["label range", "from 1 to 3", "3 classes"]),
        (F.cross_entropy, lambda y: y - 1, ["label range", "from -1 to 1"]),
        (F.cross_entropy, lambda y: F.one_hot(y), ["label dtype", "torch.float32"]),
        (F.binary_cross_entropy_with_logits, lambda y: F.one_hot(y), ["label dtype", "int64"]),
        (F.cross_entropy, lambda y: y[:, None], ["RuntimeError", "batch[1]: int64 (16, 1)"]),
    ],
)
def test_wrong_labels_are_named_when_the_step_raises(loss, labels, expected):
    x, y = blobs()

    result = nnd.examine(WithLoss(loss), loader(x, labels(y)))

    (problem,) = result.problems
    assert all(part in problem for part in expected), problem
    assert "test_examine.py:" in problem
    assert result.error is not None
    assert [tensor.role for tensor in result.batch] == ["input", "target"]
    assert result.layers[-1].shape == (16, 3)
    assert {parameter.change for parameter in result.parameters} == {None}


def test_signed_targets_are_named_though_nothing_raises():
    x, y = blobs()

    result = nnd.examine(
        WithLoss(F.binary_cross_entropy_with_logits), loader(x, F.one_hot(y) * 2.0 - 1)
    )

    assert result.error is None
    assert "from -1 to 1" in result.problems[0]


def test_ignored_labels_are_neither_wrong_nor_counted():
    x, y = blobs(16)

    result = nnd.examine(Classifier(), loader(x, y.masked_fill(y == 0, -100)))

    assert result.passed
    assert list(result.class_counts) == [1, 2]


def test_a_tensor_on_another_device_is_named_with_the_layer_that_meets_it():
    net = nn.Sequential(nn.Linear(8, 32), Shifted(), nn.Linear(32, 3))

    result = nnd.examine(Classifier(net), loader())

    assert result.misplaced == {"net.1.offset": "meta"}
    assert "net.1.offset on meta" in result.problems[0]
    assert "inside net.1" in result.problems[0]
    (finding,) = result.findings
    assert (finding.where, finding.fix.startswith("Register a constant")) == ("net.1", True)
    assert [layer.name for layer in result.layers] == ["net.0"]


def test_an_index_beyond_an_embedding_is_named():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Flatten())

    result = nnd.examine(Classifier(net), loader(torch.arange(6)[:, None], torch.zeros(6).long()))

    assert "from 0 to 5, and the embedding has 5 rows" in result.problems[0]


def test_an_error_of_the_steps_own_is_shown_and_one_that_it_caught_is_not():
    def loss(output, labels):
        with pytest.raises(RuntimeError):
            F.cross_entropy(output, labels.float())
        raise KeyError("label")

    assert nnd.examine(WithLoss(loss), loader()).problems == ["The step raised KeyError: 'label'"]


def test_a_nan_is_traced_to_the_batch():
    x, y = blobs()
    x[3, 2] = math.nan

    result = nnd.examine(Classifier(), loader(x, y))

    assert "neither is batch[0]" in result.problems[0]
    assert math.isfinite(result.batch[0].mean)


def test_a_layer_left_out_of_the_optimizer_has_a_gradient_and_no_change():
    class HeadOnly(Classifier):
        def configure_optimizers(self):
            optimizer = SGD(self.net[4].parameters(), 0.1)
            warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
            return [optimizer], [warm_up]

    result = nnd.examine(HeadOnly(), loader())

    first, last = result.parameters[0], result.parameters[-1]
    assert (first.in_optimizer, first.gradient > 0, first.change) == (False, True, 0)
    assert last.change > 0
    assert result.problems[0].startswith("[not-in-optimizer]")


@pytest.mark.parametrize("columns", [80, 200])
def test_names_stay_text_and_the_tables_fit(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    net = nn.Sequential()
    net.add_module("[b]<i>\x1b", nn.Linear(8, 4))
    net.add_module("long" * 40, nn.Linear(4, 3))

    result = nnd.examine(Classifier(net), loader())

    assert r"net.[b]<i>\x1b" in str(result)
    assert max(map(len, str(result).splitlines())) <= min(columns, 100)
    assert "&lt;i&gt;" in result._repr_html_()
    assert "<i>" not in result._repr_html_()


def test_a_long_name_drops_the_start_that_the_row_above_shows(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    net = nn.Sequential()
    net.add_module(
        "a_rather_long_name_for_a_block", nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 3))
    )

    result = nnd.examine(Classifier(net), loader())

    assert "net.a_rather_long_name_for_a_block.0.weight" in str(result)
    assert " ..1.weight" in str(result)
    assert "net.a_rather_long_name_for_a_block.1.weight" in result._repr_html_()


def broken(*args, **kwargs):
    raise ZeroDivisionError("ours")


def test_a_layer_that_cannot_be_summarised_is_not_the_models_fault(monkeypatch, capsys):
    monkeypatch.delenv("NNDEBUG_RAISE_INTERNAL_ERRORS")
    monkeypatch.setattr("lightning_nndebug.tools.examine.summarise", broken)

    result = nnd.examine(Classifier(), loader())

    assert (result.problems, result.error, len(result.losses)) == ([], None, 1)
    assert "internal error (ZeroDivisionError: ours)" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "part",
    [
        "examine.exact_norm",
        "examine.operands._label_range",
        "examine.Rehearsal.stop",
    ],
)
def test_an_error_of_ours_within_the_step_is_raised_as_ours(part, monkeypatch):
    monkeypatch.setattr(f"lightning_nndebug.tools.{part}", broken)

    with pytest.raises(nnd.NNDebugError, match="a fault of its own, not of the model"):
        nnd.examine(Classifier(), loader())


def test_a_step_that_needs_the_real_trainer_is_not_at_fault():
    class Synchronises(Classifier):
        def training_step(self, batch, batch_idx):
            self.trainer.strategy.barrier()
            return super().training_step(batch, batch_idx)

    with pytest.raises(nnd.NNDebugError, match=r"Nothing can be tried.*trainer\.strategy"):
        nnd.examine(Synchronises(), loader())
