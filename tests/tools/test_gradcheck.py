import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

import lightning_nndebug as nnd
from tests.support import Classifier, blobs, loader


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * 3 * ctx.saved_tensors[0] ** 2 * gradient, None


class Scale(torch.autograd.Function):
    """Right for the input. The weight's gradient is a mean where it should be a sum."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).mean(0)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Apply(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x) if self.inner is None else self.function(self.inner, x)


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return Scale.apply(x, self.gain)


def cube(factor):
    return Apply(lambda x: Cube.apply(x, factor))


def around(*middle):
    torch.manual_seed(0)
    head = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.2)
    return Classifier(nn.Sequential(*head, nn.Sequential(*middle), nn.Linear(16, 3)))


def with_status(result, status):
    return [layer.name for layer in result.layers if layer.status == status]


@pytest.mark.parametrize("factor", [2 / 3, -1.0, 1.01, 0.0])
def test_the_wrong_layer_is_named_and_not_those_before_it(factor):
    result = nnd.check_gradients(around(nn.Linear(16, 16), cube(factor)), loader())

    assert (result.verdict, result.where) == ("fail", "net.4.1")
    assert with_status(result, "wrong") == ["net.4.1"]
    assert with_status(result, "inherited") == ["net.4", "net", "training_step"]
    (row,) = (layer for layer in result.layers if layer.name == "net.4.1")
    assert row.backward == pytest.approx(factor * row.numerical, rel=1e-5)
    assert "Cube" in str(result)
    assert [finding.where for finding in result.findings] == ["net.4.1"]


def test_a_difference_between_the_limits_is_inconclusive():
    result = nnd.check_gradients(around(cube(1.0002)), loader())

    # Along the direction that torch 2.6 draws, the layer's own derivative is too small to show it.
    place = "net" if torch.__version__ < "2.7" else "net.4.0"
    assert (result.verdict, with_status(result, "unclear")) == ("inconclusive", [place])


def test_two_faults_are_both_named_with_the_gradient_at_fault():
    result = nnd.check_gradients(around(Scaling(), cube(2.0)), loader())

    wrong = [(layer.name, layer.of) for layer in result.layers if layer.status == "wrong"]
    assert wrong == [("net.4.0", "gain"), ("net.4.1", "input")]


def test_a_fault_is_found_behind_a_layer_that_starts_at_zero():
    zero = nn.Linear(16, 16)
    nn.init.zeros_(zero.weight)

    assert nnd.check_gradients(around(cube(2.0), zero), loader()).where == "net.4.0"


def test_a_detach_does_not_hide_a_fault_beside_it():
    both = Apply(lambda x: Cube.apply(x, 2.0) - x.mean().detach())

    assert nnd.check_gradients(around(both), loader()).where == "net.4.0"


def test_a_hook_that_changes_the_gradient_is_found():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))

    assert nnd.check_gradients(around(layer), loader()).where == "net.4.0"


def test_a_fault_outside_every_module_is_put_on_the_step():
    class InTheLoss(Classifier):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(Cube.apply(self(batch[0]), 2.0), batch[1])

    result = nnd.check_gradients(InTheLoss(), loader())

    assert (result.verdict, result.where) == ("fail", None)
    assert with_status(result, "wrong") == ["training_step"]


@pytest.mark.parametrize(
    "middle",
    [
        pytest.param(lambda: [cube(1.0)], id="right-function"),
        pytest.param(lambda: [nn.ReLU(), nn.MaxPool1d(3, 1, 1), Apply(torch.abs)], id="on-kinks"),
        pytest.param(
            lambda: [nn.Linear(16, 20_000), nn.ReLU(), nn.Linear(20_000, 16)], id="many-kinks"
        ),
        pytest.param(lambda: [Apply(lambda x: x.float().softmax(1))], id="asks-for-float32"),
        pytest.param(lambda: [Apply(lambda x: x + torch.randn_like(x))], id="noise"),
        pytest.param(lambda: [spectral_norm(nn.Linear(16, 16))], id="state"),
        pytest.param(
            lambda: [Apply(lambda f, x: checkpoint(f, x, use_reentrant=True), nn.Linear(16, 16))],
            id="checkpoint",
        ),
    ],
)
def test_a_right_backward_passes(middle):
    result = nnd.check_gradients(around(*middle()), loader())

    assert result.passed, str(result)
    assert with_status(result, "not checked") == []


def test_a_padding_row_and_the_ctc_loss_pass():
    class Transcriber(Classifier):
        def training_step(self, batch, batch_idx):
            scores = self(batch[0]).log_softmax(2).transpose(0, 1)
            return self.ctc(scores, batch[1], [6] * len(batch[1]), [2] * len(batch[1]))

    model = Transcriber(nn.Sequential(nn.Embedding(4, 8, padding_idx=0), nn.Linear(8, 5)))
    model.ctc = nn.CTCLoss()

    result = nnd.check_gradients(
        model, loader(torch.randint(4, (8, 6)), torch.randint(1, 5, (8, 2)))
    )

    assert result.passed, str(result)


def test_a_stopped_gradient_is_shown_with_its_line_and_is_no_failure():
    result = nnd.check_gradients(around(Apply(lambda x: x + (x.round() - x).detach())), loader())

    assert result.passed
    assert with_status(result, "stopped")[0] == "net.4.0"
    assert "test_gradcheck.py:" in str(result)


def test_a_branch_under_no_grad_is_no_failure():
    def with_context(recurrent, x):
        with torch.no_grad():
            context, _ = recurrent(x)
        return x + context

    result = nnd.check_gradients(around(Apply(with_context, nn.GRU(16, 16))), loader())

    assert (result.verdict, with_status(result, "stopped")[0]) == ("pass", "net.4.0")


def test_a_straight_through_function_is_no_failure():
    result = nnd.check_gradients(around(Apply(Round.apply)), loader())

    assert (result.verdict, with_status(result, "surrogate")) == ("inconclusive", ["net.4.0"])


def test_noise_that_cannot_be_repeated_gives_no_verdict():
    calls = itertools.count()
    noisy = Apply(lambda x: x + next(calls))

    result = nnd.check_gradients(around(noisy), loader())

    assert result.verdict == "inconclusive"
    assert "another result each time" in result.reason


def test_each_loss_of_a_gan_is_checked():
    class GAN(Classifier):
        def __init__(self, factor):
            super().__init__(nn.Linear(8, 8))
            self.critic, self.factor = nn.Linear(8, 1), factor
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer, sign in zip(self.optimizers(), (1.0, -1.0), strict=True):
                with self.toggled_optimizer(optimizer):
                    score = self.critic(self.net(torch.randn_like(batch[0])))
                    self.manual_backward(Cube.apply(score, self.factor if sign < 0 else 1).mean())
                    optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net, self.critic)]

    verdicts = [nnd.check_gradients(GAN(factor), loader()).verdict for factor in (1.0, 2.0)]

    assert verdicts == ["pass", "fail"]


def test_the_cost_does_not_grow_with_the_number_of_weights():
    def passes(width):
        calls = []
        counter = Apply(lambda x: calls.append(1) or x.tanh())
        net = nn.Sequential(nn.Linear(8, width), counter, nn.Linear(width, 3))
        assert nnd.check_gradients(Classifier(net), loader(*blobs(16))).passed
        return len(calls)

    assert passes(4) == passes(4000) < 20
