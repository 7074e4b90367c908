import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_nndebug as nnd
from lightning_nndebug.output.record_reader import read_run
from tests.support import Classifier, alarms, blobs, events, fit, loader, rules, scalars, told


class Net(nn.Module):
    """Named layers, and a function for the forward pass."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


def first_statistics(net, layers=None, data=None):
    """Per site, the statistics that were logged for the first batch."""
    callbacks = [nnd.ActivationStats(layers=layers)]
    fit(Classifier(net, lr=0.0), data, callbacks, logger=TensorBoardLogger("logs"), max_steps=1)
    found = {}
    for tag, points in scalars("logs").items():
        if tag.startswith("nndebug_activation_"):
            statistic, site = tag.removeprefix("nndebug_activation_").split("/")
            found.setdefault(site, {})[statistic] = points[0][1]
    return found


def statistics(tensor):
    tensor = tensor.detach().double()
    expected = {
        "mean": tensor.mean(),
        "std": tensor.std(correction=0),
        "min": tensor.min(),
        "max": tensor.max(),
        "zeros": (tensor == 0).double().mean(),
    }
    return pytest.approx(
        {name: value.item() for name, value in expected.items()}, rel=1e-5, abs=1e-7
    )


X = blobs()[0][:16]


def test_an_in_place_relu_does_not_overwrite_the_layer_before_it():
    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(inplace=True), nn.Linear(32, 3))

    found = first_statistics(net)

    assert found["net.0"] == statistics(net[0](X))
    assert found["net.1"] == statistics(net[0](X).relu())
    histogram = events("logs")["nndebug_activations/net.0"][0][1].histo
    assert histogram.num == sum(histogram.bucket) == 16 * 32
    assert histogram.max == pytest.approx(net[0](X).max().item())


def test_each_call_of_a_shared_module_has_its_own_series():
    net = Net(
        lambda n, x: n.out(n.act(n.b(n.act(n.a(x))))),
        a=nn.Linear(8, 32),
        b=nn.Linear(32, 5),
        act=nn.Tanh(),
        out=nn.Linear(5, 3),
    )

    found = first_statistics(net)

    assert found["net.act"] == statistics(net.a(X).tanh())
    assert found["net.act_2"] == statistics(net.b(net.a(X).tanh()).tanh())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_counts_once(reentrant):
    def forward(n, x):
        return n.out(checkpoint(n.block, n.stem(x), use_reentrant=reentrant))

    net = Net(forward, stem=nn.Linear(8, 8), block=nn.Linear(8, 8), out=nn.Linear(8, 3))

    found = first_statistics(net)

    assert set(found) == {"net.stem", "net.block", "net.out"}
    assert found["net.block"] == statistics(net.block(net.stem(X)))


def test_tuples_dicts_and_masks():
    def forward(n, x):
        h = n.rnn(x[:, :, None])[0][:, -1]
        return n.mask(n.out(h))["scores"].softmax(1)[:, :3].log()

    mask = Net(
        lambda n, s: {
            "count": torch.tensor([1]),
            "scores": s.masked_fill(torch.arange(4) == 3, -torch.inf),
        }
    )
    net = Net(forward, rnn=nn.GRU(1, 4, batch_first=True), out=nn.Linear(4, 4), mask=mask)

    found = first_statistics(net)

    states = net.rnn(X[:, :, None])[0]
    assert found["net.rnn"] == statistics(states)
    assert found["net.mask"] == statistics(net.out(states[:, -1])[:, :3])


def test_a_large_mean_does_not_cancel_the_std_and_a_large_output_is_sampled_fairly():
    net = nn.Sequential(nn.Linear(8, 4096), nn.LayerNorm(4096), nn.Linear(4096, 3))
    nn.init.constant_(net[0].bias, 1e4)

    found = first_statistics(net)

    assert found["net.0"]["std"] == pytest.approx(net[0](X).double().std().item(), rel=0.05)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (["net.0.*"], {"net.0.0", "net.0.1"}),
        ([nn.Linear], {"net.0.0", "net.1"}),
        (["GELU", "net.0"], {"net.0.1", "net.0"}),
    ],
)
def test_layers_are_chosen_by_pattern_or_type(layers, expected):
    net = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 3))

    assert set(first_statistics(net, layers)) == expected


def test_a_choice_that_matches_nothing_is_not_a_pass():
    assert first_statistics(None, ["encoder.*"]) == {}
    assert (
        read_run("logs/lightning_logs/version_0")
        .end.not_checked["activation-scale"]
        .startswith("no layer that")
    )


def killed(layer, count):
    with torch.no_grad():
        layer.bias[:count] = -100
    return layer


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(
            lambda: Net(
                lambda n, x: n.out(F.relu(n.a(x))),
                a=killed(nn.Linear(8, 20), 15),
                out=nn.Linear(20, 3),
            ),
            id="function",
        ),
        pytest.param(
            lambda: Net(
                lambda n, x: n.out(n.a(x).relu_()),
                a=killed(nn.Linear(8, 20), 15),
                out=nn.Linear(20, 3),
            ),
            id="in-place-method",
        ),
        pytest.param(
            lambda: Net(
                lambda n, x: n.out(n.a(x.view(-1, 2, 4)).relu().mean(2)),
                a=killed(nn.Conv1d(2, 20, 1), 15),
                out=nn.Linear(20, 3),
            ),
            id="channels",
        ),
        pytest.param(
            lambda: Net(
                lambda n, x: n.out(n.a(x.repeat(1, 20).view(-1, 20, 8)).relu().mean(1)),
                a=killed(nn.Linear(8, 20), 15),
                out=nn.Linear(20, 3),
            ),
            id="tokens-as-many-as-features",
        ),
    ],
)
def test_dead_units_are_counted_on_the_right_axis(build):
    torch.manual_seed(0)
    trainer = fit(Classifier(build()), None, [nnd.DeadReLU()], logger=TensorBoardLogger("logs"))

    (finding,) = told(trainer, "dead-units")
    assert finding.where == "net.a"
    assert "15 of 20" in finding.message
    assert scalars("logs")["nndebug/dead_units_max"][-1][1] == 0.75


def test_the_relu_inside_a_transformer_layer_is_seen():
    layer = nn.TransformerEncoderLayer(4, 2, 16, batch_first=True)
    killed(layer.linear1, 16)
    net = Net(
        lambda n, x: n.out(n.layer(x.view(-1, 2, 4)).flatten(1)), layer=layer, out=nn.Linear(8, 3)
    )

    (finding,) = alarms(fit(Classifier(net), None, [nnd.DeadReLU()]))

    assert finding.where == "net.layer.linear1"


def test_units_that_die_late_are_found():
    class Poisoned(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 110:
                killed(self.net[1], 30)

    data = loader(*blobs(1024), batch_size=128)
    trainer = fit(Poisoned(), data, [nnd.DeadReLU()], max_steps=260)

    (finding,) = told(trainer, "dead-units")
    assert (finding.where, finding.step > 110) == ("net.2", True)


def test_mostly_zero_outputs_are_not_dead_units():
    net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))
    nn.init.constant_(net[1].bias, -1.3)
    assert (net[:3](blobs()[0]) == 0).float().mean() > 0.85

    assert rules(fit(Classifier(net, lr=1e-3), None, [nnd.DeadReLU()])) == []
