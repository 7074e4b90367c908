"""Reports from graphs, meshes, molecules and materials."""

import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from torch import nn
from torch.utils.data import DataLoader

from scorecard.reports.registry import report
from scorecard.reports.round_7.parts import Learner, accuracy, loader, loaders, logged, mlp

GRAPH_SCORES = (
    "graph neural network reported scores are wrong because of a mistake in the code, "
    "thanks for pointing out"
)
PROPERTY_ERROR = (
    "molecular property regression pytorch test error much higher than validation error, "
    "bug found and fixed"
)


@report("https://github.com/gcorso/DiffDock/issues/34", GRAPH_SCORES)
def atom_features_gathered_by_graph_index(make_trainer, mended):
    """Edges to the centre look up atom features by the graph's number, and get another's atom."""
    charges = torch.linspace(-1, 1, 6)

    def ligands(n):
        for size in torch.randint(5, 11, (n,)).tolist():
            kinds, positions = torch.randint(6, (size,)), torch.randn(size, 3)
            positions -= positions.mean(0)
            pull = charges[kinds] * (1.5 - positions.norm(dim=1)).tanh()
            yield kinds, positions, (pull[:, None] * positions).sum(0) + 0.05 * torch.randn(3)

    def collate(items):
        kinds, positions, shifts = zip(*items, strict=True)
        graph = torch.repeat_interleave(torch.tensor([len(k) for k in kinds]))
        return torch.cat(kinds), torch.cat(positions), graph, torch.stack(shifts)

    class Score(nn.Module):
        def __init__(self):
            super().__init__()
            self.atoms = nn.Embedding(6, 16)
            self.edge_weights = mlp(17, 64, 16)

        def forward(self, kinds, positions, graph):
            h = self.atoms(kinds)
            edges = torch.stack([graph, torch.arange(len(graph))])
            offsets = positions[edges[1]]
            sender = h[edges[1] if mended else edges[0]]
            weights = self.edge_weights(torch.cat([offsets.norm(dim=1, keepdim=True), sender], 1))
            messages = (weights * h[edges[1]]).mean(1, keepdim=True) * offsets
            return torch.zeros(int(graph.max()) + 1, 3).index_add(0, edges[0], messages)

    class Model(Learner):
        def loss(self, kinds, positions, graph, shifts):
            return F.mse_loss(self(kinds, positions, graph), shifts)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(*batch), batch_size=len(batch[-1]))

    train, val = list(ligands(960)), list(ligands(192))
    model, trainer = Model(Score()), make_trainer(max_epochs=8)
    trainer.fit(
        model,
        DataLoader(train, 32, shuffle=True, collate_fn=collate),
        DataLoader(val, 32, collate_fn=collate),
    )
    with torch.no_grad():
        moved = model(*collate(val)[:3]) - model(*collate(val[::-1])[:3]).flip(0)
    return logged(trainer, "val_loss") | {"change_with_batch_order": moved.abs().mean()}


@report("https://github.com/ZhangLingMing1/TSGCNet/issues/3", GRAPH_SCORES, needs_intent=True)
def two_streams_swapped_in_the_last_block(make_trainer, mended):
    """The last block gets normals for coordinates, so it seeks neighbours in the wrong space."""

    def meshes(n):
        centres = F.normalize(torch.randn(n, 48, 3), dim=2)
        raised = (centres * F.normalize(torch.randn(n, 1, 3), dim=2)).sum(2) > 0
        normals = centres * 0.3 + torch.randn(n, 48, 3)
        normals[..., 2] += 1.0 * raised - 0.5
        return centres, F.normalize(normals, dim=2), raised.long()

    def graph_features(coords, normals, nearest):
        rows = torch.arange(len(coords))[:, None, None]
        return [torch.cat([h, h[rows, nearest].mean(2)], 2) for h in (coords, normals)]

    class TwoStreams(nn.Module):
        def __init__(self):
            super().__init__()
            self.coords = nn.ModuleList(nn.Linear(width, 16) for width in (6, 32, 32))
            self.normals = nn.ModuleList(nn.Linear(width, 16) for width in (6, 32, 32))
            self.head = mlp(96, 32, 2)

        def block(self, index, coords, normals):
            self.nearest = torch.cdist(coords, coords).topk(6, largest=False).indices
            coords, normals = graph_features(coords, normals, self.nearest)
            coords, normals = self.coords[index](coords), self.normals[index](normals)
            return F.leaky_relu(coords, 0.2), F.leaky_relu(normals, 0.2)

        def forward(self, coords, normals):
            c1, n1 = self.block(0, coords, normals)
            c2, n2 = self.block(1, c1, n1)
            c3, n3 = self.block(2, c2, n2) if mended else self.block(2, n2, c2)
            return self.head(torch.cat([c1, c2, c3, n1, n2, n3], 2))

    class Model(Learner):
        def loss(self, coords, normals, y):
            return F.cross_entropy(self(coords, normals).transpose(1, 2), y)

        def validation_step(self, batch, batch_idx):
            logits, y = self(*batch[:2]), batch[2]
            self.log("val_loss", F.cross_entropy(logits.transpose(1, 2), y))
            self.log("val_acc", accuracy(logits, y))

    net, train, val = TwoStreams(), meshes(384), meshes(128)
    trainer = make_trainer(max_epochs=6)
    trainer.fit(Model(net, lr=5e-3), *loaders(train, val, 16))
    with torch.no_grad():
        net(*val[:2])
    distance = torch.cdist(val[0], val[0]).gather(2, net.nearest).mean()
    return logged(trainer, "val_loss", "val_acc") | {"distance_to_last_neighbours": distance}


