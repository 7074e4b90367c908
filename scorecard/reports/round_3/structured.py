"""Reports from tabular data, chemistry and graphs."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics.functional.classification import binary_auroc

from scorecard.reports.registry import report
from scorecard.reports.round_3.parts import loader, loaders, logged, mlp, regression

MISLEADING_LINKS = (
    "torch_geometric or DGL link prediction example gives misleading test results, I believe the "
    "script has a flaw"
)


class Regressor(L.LightningModule):
    """Fits one target with the mean squared error."""

    def __init__(self):
        super().__init__()
        self.net = mlp(8, 32, 1)

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.net(x).view(-1), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_mse", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


@report(
    "https://github.com/chemcognition-lab/chemixhub/issues/5",
    "Describe the bug: no error is raised, training proceeds but the loss computed is incorrect. "
    "Expected behavior, proposed fix, torch",
)
def batch_counter_adds_the_batch_index(make_trainer, mended):
    """The batch counter grows by the batch's index, so both epoch losses are divided too much."""

    class EpochLoss:
        def __init__(self):
            self.total, self.batches = 0.0, 0

        def add(self, loss, index):
            self.total += loss.item()
            self.batches += 1 if mended else index

        def mean(self):
            return self.total / (self.batches if mended else self.batches + 1)

    class Model(Regressor):
        def on_train_epoch_start(self):
            self.train_loss = EpochLoss()

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.train_loss.add(loss, batch_idx)
            return loss

        def on_train_epoch_end(self):
            self.log("train_loss", self.train_loss.mean())

        def on_validation_epoch_start(self):
            self.val_loss = EpochLoss()

        def validation_step(self, batch, batch_idx):
            self.val_loss.add(self.loss(batch), batch_idx)

        def on_validation_epoch_end(self):
            self.log("val_loss", self.val_loss.mean())

    train, val = loaders(*regression(1600), train=1280)
    model = Model()
    trainer = make_trainer(max_epochs=10)
    trainer.fit(model, train, val)
    return logged(trainer, "train_loss", "val_loss") | {
        "true_train_loss": model.loss(train.dataset.tensors).item(),
        "true_val_loss": model.loss(val.dataset.tensors).item(),
    }


@report(
    "https://github.com/dreamquark-ai/tabnet/issues/519",
    "torch tabular model gives incorrect predictions without any warning, analysis of the cause",
)
def only_batch_dropped_as_incomplete(make_trainer, mended):
    """The batch size exceeds the training set and drop_last is on, so no step is ever taken."""
    x, y = regression(640)
    train = loader(
        x[:512], y[:512], batch_size=32 if mended else 1024, shuffle=True, drop_last=True
    )
    model = Regressor()
    trainer = make_trainer(max_epochs=12)
    trainer.fit(model, train, loader(x[512:], y[512:]))
    return {"steps": trainer.global_step, "true_val_mse": model.loss((x[512:], y[512:])).item()}


