import random
from dataclasses import dataclass
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset, random_split

import lightning_nndebug as nnd
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from tests.support import (
    Classifier,
    assert_identical,
    blobs,
    loader,
    make_trainer,
    random_state,
    training_state,
)

TOOLS = [
    nnd.examine,
    partial(nnd.sweep_learning_rate, rates=[1e-4, 1e-3, 1e-2], steps=3),
    nnd.check_gradients,
    partial(nnd.compare_precision, precision="bf16-mixed", steps=3),
]


class Augmented(Dataset):
    """Draws from the three global streams and from a generator of its own."""

    def __init__(self):
        self.x, self.y = blobs(64)
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.rng.random()
        return self.x[index] + 0.1 * (torch.randn(8) + noise), self.y[index]


class Rotating(Sampler):
    """Shuffles its order in place and counts its epochs."""

    def __init__(self):
        self.order, self.epoch = list(range(64)), 0

    def __len__(self):
        return 64

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        return iter(self.order)


class SplitOnce(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.train, self.generator = None, torch.Generator().manual_seed(1)

    def setup(self, stage):
        if self.train is None:
            self.train, _ = random_split(Augmented(), [48, 16])

    def train_dataloader(self):
        return DataLoader(self.train, 16, shuffle=True, generator=self.generator)

    def on_exception(self, exception):
        raise AssertionError("The datamodule was told of a failure.")


def shuffled(**options):
    generator = torch.Generator().manual_seed(1)
    return DataLoader(Augmented(), 16, shuffle=True, generator=generator, **options)


def out_of_reach():
    data = shuffled()

    class Closure(L.LightningDataModule):
        def train_dataloader(self):
            return data

    return None, Closure()


@pytest.mark.parametrize(
    "make_data",
    [
        pytest.param(lambda: (shuffled(), None), id="own-generator"),
        pytest.param(
            lambda: (shuffled(num_workers=1, persistent_workers=True), None), id="workers"
        ),
        pytest.param(lambda: (DataLoader(Augmented(), 16, sampler=Rotating()), None), id="sampler"),
        pytest.param(lambda: (None, SplitOnce()), id="datamodule"),
        out_of_reach,
    ],
)
def test_a_later_fit_is_bit_identical(make_data):
    def outcome(tools):
        model, (data, datamodule) = Classifier(), make_data()
        L.seed_everything(0, verbose=False)
        for tool in tools:
            tool(model, data, datamodule)
        trainer = make_trainer()
        trainer.fit(model, data, datamodule=datamodule)
        return training_state(trainer), random_state()

    assert_identical(outcome(TOOLS), outcome([]))


def test_gradients_modes_and_global_flags_stay():
    model = Classifier().eval()
    model(blobs()[0]).sum().backward()
    gradients = [p.grad.clone() for p in model.parameters()]

    for tool in TOOLS:
        tool(model, loader(), deterministic=True)

    assert_identical([p.grad for p in model.parameters()], gradients)
    assert not any(module.training for module in model.modules())
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.get_default_dtype() is torch.float32


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class OnPairs(Classifier):
    def training_step(self, batch, batch_idx):
        return {"loss": F.cross_entropy(self.net(batch.x), batch.y)}


class Accumulating(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx) / 3)
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Pretrained(Classifier):
    def training_step(self, batch, batch_idx):
        return self.net(**batch).loss


def on_dataclasses():
    return OnPairs(), DataLoader([Pair(*blobs(16))], batch_size=None, collate_fn=lambda b: b)


def lazy():
    return Classifier(nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(3))), loader()


def compiled():
    return torch.compile(Classifier(), backend="eager"), loader()


def llama():
    """Its norms, its rotary embedding and its loss all ask for float32."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, pad_token_id=0, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (8, 6))]
    return Pretrained(net), DataLoader(rows, 4)


@pytest.mark.parametrize(
    "build", [on_dataclasses, lambda: (Accumulating(), loader()), lazy, compiled, llama]
)
def test_every_tool_passes_a_healthy_model(build):
    examination, sweep, gradients, precision = (tool(*build()) for tool in TOOLS)

    assert examination.problems == []
    assert all(parameter.change > 0 for parameter in examination.parameters)
    assert sweep.suggestion is not None
    assert gradients.passed, str(gradients)
    assert precision.passed, str(precision)


def test_the_settings_of_a_real_fit_start_no_process_and_write_nothing(tmp_path):
    settings = {
        "devices": 2,
        "strategy": "ddp",
        "logger": True,
        "callbacks": [L.pytorch.callbacks.ModelCheckpoint()],
        "max_steps": 500,
    }

    seen = on_first_batch(
        lambda fit, batch: (fit.trainer.world_size, fit.trainer.estimated_stepping_batches),
        Classifier(),
        loader(),
        **settings,
    )

    assert seen == (1, 500)
    assert list(tmp_path.iterdir()) == []


def test_an_interrupt_reaches_the_caller():
    def interrupted(fit, batch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        on_first_batch(interrupted, Classifier(), loader())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (nn.Linear(8, 3), loader()), TypeError, "LightningModule, got Linear"),
        (lambda: (Classifier(), iter(loader())), TypeError, "would lose a batch"),
        (lambda: (Classifier(), DataLoader(TensorDataset(torch.ones(0)))), ValueError, "no batch"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        nnd.examine(*arguments())


def test_a_fine_tuning_callback_freezes_the_copy_only():
    class HeadFirst(L.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            pass

    model = Classifier()

    result = nnd.examine(model, loader(), callbacks=[HeadFirst()])

    assert not result.parameters[0].trainable
    assert model.net[0].weight.requires_grad
