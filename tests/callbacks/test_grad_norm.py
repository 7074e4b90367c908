from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.names import optimizer_prefix
from tests.support import Classifier, blobs, fit, loader, mlp, rules, scalars


class Reference(L.Callback):
    """The float64 norm of each window, taken straight after its last backward."""

    def __init__(self):
        self.norms, self.rates, self.per_tensor = [], [], []

    def on_after_backward(self, trainer, module):
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = scaler.get_scale() if scaler else 1.0
        self.latest = {
            name: p.grad.to_dense().double().norm().item() / scale
            for name, p in module.named_parameters()
            if p.grad is not None
        }

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.per_tensor.append(self.latest)
        self.norms.append(sum(norm**2 for norm in self.latest.values()) ** 0.5)
        self.rates.append(optimizer.param_groups[0]["lr"])


def run(model, data=None, callback=None, **options):
    reference = Reference()
    callbacks = [callback or nnd.GradNormAggregator(), reference]
    trainer = fit(model, data, callbacks, logger=TensorBoardLogger("logs"), **options)
    return trainer, reference, scalars("logs")


def values(logged, tag):
    return [value for _, value in logged[tag]]


def fp16(scale=256.0):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


@pytest.mark.parametrize("setting", ["plain", "clipped", "fp16", "fp16-clipped", "fp16-fused"])
def test_370_samples_in_windows_of_8_log_47_true_norms(setting):
    model = Classifier(mlp(norm=False), partial(torch.optim.AdamW, fused="fused" in setting))

    trainer, reference, logged = run(
        model,
        loader(*blobs(370), batch_size=1),
        max_epochs=1,
        accumulate_grad_batches=8,
        log_every_n_steps=10,
        gradient_clip_val=0.01 if "clipped" in setting else None,
        plugins=fp16() if "fp16" in setting else None,
    )

    windows = [reference.norms[start : start + 10] for start in range(0, 47, 10)]
    assert logged["nndebug/grad_norm_count"] == [(9, 10), (19, 10), (29, 10), (39, 10), (46, 7)]
    for name, reduce in [
        ("max", max),
        ("mean", lambda w: sum(w) / len(w)),
        ("last", lambda w: w[-1]),
    ]:
        expected = [reduce(window) for window in windows]
        assert values(logged, f"nndebug/grad_norm_{name}") == pytest.approx(expected, rel=1e-5)
        whole = values(logged, f"nndebug_epoch/grad_norm_{name}")
        assert whole == pytest.approx([reduce(reference.norms)], rel=1e-5)
    assert values(logged, "nndebug_epoch/grad_norm_count") == [47]
    assert rules(trainer) == []


def test_scalars_share_the_x_axis_of_the_users_loss():
    *_, logged = run(Classifier(), accumulate_grad_batches=2, log_every_n_steps=4)

    steps = [step for step, _ in logged["nndebug/grad_norm_max"]]
    assert steps == [step for step, _ in logged["loss"]] == [3, 7, 11, 15]