@report("https://github.com/rampasek/GraphGPS/issues/8", GRAPH_SCORES, needs_intent=True)
def plain_accuracy_on_a_class_weighted_benchmark(make_trainer, mended):
    """Nodes are scored by plain accuracy where the benchmark's figures weight classes equally."""

    def graphs(n):
        planted = torch.rand(n, 30).argsort(1) < 5
        chance = torch.where(planted[:, :, None] & planted[:, None], 0.7, 0.15)
        edges = torch.bernoulli(chance).triu(1)
        kinds = torch.where(planted & (torch.rand(n, 30) < 0.6), 0, torch.randint(3, (n, 30)))
        return F.one_hot(kinds, 3).float(), edges + edges.mT, planted.long()

    class GNN(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(3, 24), nn.Linear(24, 2)
            self.layers = nn.ModuleList(nn.Linear(48, 24) for _ in range(2))

        def forward(self, x, edges):
            h = self.embed(x)
            for layer in self.layers:
                h = h + layer(torch.cat([h, edges @ h / 5], 2)).relu()
            return self.head(h).flatten(0, 1)

    class Model(Learner):
        def loss(self, x, edges, y):
            return F.cross_entropy(self(x, edges), y.flatten())

        def validation_step(self, batch, batch_idx):
            logits, y = self(*batch[:2]), batch[2].flatten()
            score = balanced_accuracy_score if mended else accuracy_score
            self.log("val_loss", F.cross_entropy(logits, y))
            self.log("val_acc", score(y, logits.argmax(1)))

    train, val = graphs(640), graphs(128)
    model, trainer = Model(GNN(), lr=5e-3), make_trainer(max_epochs=8)
    trainer.fit(model, *loaders(train, val, 32))
    with torch.no_grad():
        weighted = balanced_accuracy_score(val[2].flatten(), model(*val[:2]).argmax(1))
    return logged(trainer, "val_acc") | {"benchmark_acc": weighted}


@report("https://github.com/deepmodeling/DeePTB/issues/53", PROPERTY_ERROR)
def validation_loss_summed_over_batches(make_trainer, mended):
    """The validation loss is the sum over all batches, next to a training loss of one batch."""

    def bands(hoppings):
        return torch.linalg.eigvalsh(hoppings.diag_embed(1) + hoppings.diag_embed(-1))

    def chains(n):
        lengths = 0.8 + 0.6 * torch.rand(n, 5)
        return lengths, bands(-lengths.pow(-2)) + 0.03 * torch.randn(n, 6)

    class Model(Learner):
        def loss(self, lengths, energies):
            return F.mse_loss(bands(self(lengths[..., None] - 1).squeeze(2) - 1), energies)

        def on_validation_epoch_start(self):
            self.total, self.batches = 0.0, 0

        def validation_step(self, batch, batch_idx):
            self.total += self.loss(*batch)
            self.batches += 1

        def on_validation_epoch_end(self):
            self.log("val_loss", self.total / self.batches if mended else self.total)

    trainer = make_trainer(max_epochs=8)
    trainer.fit(Model(mlp(1, 32, 32, 1)), *loaders(chains(480), chains(192), 16))
    return logged(trainer, "train_loss", "val_loss")


@report("https://github.com/sparks-baird/mat_discover/issues/34", PROPERTY_ERROR)
def validation_falls_back_to_the_training_table(make_trainer, mended):
    """Given no validation table, the fit validates on its training rows and reports their MAE."""
    single, mixing = torch.randn(24), torch.randn(24, 24)

    def compounds(n):
        present = torch.rand(n, 24).argsort(1) < 3
        fractions = F.normalize(present * (0.3 + torch.rand(n, 24)), p=1)
        modulus = fractions @ single + ((fractions @ mixing) * fractions).sum(1)
        return fractions, modulus + 0.1 * torch.randn(n)

    class Model(Learner):
        def loss(self, fractions, modulus):
            return F.l1_loss(self(fractions).squeeze(1), modulus)

        def validation_step(self, batch, batch_idx):
            self.log("val_mae", self.loss(*batch))

    def fit(model, train, val=None):
        if val is None and mended:
            train, val = [column[:-128] for column in train], [column[-128:] for column in train]
        elif val is None:
            val = train
        trainer = make_trainer(max_epochs=20)
        trainer.fit(model, loader(train, 32, shuffle=True), loader(val, 128))
        return trainer

    known, new = compounds(640), compounds(512)
    model = Model(mlp(24, 128, 64, 1))
    trainer = fit(model, known)
    with torch.no_grad():
        return logged(trainer, "val_mae") | {"mae_on_new_compounds": model.loss(*new)}
