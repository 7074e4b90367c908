"""Slips in the calls of one step, each beside what looks like it and is sound."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, blobs, fit, loader

ce, mse = F.cross_entropy, F.mse_loss


class Stepping(Classifier):
    def __init__(self, step):
        torch.manual_seed(0)
        layers = {name: nn.Linear(8, n) for name, n in {"a": 3, "b": 3, "v": 1, "wide": 8}.items()}
        super().__init__(nn.ModuleDict(layers))
        self.step = step

    def training_step(self, batch, batch_idx):
        return self.step(self.net, *batch)


def found(step):
    trainer = fit(Stepping(step), None, [nnd.LossCheck(), nnd.ModelCheck()], max_steps=1)
    assert all("test_steps.py" in finding.message for finding in alarms(trainer))
    return [finding.rule for finding in alarms(trainer)]


def focal(loss):
    return ((1 - (-loss).exp()) ** 2 * loss).mean()


def penalty(net, x, y, **options):
    (slope,) = torch.autograd.grad(net.a(x.requires_grad_()).tanh().sum(), x, **options)
    return ce(net.a(x), y) + slope.square().mean()


def overwritten(net, x, y, copy=lambda x: x):
    target = copy(x)
    x[torch.rand_like(x) < 0.3] = 0
    return mse(net.wide(x), target)


def dropped(net, x, y):
    logits = net.a(x)
    logits.masked_fill(x[:, :3] > 1, -9)
    return ce(logits, y)


def never_read(net, x, y):
    hidden = net.wide(x)  # noqa: F841
    return ce(net.a(x), y)


def taken_and_not_needed(net, x, y):
    logits = net.a(x)
    chances = logits.softmax(1)  # noqa: F841
    _spare = net.wide(x)
    return ce(logits, y)


def replaced_sum(net, x, y):
    loss = ce(net.a(x), y) + ce(net.a(-x), y)
    if len(x):
        loss = ce(net.a(2 * x), y)
    return loss


def dice(net, x, y):
    chances = net.a(x).softmax(1)
    return 2 * (chances * F.one_hot(y, 3)).sum() / (chances.sum() + len(y))


def attend(net, x, dim):
    items = net.wide(x).view(-1, 4, 2)
    return ((items @ items.mT).softmax(dim) @ items).flatten(1)


def timed(net, x, y, dtype):
    angles = (1000 * x[:, :1].abs()).long().to(dtype) * torch.arange(8, dtype=dtype)
    return ce(net.a(x + angles.sin()), y)


def sorted_rows(net, x, y, restores):
    order = x[:, 0].argsort()
    return ce(net.a(x[order])[order.argsort() if restores else slice(None)], y)


def advantage(net, x, y, cut):
    chosen = net.a(x).log_softmax(1).gather(1, y[:, None])[:, 0]
    return -(chosen * cut(x[:, 0] - net.v(x).squeeze(1))).mean()


def reinforce(net, x, score):
    chances = net.a(x).softmax(1)
    actions = chances.multinomial(1)
    return -(score(chances.gather(1, actions)) * x.gather(1, actions)).mean()


def distil(net, x, y, soft):
    logits = net.a(x)
    return ce(logits, y) + F.kl_div(logits.log_softmax(1), soft, reduction="batchmean")


def bootstrap(net, x, y, cut):
    later = torch.randn(16, 8) + y[:, None]
    return mse(net.v(x)[:, 0], x[:, 0] + 0.9 * cut(net.v(later)[:, 0]))


def logs(values):
    return values.log_softmax(1)


LABELS = blobs()[1][:16]
TEACHER = 0.1 + 0.7 * F.one_hot(LABELS)
MASKS = 2 * (torch.arange(4) > 1).float().expand(16, 1, 4)
# By rule, each faulty step with its sound look-alike.
PAIRS = {
    "same-operands": [
        (lambda n, x, y: mse(n.a(x), n.a(x).detach()), lambda n, x, y: mse(n.a(x), n.b(x))),
        (
            lambda n, x, y: torch.min(n.v(x), n.v(x)).mean(),
            lambda n, x, y: mse(n.a(F.dropout(x)), n.a(F.dropout(x))),
        ),
        (
            lambda n, x, y: (n.a(x) - n.a(x).detach()).square().mean(),
            lambda n, x, y: ((n.v(x) - n.v(x).detach()).exp() * x[:, :1]).mean(),
        ),
    ],
    "term-without-gradient": [
        (
            lambda n, x, y: ce(n.a(x), y) + ce(n.b(x), y).item(),
            lambda n, x, y: ce(n.a(x), y) / ce(n.b(x), y).item(),
        ),
        (
            lambda n, x, y: ce(n.a(x), y) + 0.1 * ce(n.b(x), y).item(),
            lambda n, x, y: ce(n.a(x), y) + 0.1 * x.std().item(),
        ),
        (
            lambda n, x, y: ce(n.a(x), y) + 0.1 * ce(n.b(x), y).detach(),
            lambda n, x, y: (k := ce(n.b(x), y)) - k.detach() + ce(n.a(x), y),
        ),
        (penalty, lambda *given: penalty(*given, create_graph=True)),
    ],
    "target-gradient": [
        (lambda *g: bootstrap(*g, torch.clone), lambda *g: bootstrap(*g, torch.detach)),
        (lambda *g: advantage(*g, torch.clone), lambda *g: advantage(*g, torch.detach)),
    ],
    "weights-after-mean": [
        (
            lambda n, x, y: focal(ce(n.a(x), y)),
            lambda n, x, y: focal(ce(n.a(x), y, reduction="none")),
        ),
        (
            lambda n, x, y: (ce(n.a(x), y) * (y > 0)).mean(),
            lambda n, x, y: ce(n.a(x), y) * (y > 0).float().mean(),
        ),
    ],
    "target-overwritten": [(overwritten, lambda *given: overwritten(*given, torch.clone))],
    "unused-result": [
        (dropped, lambda n, x, y: ce(n.a(x).masked_fill_(x[:, :3] > 1, -9), y)),
        (never_read, taken_and_not_needed),
        (replaced_sum, lambda n, x, y: ce(n.a(x), y) + ce(n.a(-x), y)),
    ],
    "output-range": [
        (
            lambda n, x, y: mse(n.wide(x).sigmoid(), x),
            lambda n, x, y: mse(n.wide(x).sigmoid(), x.sigmoid()),
        ),
        (
            lambda n, x, y: F.binary_cross_entropy_with_logits(n.wide(x), x.sign()),
            lambda n, x, y: F.binary_cross_entropy_with_logits(n.wide(x), x.sigmoid()),
        ),
        (lambda n, x, y: ce(n.a(x).relu(), y), lambda n, x, y: ce(30 * n.a(x).tanh(), y)),
    ],
    "wrong-distribution": [
        (
            lambda n, x, y: reinforce(n, x, lambda chosen: chosen),
            lambda n, x, y: reinforce(n, x, torch.log),
        ),
        (
            lambda n, x, y: reinforce(n, x, lambda chosen: chosen / 2),
            lambda n, x, y: -n.a(x).softmax(1)[torch.arange(16), y].mean(),
        ),
        (
            lambda n, x, y: F.kl_div(logs(n.a(x)), logs(n.b(x)), reduction="sum"),
            lambda n, x, y: F.kl_div(logs(n.a(x)), logs(n.b(x)), reduction="sum", log_target=True),
        ),
        (
            lambda n, x, y: F.nll_loss(n.a(x).log_softmax(0), y),
            lambda n, x, y: F.nll_loss(n.a(x).log_softmax(-1), y),
        ),
    ],
    "loss-inverted": [(dice, lambda *given: 1 - dice(*given))],
    "softmax-axis": [
        (
            lambda n, x, y: ce(n.a(attend(n, x, 1)), y),
            lambda n, x, y: ce(n.a(attend(n, x, -1)), y),
        )
    ],
    "reshape-for-transpose": [
        (
            lambda n, x, y: ce(n.a(n.wide(x).repeat(1, 3).view(16, 8, 3).view(16, 3, 8)[:, 0]), y),
            lambda n, x, y: ce(n.a(n.wide(x).repeat(1, 3).view(16, 8, 3).mT[:, 0]), y),
        )
    ],
    "narrow-type": [
        (lambda *g: timed(*g, torch.bfloat16), lambda *g: timed(*g, torch.float32)),
        (
            lambda n, x, y: ce(n.a(x * (y.byte() - 1).float()[:, None]), y),
            lambda n, x, y: ce(n.a(x * (y.byte() + 1).float()[:, None]), y),
        ),
        (
            lambda n, x, y: ce(
                n.a(x)[..., None].expand(16, 3, 9),
                F.interpolate(MASKS, 9, mode="linear")[:, 0].long(),
            ),
            lambda n, x, y: ce(
                n.a(x)[..., None].expand(16, 3, 9), F.interpolate(MASKS, 9)[:, 0].long()
            ),
        ),
    ],
    "rows-mispaired": [
        (
            lambda n, x, y: ce(n.a(x).repeat(2, 1), y.repeat_interleave(2)),
            lambda n, x, y: ce(n.a(x).repeat(2, 1), y.repeat(2)),
        ),
        (lambda *g: sorted_rows(*g, False), lambda *g: sorted_rows(*g, True)),
        (lambda *g: distil(*g, TEACHER.roll(1, 1)), lambda *g: distil(*g, TEACHER)),
    ],
    "loss-broadcast": [
        (
            lambda n, x, y: torch.where(y > 0, n.v(x), -n.v(x)).exp().mean(),
            lambda n, x, y: ((y[:, None] == y) * n.v(x)).exp().mean(),
        )
    ],
}


@pytest.mark.parametrize(
    ("rule", "faulty", "sound"),
    [
        pytest.param(rule, *pair, id=f"{rule}-{n}")
        for rule, pairs in PAIRS.items()
        for n, pair in enumerate(pairs)
    ],
)
def test_a_slip_is_named_with_its_line_and_its_look_alike_is_not(rule, faulty, sound):
    assert found(faulty) == [rule]
    assert found(sound) == []


class Players(Classifier):
    """Two optimizers that take turns."""

    def __init__(self, second_loss, clears_first=True):
        super().__init__(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)))
        self.automatic_optimization = False
        self.second_loss, self.clears_first = second_loss, clears_first

    def training_step(self, batch, batch_idx):
        for optimizer, loss in zip(self.optimizers(), (ce, self.second_loss), strict=True):
            if self.clears_first:
                optimizer.zero_grad()
            self.manual_backward(loss(self(batch[0]), batch[1]))
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.1) for layer in self.net]


def test_the_second_optimizers_part_of_a_step_is_read_too():
    model = Players(lambda logits, y: focal(ce(logits, y)))

    assert [f.rule for f in alarms(fit(model, None, [nnd.LossCheck()], max_steps=2))] == [
        "weights-after-mean"
    ]


@pytest.mark.parametrize("clears_first", [False, True])
def test_a_player_that_steps_on_the_others_gradient(clears_first):
    trainer = fit(Players(ce, clears_first), None, [nnd.OptimizerCheck()], max_steps=10)

    assert [f.rule for f in alarms(trainer)] == ["borrowed-gradient"] * (not clears_first)


@pytest.mark.parametrize(
    ("order", "said"),
    [
        ("zbcs", None),
        ("zmbs", None),
        ("zbcszbcszbcs", None),
        ("zcbs", "before backward or after the step"),
        ("zbsc", "before backward or after the step"),
        ("zbes", "used up"),
        ("zbcbcs", "after each backward"),
    ],
)
def test_the_moment_of_clipping(order, said):
    class ByHand(Classifier):
        def training_step(self, batch, batch_idx):
            actions = {
                "z": self.optimizers().zero_grad,
                "b": lambda: self.manual_backward(ce(self(batch[0]), batch[1])),
                "c": lambda: nn.utils.clip_grad_norm_(self.parameters(), 0.1),
                "m": lambda: nn.utils.clip_grad_norm_(self.parameters(), torch.inf),
                "e": lambda: nn.utils.clip_grad_norm_([], 0.1),
                "s": self.optimizers().step,
            }
            for letter in order:
                actions[letter]()

    model = ByHand()
    model.automatic_optimization = False

    found = alarms(fit(model, loader(), [nnd.OptimizerCheck()], max_steps=5))

    assert [(f.rule, said in f.message) for f in found] == [("clipping-moment", True)] * bool(said)


@pytest.mark.parametrize(
    ("exempts", "decay", "severities"),
    [("bias", 5.0, ["warning"]), ("bias", 1e-4, ["info"]), ("vector", 5.0, []), ("none", 5.0, [])],
)
def test_an_exemption_from_decay_that_misses_the_gains(exempts, decay, severities):
    class Grouped(Classifier):
        def configure_optimizers(self):
            def is_exempt(name, p):
                return {"bias": "bias" in name, "vector": p.ndim < 2}.get(exempts, False)

            groups = [
                {"params": [p], "weight_decay": 0 if is_exempt(name, p) else decay}
                for name, p in self.named_parameters()
            ]
            return torch.optim.AdamW(groups, 0.01)

    model = Grouped(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 3)))

    found = nnd.findings(fit(model, None, [nnd.OptimizerCheck()], max_steps=2))

    assert [(f.where, f.severity) for f in found] == [("net.0.weight", s) for s in severities]


@pytest.mark.parametrize("by_row", [True, False])
def test_a_table_of_positions_whose_length_is_a_multiple_of_the_batch_size(by_row):
    def step(net, x, y):
        positions = net.table[: len(x)] if by_row else net.table[:8, 0]
        return ce(net.a((x[:, :, None] * x[:, None] + positions).tanh().mean(1)), y)

    model = Stepping(step)
    model.net.register_buffer("table", torch.randn(512, 1, 8))

    trainer = fit(model, None, [nnd.LossCheck(), nnd.ModelCheck()], max_steps=1)

    assert [finding.rule for finding in alarms(trainer)] == ["rows-mispaired"] * by_row