def test_clipping_rate_and_per_tensor_norms_are_those_really_used():
    class Scheduled(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
            return [optimizer], [{"scheduler": decay, "interval": "step"}]

    _, reference, logged = run(
        Scheduled(), max_epochs=1, log_every_n_steps=8, gradient_clip_val=1.0
    )

    shares = [sum(norm > 1 for norm in reference.norms[i : i + 8]) / 8 for i in (0, 8)]
    assert 0 < sum(shares) < 2
    assert values(logged, "nndebug/clipped_share") == shares
    clipped = [min(reference.norms[step], 1.0) for step in (7, 15)]
    assert values(logged, "nndebug/grad_norm_clipped") == pytest.approx(clipped)
    assert values(logged, "nndebug/learning_rate") == pytest.approx(reference.rates[7::8])
    for step, norm in logged["nndebug_grad_norm/net.0.weight"]:
        assert norm == pytest.approx(reference.per_tensor[step]["net.0.weight"], rel=1e-5)


def test_the_norm_after_clipping_by_value_is_measured():
    class After(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            self.norm = torch.cat([p.grad.flatten() for p in module.parameters()]).norm().item()

    after = After()
    options = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value", "max_steps": 4}
    fit(
        Classifier(),
        None,
        [nnd.GradNormAggregator(), after],
        logger=TensorBoardLogger("logs"),
        **options,
    )

    assert scalars("logs")["nndebug/grad_norm_clipped"][-1] == (3, pytest.approx(after.norm))


def test_an_overflow_under_the_scaler_is_counted_but_does_not_spoil_the_window():
    _, reference, logged = run(
        Classifier(), plugins=fp16(2.0**22), max_epochs=1, log_every_n_steps=16
    )

    finite = [norm for norm in reference.norms if norm < float("inf")]
    assert 0 < len(finite) < 16
    assert values(logged, "nndebug/grad_norm_count") == [16]
    assert values(logged, "nndebug/grad_norm_mean") == pytest.approx([sum(finite) / len(finite)])
    assert values(logged, "nndebug/loss_scale") == [2.0**22 / 2 ** (16 - len(finite))]


@pytest.mark.parametrize("factor", [1e-24, 1e20])
def test_gradients_outside_the_range_of_float32_squares_are_neither_zero_nor_infinite(factor):
    class Scaled(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * factor

    model = Scaled(optimizer=torch.optim.SGD, lr=1e-30)
    _, reference, logged = run(model, max_steps=3, log_every_n_steps=1)

    assert values(logged, "nndebug/grad_norm_last") == pytest.approx(
        reference.norms, rel=1e-4, abs=0
    )


@pytest.mark.parametrize("kind", ["sparse", "float64", "bfloat16", "long", "channels-last"])
def test_unusual_gradients_have_their_true_norm(kind):
    x, y = blobs(64)
    net, precision = mlp(), {"float64": "64-true", "bfloat16": "bf16-true"}.get(kind, "32-true")
    if kind == "sparse":  # Repeated indices leave the gradient uncoalesced.
        x, net = (x > 0).long(), nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 3))
    elif kind == "long":
        net = nn.Sequential(nn.Linear(8, 2001), nn.Linear(2001, 2001), nn.Linear(2001, 3))
    elif kind == "channels-last":
        x = x.view(-1, 2, 2, 2)
        net = nn.Sequential(
            nn.Conv2d(2, 300, 1), nn.Conv2d(300, 300, 2), nn.Flatten(), nn.Linear(300, 3)
        )
        net = net.to(memory_format=torch.channels_last)

    model = Classifier(net, torch.optim.SGD)
    _, reference, logged = run(
        model, loader(x, y), max_steps=2, log_every_n_steps=1, precision=precision
    )

    assert values(logged, "nndebug/grad_norm_last") == pytest.approx(reference.norms, rel=1e-5)


def test_each_optimizer_has_its_own_norm_on_the_batch_axis():
    class Two(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.norms = [], []

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer, norms in zip(self.optimizers(), self.norms, strict=True):
                held = optimizer.param_groups[0]["params"]
                norms.append(torch.cat([p.grad.flatten() for p in held]).norm().item())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.net[:2], self.net[2:])]

    model = Two()
    fit(
        model,
        None,
        [nnd.GradNormAggregator()],
        logger=TensorBoardLogger("logs"),
        log_every_n_steps=8,
    )

    logged = scalars("logs")
    for prefix, norms in zip(("nndebug", "nndebug_optimizer1"), model.norms, strict=True):
        expected = [(step, pytest.approx(norms[step], rel=1e-5)) for step, _ in logged["loss"]]
        assert logged[f"{prefix}/grad_norm_last"] == expected


def test_every_logger_gets_the_scalars():
    csv = CSVLogger("csv")
    fit(
        Classifier(),
        None,
        [nnd.GradNormAggregator()],
        logger=[csv, TensorBoardLogger("logs", prefix="run")],
    )

    with open(f"{csv.log_dir}/metrics.csv") as file:
        header, *rows = (line.strip().split(",") for line in file)
    column = header.index("nndebug/grad_norm_max")
    from_csv = [float(row[column]) for row in rows if row[column]]
    assert from_csv == pytest.approx(values(scalars("logs"), "run-nndebug/grad_norm_max"))
    assert len(from_csv) == 1


def test_a_short_last_window_is_no_vanishing_gradient():
    """Every epoch ends on one sample out of a window of 64, and every step is sampled."""
    data = loader(*blobs(65), batch_size=1)
    callback = nnd.GradNormAggregator(nnd.Thresholds(min_gradient=2e-3), every_n_steps=1)

    trainer, _, logged = run(
        Classifier(mlp(norm=False), lr=1e-9),
        data,
        callback,
        accumulate_grad_batches=64,
        max_epochs=17,
        log_every_n_steps=2,
    )

    assert (
        max(values(logged, "nndebug/grad_norm_last"))
        < min(values(logged, "nndebug/grad_norm_max")) / 2
    )
    assert rules(trainer) == []


