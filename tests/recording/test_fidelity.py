"""A replay gives the real loss and gradients, or says why it proves nothing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_nndebug.recording.replay import replaying, stand_in
from tests.recording.steps import on_recording, preflight_of
from tests.support import Classifier, blobs, loader, mlp, script


class Through(Classifier):
    """Passes the hidden units through ``function(model, hidden)``."""

    def __init__(self, function, layer=None):
        super().__init__(mlp(norm=False))
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.net[1:](self.function(self, self.net[0](x)))


class Swish(torch.autograd.Function):
    """Saves an input, an intermediate and its output, and has an output without a gradient."""

    @staticmethod
    def forward(ctx, x, slope):
        gate = torch.sigmoid(slope * x)
        result, signs = x * gate, x > 0
        ctx.slope = slope
        ctx.save_for_backward(x, gate, result)
        ctx.mark_non_differentiable(signs)
        return result, signs

    @staticmethod
    def backward(ctx, gradient, _):
        x, gate, result = ctx.saved_tensors
        return gradient * (gate + ctx.slope * (result - x * gate * gate)), None


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def with_own_slope(model, hidden):
    (slope,) = torch.autograd.grad(hidden.tanh().sum(), hidden, create_graph=True)
    return hidden * slope


def own_noise():
    generator = torch.Generator().manual_seed(1)
    return Through(lambda m, h: h + 0.1 * torch.randn(h.shape, generator=generator))


def in_float32(model, hidden):
    with torch.autocast("cpu", enabled=False):
        return hidden.float() @ torch.eye(32)


def encoder():
    return nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)


def encoded(model, hidden):
    return model.layer(hidden[:, None])[:, 0]


MODELS = {
    "BatchNorm and dropout": Classifier,
    "custom function": lambda: Through(lambda m, h: Swish.apply(h, 1.5)[0]),
    "custom identity": lambda: Through(lambda m, h: Halved.apply(h)),
    "checkpoint": lambda: Through(
        lambda m, h: checkpoint(m.layer, h, use_reentrant=False), nn.Linear(32, 32)
    ),
    "re-entrant checkpoint": lambda: Through(
        lambda m, h: checkpoint(m.layer, h, use_reentrant=True), nn.Linear(32, 32)
    ),
    "re-entrant checkpoint that loses gradients": lambda: Through(
        lambda m, h: h + checkpoint(m.layer, h.detach(), use_reentrant=True), nn.Linear(32, 32)
    ),
    "second derivative": lambda: Through(with_own_slope),
    "own generator": own_noise,
    "NumPy's noise": lambda: Through(lambda m, h: h * np.random.uniform(0.9, 1.1)),
    "indexed by an array": lambda: Through(lambda m, h: h[:, np.arange(32)[::-1].copy()]),
    "lazy layer": lambda: Through(lambda m, h: m.layer(h), nn.LazyLinear(32)),
    "spectral norm": lambda: Through(
        lambda m, h: m.layer(h), nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))
    ),
    "LSTM": lambda: Through(
        lambda m, h: m.layer(h[None])[0][0], nn.LSTM(32, 32, num_layers=2, dropout=0.2)
    ),
    "attention": lambda: Through(encoded, encoder()),
    "attention in eval mode": lambda: Through(encoded, encoder().eval()),
    "sparse": lambda: Through(lambda m, h: torch.sparse.mm(torch.eye(32).to_sparse(), h.T).T),
    "autocast turned off": lambda: Through(in_float32),
}


def loss_and_gradients(fit, recording):
    with replaying(recording) as replay:
        leaves = [leaf for leaf in replay.leaves.values() if isinstance(leaf.source, nn.Parameter)]
        given = {id(leaf.source): stand_in(leaf) for leaf in leaves}
        (loss,) = replay.run(given=given, for_backward=True).losses
        loss.backward()
    replayed = {name: getattr(given.get(id(p)), "grad", None) for name, p in fit.parameters.items()}
    real = {n: None if p.grad is None else p.grad.clone() for n, p in fit.parameters.items()}
    return loss.item(), replayed, real


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_replay_has_the_real_loss_and_gradients(kind, precision):
    if precision != "32-true" and kind in ("LSTM", "sparse"):
        pytest.skip("not every CPU has these kernels in bfloat16")
    model = MODELS[kind]()

    loss, replayed, real = on_recording(loss_and_gradients, model, precision=precision)

    assert loss == model.trainer.callback_metrics["loss"].item()
    torch.testing.assert_close(replayed, real)


def test_the_loss_is_the_users_own_under_a_scaler_and_accumulation():
    model = Classifier(mlp(dropout=0))
    x, y = (column[:16] for column in blobs())
    with torch.autocast("cpu", torch.float16):
        expected = F.cross_entropy(model(x), y).item()
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))

    result = preflight_of(model, plugins=[plugin], accumulate_grad_batches=3)

    assert (result.curve[0], result.passed) == (pytest.approx(expected), True)


@pytest.mark.parametrize(
    "kind", ["custom function", "re-entrant checkpoint", "lazy layer", "attention in eval mode"]
)
def test_training_on_the_replay_memorises(kind):
    result = preflight_of(MODELS[kind]())

    assert (result.verdict, result.not_checked) == ("pass", {})


def test_the_shapes_that_a_step_wrote_out_follow_the_fewer_rows():
    def by_heads(model, hidden):
        rows = len(hidden)
        return hidden.view(rows * 4, 8).tanh().view(rows, -1) + torch.zeros(rows, 32)

    model, (x, y) = Through(by_heads), blobs()
    model.net[3].p = 0.0
    expected = F.cross_entropy(model(x[:32]), y[:32]).item()

    result = preflight_of(model, loader(batch_size=128))

    assert (result.curve[0], result.passed) == (pytest.approx(expected), True)


def test_values_that_are_only_logged_decide_nothing():
    def logs(model, hidden):
        model.log("size", hidden.norm().item())
        model.kept = hidden.detach().numpy().copy()
        model.count = (hidden > 0).sum().item()
        return hidden * 0.5

    assert preflight_of(Through(logs)).not_checked == {}


@pytest.mark.parametrize(
    "decides",
    [
        pytest.param(lambda m, h: h / h.std().item(), id="float"),
        pytest.param(lambda m, h: h + torch.from_numpy(h.detach().numpy().copy()), id="NumPy"),
        pytest.param(lambda m, h: h * int((h > 0).sum()) / 256, id="count"),
        pytest.param(lambda m, h: 256 * h / (h > 0).sum().item(), id="count as an argument"),
        pytest.param(lambda m, h: h * len(h[h > 0]) / 256, id="shape"),
    ],
)
def test_a_value_that_python_read_and_that_changes_proves_nothing(decides):
    result = preflight_of(Through(decides))

    assert (result.verdict, result.findings) == ("inconclusive", [])
    assert "reads values into Python" in result.not_checked["cannot-overfit"]
    assert "test_fidelity.py" in result.not_checked["cannot-overfit"]


class ThroughNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() * 2)


@torch.library.custom_op("nndebug_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_autograd(lambda ctx, gradient: gradient * 2)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Through(lambda m, h: m.layer(h), script(nn.Linear(32, 32))), "cannot be recorded"),
        (lambda: Through(lambda m, h: torch.vmap(torch.tanh)(h)), "cannot be recorded"),
        (lambda: Through(lambda m, h: doubled(h)), "cannot be recorded"),
        (lambda: Through(lambda m, h: ThroughNumPy.apply(h)), "backward of ThroughNumPy"),
    ],
    ids=["TorchScript", "vmap", "custom_op", "NumPy in backward"],
)
def test_what_cannot_be_recorded_is_not_checked(build, words):
    result = preflight_of(build())

    assert (result.verdict, result.findings) == ("inconclusive", [])
    assert words in result.not_checked["cannot-overfit"]


def test_a_stored_apply_is_recorded_or_not_checked():
    halved = Halved.apply

    result = preflight_of(Through(lambda m, h: halved(h)))

    assert result.findings == []
    if torch.__version__ < "2.14":
        assert result.passed
    else:
        assert "stored `apply`" in result.not_checked["cannot-overfit"]


def test_a_frozen_fused_layer_keeps_its_kernel_and_hides_the_batch():
    model = Through(encoded, encoder().eval().requires_grad_(False))
    model.net[0].requires_grad_(False)

    result = preflight_of(model)

    assert result.passed
    assert "does not respond" in result.not_checked["batch-mixing"]


def test_a_step_that_initialises_itself_from_the_data_is_no_failure():
    class Model(Classifier):
        def forward(self, x):
            scores = self.net(x)
            if self.global_step == 0:
                with torch.no_grad():
                    self.net.weight.sub_(self.net.weight)
                    self.net.bias.sub_(self.net.bias)
            return self.net(x) + 0 * scores.detach()

    result = preflight_of(Model(nn.Linear(8, 3)))

    assert (result.verdict, result.findings) == ("inconclusive", [])


def initialises_a_gain(model, hidden):
    if model.global_step == 0:
        model.layer.weight.data.copy_(1 / hidden.std(0))
    return hidden * model.layer.weight


def keeps_a_scale(model, hidden):
    if model.global_step == 0:
        model.scale = 1 / hidden.detach().std(0)
    return hidden * model.scale


@pytest.mark.parametrize("function", [initialises_a_gain, keeps_a_scale])
def test_statistics_that_only_the_first_step_takes_are_no_batch_mixing(function):
    result = preflight_of(Through(function, nn.LayerNorm(32, bias=False)))

    assert result.findings == []
    assert "statistics of the batch" in result.not_checked["batch-mixing"]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda loss: loss / loss.detach(), id="always-one"),
        pytest.param(lambda loss: loss * 0, id="weight-that-starts-at-zero"),
    ],
)
def test_a_loss_whose_value_cannot_fall_is_no_failure(change):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            return change(super().training_step(batch, batch_idx))

    result = preflight_of(Model())

    assert (result.verdict, result.findings) == ("inconclusive", [])


def test_first_rows_without_labels_give_way_to_the_whole_batch():
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1], reduction="none").mean()

    x, y = blobs()
    y[:32] = -100

    assert preflight_of(Model(), loader(x, y, batch_size=64)).passed
