"""Every callback, alone and together, through each way that a fit can go."""

import copy
import pickle

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from tests.support import (
    Classifier,
    assert_identical,
    blobs,
    fit,
    loader,
    make_trainer,
    mlp,
    random_state,
    rules,
    scalars,
    script,
    training_state,
    whole_summary,
)

KINDS = [*map(type, nnd.default_callbacks()), nnd.GradSpikeGuard]
SUITES = {
    **{kind.__name__: lambda kind=kind: [kind()] for kind in KINDS},
    "together": lambda: [*nnd.default_callbacks(), nnd.GradSpikeGuard()],
    "reversed": lambda: [nnd.GradSpikeGuard(), *reversed(nnd.default_callbacks(every_n_steps=1))],
}


# Alone, the others are left to `make test-all`.
QUICK = ("together", "reversed", "NonFiniteGuard", "OverfitBatchSanity")


@pytest.fixture(
    params=[pytest.param(s, marks=[pytest.mark.slow] * (s not in QUICK)) for s in SUITES]
)
def suite(request):
    return SUITES[request.param]


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch, batch_idx))
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.net[:2], self.net[2:])]


class RawOptimizer(Classifier):
    """Lightning's hook never fires for this one."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


class SometimesNone(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 0 else super().training_step(batch, batch_idx)


class EndsEpochEarly(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 5 else None


class FrozenEncoder(Classifier):
    """In eval mode a transformer layer takes a fused path, unless something is watching."""

    def __init__(self):
        super().__init__()
        self.encoder = (
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
        )

    def forward(self, x):
        return self.net(self.encoder(x.view(-1, 2, 4)).flatten(1))


def lbfgs():
    return Classifier(mlp(dropout=0.0), lambda p, lr: torch.optim.LBFGS(p, 0.1, max_iter=3)), None


def sparse():
    x, y = blobs()
    torch.manual_seed(0)
    net = nn.Sequential(nn.EmbeddingBag(50, 8, sparse=True), nn.Linear(8, 3))
    return Classifier(net, torch.optim.SGD, 0.5), loader((x > 0) + 2 * torch.arange(8), y)


def tied():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    net[2].weight = net[0].weight
    return Classifier(net), None


def lazy():
    return Classifier(
        nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))
    ), None


def none_batches():
    batches = [None if index % 4 == 1 else batch for index, batch in enumerate(loader())]
    return Classifier(), DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def scripted():
    return Classifier(nn.Sequential(script(mlp(dropout=0.0)))), None


RUNS = {
    "plain": lambda: (Classifier(), loader(shuffle=True)),
    "two-optimizers": lambda: (TwoOptimizers(), None),
    "raw-optimizer": lambda: (RawOptimizer(), None),
    "returns-none": lambda: (SometimesNone(), None),
    "ends-epoch-early": lambda: (EndsEpochEarly(), None),
    "frozen-encoder": lambda: (FrozenEncoder(), None),
    **{build.__name__: build for build in (lbfgs, sparse, tied, lazy, none_batches, scripted)},
}


def outcome(build, callbacks, **options):
    trainer = fit(*build(), callbacks, **options)
    return trainer, [training_state(trainer), random_state()]


def assert_no_hooks(trainer):
    assert not _get_current_function_mode_stack()
    assert not module_hooks._global_forward_hooks
    assert not module_hooks._global_forward_pre_hooks
    assert "optimizer_step" not in vars(trainer.precision_plugin)
    for module in trainer.lightning_module.modules():
        assert not module._forward_hooks
        assert not module._forward_pre_hooks
    assert not any(p._backward_hooks for p in trainer.lightning_module.parameters())


@pytest.mark.parametrize("run", RUNS)
def test_watching_changes_nothing_and_stays_silent(suite, run):
    # TorchScript's own optimiser changes the rounding after a few calls.
    with torch.jit.optimized_execution(False):
        _, expected = outcome(RUNS[run], [], max_epochs=1)
        trainer, found = outcome(RUNS[run], suite(), max_epochs=1)

    assert_identical(found, expected)
    assert rules(trainer) == []
    assert_no_hooks(trainer)


def test_steps_of_a_raw_optimizer_are_measured_and_guarded():
    x, y = blobs()
    x[40] = torch.nan

    trainer = fit(
        RawOptimizer(), loader(x, y), nnd.default_callbacks(), logger=TensorBoardLogger("logs")
    )

    assert rules(trainer) == ["non-finite"]
    assert all(tensor.isfinite().all() for tensor in trainer.lightning_module.state_dict().values())
    assert scalars("logs")["nndebug/grad_norm_count"] == [(31, 32)]
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks


def test_several_loggers_get_the_same_scalars(suite):
    loggers = [TensorBoardLogger("first"), CSVLogger("csv"), TensorBoardLogger("second")]

    fit(Classifier(), None, suite(), logger=loggers, log_every_n_steps=8)

    logged = scalars("first")
    assert logged == scalars("second")
    with open(f"{loggers[1].log_dir}/metrics.csv") as file:
        header = set(file.readline().strip().split(","))
    assert {tag for tag in logged if tag.startswith("nndebug/")} <= header


@pytest.mark.parametrize("where", ["forward", "backward", "validation"])
def test_an_exception_passes_through_and_leaves_no_hook(suite, where):
    def fail(*args):
        raise KeyError("the user's own")

    class Failing(Classifier):
        def forward(self, x):
            if self.global_step == 3 and where == "forward":
                fail()
            output = self.net(x)
            if self.global_step == 3 and where == "backward":
                output.register_hook(fail)
            return output

        def validation_step(self, batch, batch_idx):
            fail()

    trainer = make_trainer(suite(), num_sanity_val_steps=0)

    with pytest.raises(KeyError, match="the user's own"):
        trainer.fit(Failing(), loader(), loader(*blobs(32, seed=1)))

    assert_no_hooks(trainer)
    assert rules(trainer) == []


def test_a_second_fit_starts_afresh(suite):
    callbacks = suite()
    broken = Classifier(nn.Sequential(mlp(), nn.Softmax(1)), lr=0.0)
    for callback in callbacks:
        callback.on_failure = "warn"
    fit(broken, None, callbacks)
    _, expected = outcome(RUNS["plain"], [])

    trainer, found = outcome(RUNS["plain"], callbacks)

    assert_identical(found, expected)
    assert rules(trainer) == []


def test_the_same_trainer_can_go_on_and_validate(suite):
    class Validated(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    states = []
    for callbacks in ([], suite()):
        model, val = Validated(), loader(*blobs(32, seed=1))
        trainer = fit(model, None, callbacks, val, max_epochs=1)
        trainer.validate(model, val, verbose=False)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, loader(), val)
        states.append(training_state(trainer))

    assert_identical(*states)
    assert (trainer.global_step, rules(trainer)) == (32, [])


def test_a_resumed_fit_ends_like_an_unbroken_one(suite, recwarn):
    def build():
        return Classifier(mlp(dropout=0.0)), None

    _, (expected, _) = outcome(build, [])
    fit(*build(), suite(), max_epochs=1).save_checkpoint("saved.ckpt")
    assert (
        torch.load("saved.ckpt", weights_only=True)["callbacks"]["lightning_nndebug"]["version"]
        == 1
    )

    trainer, (found, _) = outcome(build, suite(), ckpt_path="saved.ckpt")

    assert_identical(found, expected)
    assert rules(trainer) == []
    assert not [warning for warning in recwarn if "callbacks" in str(warning.message)]


def test_callbacks_can_be_pickled_and_copied_after_a_fit(suite):
    callbacks = suite()
    fit(Classifier(), None, callbacks, max_steps=2)

    for twins in (pickle.loads(pickle.dumps(callbacks)), copy.deepcopy(callbacks)):
        assert rules(fit(Classifier(), None, twins, max_steps=2)) == []


@pytest.mark.parametrize(
    "options",
    [{"fast_dev_run": True}, {"barebones": True}, {"overfit_batches": 1}, {"log_every_n_steps": 0}],
)
def test_special_trainer_modes(options):
    if "barebones" in options:
        options = {
            **options,
            **dict.fromkeys(
                ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
            ),
        }
    elif "log_every_n_steps" in options:
        options = {**options, "logger": TensorBoardLogger("logs")}
    _, expected = outcome(RUNS["plain"], [], **options)

    trainer, found = outcome(RUNS["plain"], nnd.default_callbacks(), **options)

    assert_identical(found, expected)
    assert rules(trainer) == []


def test_a_resume_in_mid_epoch_keeps_the_epochs_totals_and_skips_the_preflight():
    saver = ModelCheckpoint("saved", "step", every_n_train_steps=10)
    options = {"max_epochs": 1, "enable_checkpointing": True}
    fit(Classifier(), None, [*nnd.default_callbacks(), saver], **options)

    trainer = fit(
        Classifier(),
        None,
        nnd.default_callbacks(),
        ckpt_path=saver.best_model_path,
        logger=TensorBoardLogger("logs"),
        max_epochs=1,
    )

    logged = scalars("logs")
    assert logged["nndebug_epoch/grad_norm_count"] == [(15, 16)]
    assert logged["nndebug/grad_norm_count"] == [(15, 6)]
    assert "a resumed fit skips the pre-flight" in whole_summary(trainer)


def test_state_from_a_newer_release_is_refused_by_name():
    fit(Classifier(), None, [nnd.GradNormAggregator()], max_epochs=1).save_checkpoint("saved.ckpt")
    checkpoint = torch.load("saved.ckpt", weights_only=True)
    checkpoint["callbacks"]["lightning_nndebug"]["version"] = 99
    torch.save(checkpoint, "saved.ckpt")

    with pytest.raises(nnd.NNDebugError, match="version 99"):
        fit(Classifier(), None, [nnd.GradNormAggregator()], ckpt_path="saved.ckpt")


def test_the_learning_rate_finder_does_not_confuse_the_checks():
    finder = L.pytorch.callbacks.LearningRateFinder(num_training_steps=30, max_lr=0.1)

    trainer = fit(
        Classifier(), None, [*nnd.default_callbacks(), finder], logger=TensorBoardLogger("logs")
    )

    logged = sum(count for _, count in scalars("logs")["nndebug/grad_norm_count"])
    assert logged == trainer.global_step > 0
    assert rules(trainer) == []


def test_a_copy_that_a_sampled_step_makes_holds_no_hook_of_ours():
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            copies.append(copy.deepcopy(self.net))
            return super().training_step(batch, batch_idx)

    copies = []
    fit(Model(), callbacks=nnd.default_callbacks(preflight=False), max_steps=16)

    assert len(copies) == 16
    assert not any(module._forward_hooks for net in copies for module in net.modules())


@pytest.mark.parametrize("strategy", ["auto", "ddp_spawn"])
def test_findings_are_refused_if_nothing_was_checked(strategy, monkeypatch):
    bare = fit(Classifier(), max_steps=1) if strategy == "auto" else make_trainer(strategy=strategy)
    monkeypatch.setenv("NNDEBUG", "1")

    with pytest.raises(ValueError, match="nothing was checked"):
        nnd.findings(bare)
    assert nnd.findings(make_trainer(strategy=strategy)) == []