def test_ordinary_steps_give_true_norms_for_short_and_very_long_tensors():
    net = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))

    _, reference, logged = run(Classifier(net, lr=1e-4), max_steps=40, log_every_n_steps=1)

    assert values(logged, "nndebug/grad_norm_last") == pytest.approx(reference.norms, rel=1e-5)


@pytest.mark.parametrize("at", [12, 14], ids=["ordinary", "sampled"])
def test_a_gradient_that_turns_sparse_keeps_its_true_norm(at):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + self.net.weight.square().mean() if self.global_step < at else loss

    model = Model(nn.EmbeddingBag(20, 3, sparse=True), torch.optim.SGD)
    data = loader(torch.randint(20, (512, 4)), torch.randint(3, (512,)))

    _, reference, logged = run(model, data, max_steps=16, log_every_n_steps=1)

    assert values(logged, "nndebug/grad_norm_last") == pytest.approx(reference.norms, rel=1e-5)


class ClipsByHand(Classifier):
    """Two optimizers on one loss, accumulated over two batches. Takes its own norms."""

    def __init__(self, clip):
        super().__init__(mlp(norm=False))
        self.automatic_optimization, self.clip, self.norms = False, clip, [[], []]

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx) / 2)
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        for optimizer, norms in zip(self.optimizers(), self.norms, strict=True):
            if batch_idx % 2:
                parameters = optimizer.param_groups[0]["params"]
                norm = torch.cat([p.grad.double().flatten() for p in parameters]).norm().item()
                norms.append(norm / (scaler.get_scale() if scaler else 1))
                self.clip(self, optimizer, parameters)
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net[0], self.net[-1])]


CLIPS = {
    "lightning": lambda module, optimizer, _: module.clip_gradients(optimizer, 0.01, "norm"),
    "torch": lambda module, _, parameters: nn.utils.clip_grad_norm_(parameters, 0.01),
    "value": lambda module, _, parameters: nn.utils.clip_grad_value_(parameters, 0.001),
}


@pytest.mark.parametrize(
    ("clip", "is_guarded", "scales"),
    [("lightning", True, False), ("torch", False, False), ("value", True, True)],
)
def test_the_norm_is_that_before_clipping_by_hand(clip, is_guarded, scales):
    model = ClipsByHand(CLIPS[clip])
    callbacks = [nnd.GradNormAggregator(), *[nnd.NonFiniteGuard()] * is_guarded]
    options = {"logger": TensorBoardLogger("logs"), "plugins": fp16() if scales else None}

    fit(model, None, callbacks, log_every_n_steps=1, **options)

    for index, expected in enumerate(model.norms):
        logged = values(scalars("logs"), f"{optimizer_prefix(index)}/grad_norm_last")
        assert min(expected) > 0.02
        assert logged == pytest.approx(expected, rel=1e-5)


def test_gradients_that_are_put_together_by_hand_are_measured_as_they_are_applied():
    class Surgery(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            parts = []
            for rows in slice(8), slice(8, None):
                self.zero_grad()
                self.manual_backward(super().training_step([c[rows] for c in batch], batch_idx))
                parts.append([p.grad for p in self.parameters()])
            for parameter, first, second in zip(self.parameters(), *parts, strict=True):
                parameter.grad = first + second
            norms.append(torch.cat([p.grad.flatten() for p in self.parameters()]).norm().item())
            self.optimizers().step()

    norms = []

    *_, logged = run(Surgery(), max_epochs=1, log_every_n_steps=1)

    assert values(logged, "nndebug/grad_norm_last") == pytest.approx(norms, rel=1e-5)


def test_a_loss_scaler_of_the_modules_own_does_not_enter_the_norm():
    class Scaling(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(scaler.scale(super().training_step(batch, batch_idx)))
            scaler.step(optimizer)
            scaler.update()
            norms.append(torch.cat([p.grad.flatten() for p in self.parameters()]).norm().item())

    norms, scaler = [], torch.amp.GradScaler("cpu")

    *_, logged = run(Scaling(), max_epochs=1, log_every_n_steps=1)

    assert values(logged, "nndebug/grad_norm_last") == pytest.approx(norms, rel=1e-5)