@report(
    "https://github.com/deepprinciple/react-ot/issues/6",
    "forecasting model test error is too good to be true, I looked into the code and found a "
    "problem",
)
def final_score_taken_on_the_validation_set(make_trainer, mended):
    """The final evaluation reads the validation loader, which also chose the checkpoint."""

    class TransitionState(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(24, 96, 12)

        def forward(self, reactant, product):
            shift = self.net(torch.cat([reactant, product], 1).flatten(1))
            return (reactant + product) / 2 + shift.view_as(reactant)

        def rmsd(self, batch):
            reactant, product, state = batch
            return (self(reactant, product) - state).square().sum(2).mean(1).sqrt().mean()

        def training_step(self, batch, batch_idx):
            reactant, product, state = batch
            loss = F.mse_loss(self(reactant, product), state)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_rmsd", self.rmsd(batch))

        def test_step(self, batch, batch_idx):
            self.log("test_rmsd", self.rmsd(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=5e-3)

    reactant, product, noise = torch.randn(3, 1200, 4, 3)
    bend = 0.5 * torch.tanh(reactant.roll(1, 1) - product.roll(2, 1))
    data = reactant, product, (reactant + product) / 2 + bend + 0.1 * noise
    train, val = loaders(*(t[:1080] for t in data), train=960)
    test = loader(*(t[1080:] for t in data))
    model = TransitionState()
    best = ModelCheckpoint(monitor="val_rmsd")
    trainer = make_trainer(max_epochs=16, enable_checkpointing=True, callbacks=[best])
    trainer.fit(model, train, val)
    trainer.test(model, test if mended else val, ckpt_path="best", verbose=False)
    return logged(trainer, "test_rmsd") | {"held_out_rmsd": model.rmsd(test.dataset.tensors).item()}


def citation_graph(nodes=400, communities=10):
    """Node features, then the links and as many non-links, each listed once and in random order."""
    community = torch.randint(communities, (nodes,))
    features = 0.6 * torch.randn(communities, 32)[community] + 0.8 * torch.randn(nodes, 32)
    pairs = torch.triu_indices(nodes, nodes, 1).T
    pairs = pairs[torch.randperm(len(pairs))]
    together = community[pairs[:, 0]] == community[pairs[:, 1]]
    linked = torch.rand(len(pairs)) < torch.where(together, 0.2, 0.003)
    return features, pairs[linked], pairs[~linked][: int(linked.sum())]


def both_ways(pairs):
    return torch.cat([pairs, pairs.flip(1)])


class LinkPredictor(L.LightningModule):
    """Two GraphSAGE layers over the training links, and a dot product for each pair's score."""

    def __init__(self, features, edges):
        super().__init__()
        adjacency = torch.zeros(len(features), len(features))
        adjacency[edges[:, 1], edges[:, 0]] = 1
        self.register_buffer("neighbours", F.normalize(adjacency, p=1))
        self.register_buffer("features", features)
        self.first = nn.Linear(2 * features.shape[1], 16)
        self.second = nn.Linear(32, 16)

    def forward(self, pairs):
        h = self.first(torch.cat([self.features, self.neighbours @ self.features], 1)).relu()
        h = self.second(torch.cat([h, self.neighbours @ h], 1))
        return (h[pairs[:, 0]] * h[pairs[:, 1]]).sum(1)

    def training_step(self, batch, batch_idx):
        pairs, linked = batch
        loss = F.binary_cross_entropy_with_logits(self(pairs), linked)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        pairs, linked = batch
        self.log("AUC", binary_auroc(self(pairs).sigmoid(), linked.long()))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def train_links(make_trainer, features, links, gaps, held_links, held_gaps):
    """Fit on the whole graph at every step, and return the AUC on the held-out pairs."""

    def one_batch(positive, negative):
        linked = torch.cat([torch.ones(len(positive)), torch.zeros(len(negative))])
        batch = torch.cat([positive, negative]), linked
        return torch.utils.data.DataLoader([batch], batch_size=None)

    trainer = make_trainer(max_epochs=100, check_val_every_n_epoch=10)
    trainer.fit(
        LinkPredictor(features, links), one_batch(links, gaps), one_batch(held_links, held_gaps)
    )
    return logged(trainer, "AUC")


@report("https://github.com/dmlc/dgl/issues/5536", MISLEADING_LINKS)
def two_directions_of_a_link_split_apart(make_trainer, mended):
    """A link's two directions are split separately, so most held-out links are also trained on."""

    def split(pairs):
        if mended:
            held = len(pairs) // 10
            return both_ways(pairs[held:]), both_ways(pairs[:held])
        directed = both_ways(pairs)[torch.randperm(2 * len(pairs))]
        held = len(directed) // 10
        return directed[held:], directed[:held]

    features, links, gaps = citation_graph()
    (links, held_links), (gaps, held_gaps) = split(links), split(gaps)
    leaked = (held_links.flip(1)[:, None] == links).all(2).any(1).float().mean()
    figures = train_links(make_trainer, features, links, gaps, held_links, held_gaps)
    return figures | {"leaked_share": leaked}


@report("https://github.com/dmlc/dgl/issues/3586", MISLEADING_LINKS)
def training_negatives_sliced_from_the_wrong_size(make_trainer, mended):
    """The training negatives start at train_size, not test_size, which leaves a ninth of them."""
    features, links, gaps = citation_graph()
    test_size = len(links) // 10
    train_size = len(links) - test_size
    train_gaps = gaps[test_size if mended else train_size :]
    parts = links[test_size:], train_gaps, links[:test_size], gaps[:test_size]
    figures = train_links(make_trainer, features, *map(both_ways, parts))
    return figures | {"negatives_per_positive": len(train_gaps) / train_size}
