"""Loaders that repeat a batch by mistake, and runs that see the same rows on purpose."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    StackDataset,
    WeightedRandomSampler,
)

from scorecard.architectures import GraphNet
from scorecard.data import SampleStream, bandit, chain, communities, digits, loaders
from scorecard.losses import action_value
from scorecard.modules import Classifier, LanguageModel, Task
from scorecard.networks import CausalTransformer, convnet, mlp
from scorecard.registry import case, make_run


@case("repeated-batch", None, "https://github.com/TorchDSP/torchsig/pull/361", essential=True)
def workers_share_one_seed(mended=False):
    """Four loader workers draw from equal generators, so every batch arrives four times."""
    x, y = digits()
    stream = SampleStream(x[:1500], y[:1500], stride=1 if mended else 0)
    data = DataLoader(stream, 8, num_workers=4), loaders(x, y)[1]
    return make_run(Classifier(mlp(64, 48, 10), lr=1e-2), data, 160, val_check_interval=40)


@case("repeated-batch", also_fair=("overfitting",))
def generator_reseeded_for_each_batch(mended=False):
    """The function that draws a batch seeds its own generator, so it always draws the same."""

    class Replay(IterableDataset):
        def __iter__(self):
            for step in range(200):
                rng = torch.Generator().manual_seed(step if mended else 42)
                rows = torch.randint(2000, (32,), generator=rng)
                yield tuple(column[rows] for column in play)

    play = bandit()
    data = DataLoader(Replay(), batch_size=None), loaders(*play)[1]
    return make_run(Task(mlp(6, 48, 4), action_value, lr=1e-2), data, val_check_interval=50)


@case("repeated-batch", also_fair=("overfitting",))
def iterator_rebuilt_for_every_batch(mended=False):
    """A wrapper that cycles over a loader calls next(iter(...)), and so never leaves the start."""

    class Cycle(IterableDataset):
        def __iter__(self):
            while True:
                yield from inner if mended else [next(iter(inner))]

    tokens = chain(length=8)
    inner = DataLoader(StackDataset(input_ids=tokens[:1600]), 16)
    data = DataLoader(Cycle(), batch_size=None), loaders(input_ids=tokens)[1]
    return make_run(LanguageModel(CausalTransformer()), data, 150, val_check_interval=50)


@case("repeated-batch", also_fair=("overfitting",))
def offset_never_advances(mended=False):
    """A data set of ready-made batches divides the index by the batch size to find its offset."""

    class Batches(Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            start = index * 48 if mended else index // 48
            return x[start : start + 48], y[start : start + 48]

    x, y = digits(1, 8, 8)
    data = DataLoader(Batches(), batch_size=None), loaders(x, y)[1]
    return make_run(Classifier(convnet()), data, 150)


@case()
def every_item_is_the_whole_data_set():
    """Full-batch descent: the data set has one item per step, and each is all of the rows."""
    x, y = digits()
    train = DataLoader([(x[:1000], y[:1000])] * 30, batch_size=None)
    return make_run(Classifier(mlp(64, 32, 10), lr=1e-2), (train, loaders(x, y)[1]), 60)


@case("repeated-batch", also_fair=("overfitting",))
def debugging_batch_left_in_the_data_hook(mended):
    """A hook that replays the first batch, added to test memorisation, was never removed."""

    class Model(Classifier):
        kept = None

        def on_before_batch_transfer(self, batch, dataloader_idx):
            if mended or not self.trainer.training:
                return batch
            self.kept = self.kept or batch
            return self.kept

    return make_run(Model(convnet()), loaders(*digits(1, 8, 8)), 120)


@case()
def full_batch_graph_training():
    """Every step sees the same whole graph, as does validation; only the chosen nodes differ."""

    def loss(net, batch):
        logits = net(batch["x"], batch["adjacency"])
        return F.cross_entropy(logits[batch["nodes"]], batch["y"][batch["nodes"]])

    x, adjacency, y = communities()
    graph = {"x": x, "adjacency": adjacency, "y": y}
    chosen = torch.arange(len(x)) < 200
    data = [DataLoader([{**graph, "nodes": nodes}], batch_size=None) for nodes in (chosen, ~chosen)]
    return make_run(Task(GraphNet(), loss, lr=1e-2), data, 60, check_val_every_n_epoch=5)


@case()
def physics_informed_fit():
    """The loss differentiates the network, on one fixed grid that is all the data there is."""

    def loss(net, batch):
        with torch.enable_grad():
            t = batch["t"].clone().requires_grad_()
            u = net(t)
            (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (slope + 2 * u).square().mean() + (net(t.new_zeros(1, 1)) - 1).square().mean()

    def error(net, batch):
        return F.mse_loss(net(batch["t"]), (-2 * batch["t"]).exp())

    grids = torch.linspace(0, 2, 64)[:, None], 2 * torch.rand(64, 1)
    data = [DataLoader([{"t": t}], batch_size=None) for t in grids]
    model = Task(mlp(1, 24, 24, 1, act=nn.Tanh), loss, lr=5e-3, val_loss=error)
    return make_run(model, data, check_val_every_n_epoch=25)


@case("repeated-batch")
def first_rows_drawn_in_a_new_order(mended):
    """A sampler permutes range(batch_size) and not range(len(data)), so only the order changes."""

    class Batches:
        def __init__(self, rows):
            self.rows = rows
            self.generator = torch.Generator().manual_seed(torch.initial_seed())

        def __len__(self):
            return 40

        def __iter__(self):
            for _ in range(len(self)):
                yield torch.randperm(self.rows, generator=self.generator)[:32].tolist()

    train, val = loaders(*digits())
    train = DataLoader(train.dataset, batch_sampler=Batches(len(train.dataset) if mended else 32))
    return make_run(Classifier(mlp(64, 32, 10), lr=1e-2), (train, val), 80)


@case()
def classes_balanced_by_resampling():
    """Rare classes are drawn with replacement, so samples recur though batches do not."""
    x, y = digits(1, 8, 8)
    val = loaders(x, y)[1]
    kept = (torch.arange(len(y)) < 1500) & ((y < 5) | (torch.rand(len(y)) < 0.3))
    x, y = x[kept], y[kept]
    sampler = WeightedRandomSampler(1 / y.bincount()[y], len(y))
    data = DataLoader(StackDataset(x, y), 32, sampler=sampler), val
    return make_run(Classifier(convnet()), data, 120)
