"""Sparse, nested, complex and other unusual tensors are measured like their dense twins."""

from dataclasses import asdict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from lightning_nndebug.checks.activations.rules import Activations
from lightning_nndebug.checks.data.rules import Repeats, ValidationRows
from lightning_nndebug.checks.data.scale import Inputs
from lightning_nndebug.checks.loss.rules import Baseline
from lightning_nndebug.checks.non_finite.rules import NonFinite
from lightning_nndebug.checks.parameters.rules import Weights
from lightning_nndebug.checks.units.rules import Rectifiers
from tests.backends.tensors.watching import Model, rms, watched
from tests.support import blobs, loader, mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
slow = partial(pytest.param, marks=pytest.mark.slow)


class Tagged(Tensor):
    """A subclass that only overrides ``__torch_function__``, as torchvision's images do."""


def nested(rows, layout):
    return torch.nested.as_nested_tensor(list(rows.split([5, len(rows) - 5])), layout=layout)


FORMS = {
    "coo": Tensor.to_sparse,
    "csr": Tensor.to_sparse_csr,
    "jagged": partial(nested, layout=torch.jagged),
    "strided": partial(nested, layout=torch.strided),
    "subclass": lambda rows: rows.as_subclass(Tagged),
}


def batches(form, x, y, size=16):
    pairs = [
        (form(rows), labels) for rows, labels in zip(x.split(size), y.split(size), strict=True)
    ]
    return DataLoader(pairs, batch_size=None, collate_fn=lambda pair: pair)


class AnyLayout(Model):
    def __init__(self):
        super().__init__(mlp(norm=False, dropout=0.0))

    def forward(self, x):
        scores = self.net(x)
        return torch.cat(scores.unbind()) if scores.is_nested else scores

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), batch_size=16)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


def mostly_zero(samples=256, seed=0):
    x, y = blobs(samples, seed)
    return x * (x.abs() > 0.5), y


@pytest.mark.parametrize("form", ["coo", slow("csr"), "jagged", slow("strided"), slow("subclass")])
def test_a_batch_in_any_layout_is_measured_like_a_dense_one(form):
    dense, _ = watched(AnyLayout(), batches(torch.clone, *mostly_zero()))

    monitor, alarms = watched(AnyLayout(), batches(FORMS[form], *mostly_zero()))

    seen, expected = monitor.facts, dense.facts
    assert alarms == []
    assert asdict(seen[Inputs].layers["net.0"]) == pytest.approx(
        asdict(expected[Inputs].layers["net.0"])
    )
    assert seen[Activations].latest.sites == expected[Activations].latest.sites
    assert seen[Activations].latest.std == pytest.approx(expected[Activations].latest.std, rel=1e-4)
    assert seen[Rectifiers].sites["net.2"].units == 32
    assert seen[Baseline].loss == pytest.approx(expected[Baseline].loss)
    assert seen[Repeats].batches == 12


@pytest.mark.slow
@pytest.mark.parametrize("form", ["coo", "csr", "jagged", "strided"])
def test_batches_with_equal_labels_are_told_apart_by_their_inputs(form):
    x, y = mostly_zero()
    labels = y[:16].repeat(16)

    different, _ = watched(AnyLayout(), batches(FORMS[form], x, labels))
    same, _ = watched(AnyLayout(), batches(FORMS[form], x[:16].repeat(16, 1), labels))

    assert (different.facts[Repeats].repeated, same.facts[Repeats].repeated) == (0, 11)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["coo", "csr"])
def test_sparse_validation_rows_are_compared_with_the_training_rows(form):
    train, new = mostly_zero(192), mostly_zero(32, seed=1)
    half_new = [torch.cat([old[40:72], fresh]) for old, fresh in zip(train, new, strict=True)]

    monitor, _ = watched(
        AnyLayout(), batches(FORMS[form], *train), val=batches(FORMS[form], *half_new)
    )

    repeats = monitor.facts[ValidationRows]
    assert (repeats.validation_rows, repeats.shared_rows) == (64, 32)


