"""Reports from graph classification and link prediction."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.reports.registry import report
from scorecard.reports.round_7.parts import Learner, accuracy, loaders, logged, mlp

INFLATED = (
    "reported evaluation numbers are inflated because of a mistake in the code, "
    "corrected results are lower, pytorch recommender or link prediction"
)
NODES = 60


def links(count, relations=1):
    """Heads, relations and tails on a ring, where each relation has its own rough offset."""
    head, relation = torch.randint(NODES, (count,)), torch.randint(relations, (count,))
    offset = 15 * (relation + 1) + (5 * torch.randn(count)).round().long()
    return head, relation, (head + offset) % NODES


class TailScorer(nn.Module):
    """Scores every node as the tail of a head and a relation."""

    def __init__(self, relations=1):
        super().__init__()
        self.heads, self.relations = nn.Embedding(NODES, 8), nn.Embedding(relations, 8)
        self.tails = mlp(16, 32, NODES)

    def forward(self, head, relation):
        return self.tails(torch.cat([self.heads(head), self.relations(relation)], 1))


class LinkPredictor(Learner):
    def loss(self, head, relation, tail):
        return F.cross_entropy(self(head, relation), tail)

    def outranked(self, head, relation, tail):
        """Which candidates score above the true tail."""
        scores = self(head, relation)
        return scores > scores.gather(1, tail[:, None])


@report(
    "https://github.com/giannisnik/cnn-graph-classification/pull/7",
    "I think there is a bug in your training code, after fixing it the accuracy improved, "
    "graph neural network pytorch",
)
def correct_count_floored_by_the_total(make_trainer, mended):
    """The count of right answers stays an integer tensor, and its share of the total reads zero."""

    def graphs(count):
        label = torch.randint(3, (count,))
        edges = (torch.rand(count, 12, 12) < 0.25 + 0.15 * label[:, None, None]).triu(1)
        return (edges | edges.mT).float(), label

    class GraphClassifier(Learner):
        def __init__(self):
            super().__init__(mlp(16, 16, 3), lr=1e-2)
            self.nodes = mlp(12, 16, 16)

        def forward(self, edges):
            nodes = self.nodes(F.one_hot(edges.sum(2).long(), 12).float())
            return self.net((nodes + edges @ nodes / 12).mean(1))

        def on_validation_epoch_start(self):
            self.correct, self.total = 0, 0

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            edges, label = batch
            self.correct += (self(edges).argmax(1) == label).sum()
            self.total += len(label)

        def on_validation_epoch_end(self):
            # Old torch floored the quotient of an integer tensor.
            share = self.correct / self.total if mended else self.correct // self.total
            self.log("val_acc", float(share))

    train, val = graphs(1024), graphs(256)
    model, trainer = GraphClassifier(), make_trainer(max_epochs=6)
    trainer.fit(model, *loaders(train, val))
    return logged(trainer, "val_acc") | {"true_acc": accuracy(model(val[0]), val[1])}


@report("https://github.com/shenyangHuang/TGB/issues/59", INFLATED)
def rank_summed_over_the_whole_batch(make_trainer, mended):
    """Better-scored negatives are counted without an axis, so a batch shares one huge rank."""

    class Ranked(LinkPredictor):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            above = self.outranked(*batch).numpy()
            rank = 1 + (above.sum(axis=1) if mended else above.sum())
            self.log("val_mrr", float((1 / rank).mean()))

    train, val = links(3072), links(512)
    model, trainer = Ranked(TailScorer(), lr=1e-2), make_trainer(max_epochs=5)
    trainer.fit(model, *loaders(train, val))
    return logged(trainer, "val_mrr") | {
        "true_mrr": (1 / (1 + model.outranked(*val).sum(1))).mean()
    }


@report("https://github.com/dair-iitd/tkbi/issues/6", INFLATED, needs_intent=True)
def hits_at_ten_counts_the_eleventh(make_trainer, mended):
    """Hits at ten takes every rank up to and including eleven, and reads too high."""

    class Ranked(LinkPredictor):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            ranks = 1 + self.outranked(*batch).sum(1)
            self.log("val_hits_at_10", ranks.le(10 if mended else 11).float().mean())

    train, val = links(4096, 2), links(512, 2)
    model, trainer = Ranked(TailScorer(2), lr=1e-2), make_trainer(max_epochs=6)
    trainer.fit(model, *loaders(train, val, 128))
    hits = (model.outranked(*val).sum(1) < 10).float().mean()
    return logged(trainer, "val_hits_at_10") | {"true_hits_at_10": hits}