class NestedRegression(AnyLayout):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def training_step(self, batch, batch_idx):
        x, y = (FORMS["jagged"](side) for side in batch)
        y = torch.nested.nested_tensor_from_jagged(y.values(), x.offsets())
        return self.loss(self.net(x), y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda a, b: F.mse_loss(a.values(), b.values()), id="function"),
        pytest.param(lambda a, b: (a - b).values().square().mean(), id="by-hand"),
    ],
)
def test_nested_operands_of_a_loss_give_the_loss_of_guessing(loss):
    x, _ = blobs(192)

    monitor, alarms = watched(NestedRegression(loss), loader(x, x[:, :3] * 2))

    assert alarms == []
    assert monitor.facts[Baseline].loss == pytest.approx(4, rel=0.15)


class SparseLinear(nn.Module):
    def __init__(self, form):
        super().__init__()
        weight = torch.randn(32, 32) * (torch.rand(32, 32) < 0.3) / 3
        self.weight = nn.Parameter(form(weight))
        self.register_buffer("mixing", form(torch.eye(32)))

    def forward(self, x):
        return torch.sparse.mm(self.mixing, torch.sparse.mm(self.weight, x.T)).T


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(17, 17, dtype=torch.cfloat) / 4)

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) @ self.weight)


class SparseTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(500, 32, sparse=True)

    def forward(self, x):
        return x + self.table((x[:, 0] > 0).long())


class Doubled(nn.Module):
    """Its output is a wrapper subclass that does not say which of its parts are its values."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()

    def forward(self, x):
        with torch.no_grad():
            self.relu(TwoTensor(x.detach(), x.detach()))
            self.relu(x.to("meta"))
            self.relu(x.to_sparse())
            self.relu(x[:0])
        return x


class Oddments(nn.Module):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.randperm(32), requires_grad=False)
        self.unused = nn.Parameter(torch.empty(0, 32))
        self.packed = nn.Parameter(torch.eye(32).to(torch.float8_e4m3fn), requires_grad=False)
        self.register_buffer("nothing", torch.empty(0))
        self.plan = torch.empty(3, device="meta")

    def forward(self, x):
        return x[:, self.order] @ self.packed.float() + self.unused.sum()


def around(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), layer(), nn.ReLU(), nn.Linear(32, 3))


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(partial(SparseLinear, Tensor.to_sparse), id="coo"),
        slow(partial(SparseLinear, Tensor.to_sparse_csr), id="csr"),
        slow(SparseTable, id="sparse-gradient"),
        pytest.param(Fourier, id="complex"),
        slow(Doubled, id="outputs-without-values"),
        pytest.param(Oddments, id="integer-empty-float8-meta"),
    ],
)
def test_unusual_weights_are_measured_and_a_nan_is_skipped(layer):
    model, (x, y) = Model(around(layer), torch.optim.SGD, 0.1), blobs()
    first = {
        n: rms(p.to_dense()) for n, p in model.named_parameters() if p.requires_grad and p.numel()
    }
    x[16 * 10, 0] = torch.nan

    monitor, alarms = watched(model, loader(x, y))

    weights = monitor.facts[Weights]
    scales = dict(zip(weights.names, weights.first_scale, strict=True))
    assert {name: scales[name] for name in first} == pytest.approx(first, rel=1e-4)
    assert weights.changed[weights.size > 0].all()
    assert alarms == ["non-finite"]
    assert monitor.facts[NonFinite].ruined is None


class ComplexRegression(Model):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(8, 2, dtype=torch.cfloat))

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - batch[1]).abs().square().mean()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Casting complex")
def test_complex_outputs_are_listed_as_not_checked():
    x = torch.randn(192, 8, dtype=torch.cfloat, generator=torch.Generator().manual_seed(0))

    monitor, alarms = watched(ComplexRegression(), loader(x, x[:, :2].conj()))

    assert alarms == []
    assert "real numbers" in monitor.summary.not_checked["activation-scale"]


def test_examine_reads_a_wide_layer():
    torch.manual_seed(0)
    model, (x, y) = Model(nn.Sequential(nn.Linear(8, 600), nn.ReLU(), nn.Linear(600, 3))), blobs(16)

    result = nnd.examine(model, loader(x, y), accelerator="cpu")

    assert list(result.problems) == []
    assert result.layers[0].mean == pytest.approx(model.net[0](x).mean().item(), abs=1e-5)
