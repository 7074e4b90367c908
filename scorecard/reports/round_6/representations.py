"""Reports from self-supervised, long-tailed and continual learning."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score, precision_recall_curve
from torch import nn

from scorecard.reports.registry import report
from scorecard.reports.round_6.parts import (
    Classifier,
    Learner,
    accuracy,
    digits,
    loader,
    loaders,
    logged,
    mlp,
)

UNLIKE_PAPER = (
    "few-shot / continual learning accuracy differs from the paper because of a coding mistake "
    "I discovered"
)


@report(
    "https://github.com/ryanaleksander/softened-similarity-learning/issues/3",
    "the code runs without complaint but computes the wrong loss; author replies good catch, "
    "will retrain",
)
def memory_table_likelihood_lacks_its_log(make_trainer, mended):
    """The softened instance loss negates the memory table's probabilities without a logarithm."""
    (gallery, identities), val = digits()
    gallery, identities = gallery[:640], identities[:640]

    class Model(Learner):
        def forward(self, x):
            return F.normalize(self.net(x - 0.3))

        @torch.no_grad()
        def refresh(self):
            self.memory = self(gallery)
            self.reliable = (self.memory @ self.memory.T).fill_diagonal_(-1).topk(4).indices

        def on_train_epoch_start(self):
            self.refresh()

        def on_validation_epoch_start(self):
            self.refresh()

        def loss(self, x, index):
            logits = self(x + 0.1 * torch.randn_like(x)) @ self.memory.T / 0.1
            scores = logits.log_softmax(1) if mended else logits.softmax(1)
            own = scores.gather(1, index[:, None])[:, 0]
            neighbours = scores.gather(1, self.reliable[index]).mean(1)
            return -(0.6 * own + 0.4 * neighbours).mean()

        def validation_step(self, batch, batch_idx):
            x, y = batch
            nearest = (self(x) @ self.memory.T).argmax(1)
            self.log("rank1", (identities[nearest] == y).float().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    trainer = make_trainer(max_epochs=12)
    trainer.fit(Model(mlp(64, 64, 16), lr=0.03), *loaders((gallery, torch.arange(640)), val, 32))
    return logged(trainer, "train_loss", "rank1")


@report(
    "https://github.com/stoneMo/SLAVC/issues/5",
    "代码里发现一个bug，不报错但是影响训练效果，改了之后精度提升 pytorch",  # noqa: RUF001
)
def best_ap_and_best_f1_trade_places(make_trainer, mended):
    """A sound localiser records its best epoch's F1 as the best AP, and its AP as the best F1."""
    looks, sounds = torch.randn(2, 24, 16)

    def clips(n, off_screen):
        kind, place = torch.randint(24, (n,)), torch.randint(9, (n,))
        visible = torch.rand(n) >= off_screen
        regions = 0.7 * torch.randn(n, 9, 16)
        regions[torch.arange(n), place] += looks[kind] * visible[:, None]
        return regions, sounds[kind] + 0.7 * torch.randn(n, 16), place, visible

    class Model(Learner):
        def __init__(self):
            super().__init__(mlp(16, 48, 16))
            self.audio_net = mlp(16, 48, 16)
            self.best = (0.0, 0.0, 0.0)

        def forward(self, regions, audio):
            return F.normalize(self.net(regions), dim=-1), F.normalize(self.audio_net(audio))

        def loss(self, regions, audio, place, visible):
            logits = torch.einsum("irc,ac->iar", *self(regions, audio)).amax(2) / 0.1
            match = torch.arange(len(audio))
            return F.cross_entropy(logits, match) + F.cross_entropy(logits.T, match)

        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            regions, audio, place, visible = batch
            confidence, found = torch.einsum("irc,ic->ir", *self(regions, audio)).max(1)
            self.outputs.append((confidence, (found == place) & visible, visible))

        def on_validation_epoch_end(self):
            confidence, right, visible = map(torch.cat, zip(*self.outputs, strict=True))
            precision = (right.sum() / visible.sum()).item()
            ap = precision * average_precision_score(right, confidence)
            p, r, _ = precision_recall_curve(right, confidence)
            f1 = (2 * p * r * precision / (p + r * precision + 1e-12)).max()
            if not self.trainer.sanity_checking and precision >= self.best[0]:
                self.best = (precision, ap, f1) if mended else (precision, f1, ap)
            self.log_dict({"precision": precision, "ap": ap, "f1": f1})
            self.log_dict(
                dict(zip(("best_precision", "best_ap", "best_f1"), self.best, strict=True))
            )

    trainer = make_trainer(max_epochs=8)
    trainer.fit(Model(), *loaders(clips(960, 0.0), clips(400, 0.5), 32))
    return logged(trainer, "ap", "best_ap", "f1", "best_f1")


@report(
    "https://github.com/frank-xwang/RIDE-LongTailRecognition/issues/2",
    UNLIKE_PAPER,
    needs_intent=True,
)
def expert_diversity_factor_has_wrong_sign(make_trainer, mended):
    """The diversity factor is positive, so the experts are drawn together and not pushed apart."""
    factor = -0.45 if mended else 0.45
    (x, y), val = digits()
    counts = (110 * 0.1 ** (torch.arange(10) / 9)).long()
    kept = torch.cat([(y == c).nonzero()[:n, 0] for c, n in enumerate(counts)])
    weight = counts.float().mean() / counts

    class Model(Classifier):
        def __init__(self):
            super().__init__(nn.Sequential(nn.Linear(64, 64), nn.ReLU()))
            self.experts = nn.ModuleList(mlp(64, 32, 16) for _ in range(3))
            self.centres = nn.Parameter(torch.randn(3, 10, 16) / 4)

        def expert_logits(self, x):
            shared = self.net(x)
            features = F.normalize(torch.stack([expert(shared) for expert in self.experts]), dim=2)
            return 10 * features @ F.normalize(self.centres, dim=2).mT

        def forward(self, x):
            return self.expert_logits(x).mean(0)

        def loss(self, x, y):
            logits = self.expert_logits(x)
            consensus = logits.mean(0).softmax(1).detach()
            fit = sum(F.cross_entropy(own, y, weight) for own in logits)
            diversity = sum(
                F.kl_div(own.log_softmax(1), consensus, reduction="batchmean") for own in logits
            )
            return fit + factor * diversity

    model = Model()
    trainer = make_trainer(max_epochs=16)
    trainer.fit(model, loader((x[kept], y[kept]), 32, shuffle=True), loader(val, 256))
    votes = model.expert_logits(val[0]).argmax(2)
    return logged(trainer, "val_acc") | {"disagreement": (votes != votes[0]).any(0).float().mean()}


@report(
    "https://github.com/GMvandeVen/continual-learning/issues/2", UNLIKE_PAPER, needs_intent=True
)
def exemplars_joined_to_a_dataset_left_unused(make_trainer, mended):
    """iCaRL joins its exemplars to each task's data, then trains on the task's data alone."""
    (x, y), (val_x, val_y) = digits()

    class Model(Learner):
        def __init__(self):
            super().__init__(mlp(64, 96, 32), lr=5e-3)
            self.head = nn.Linear(32, 10)
            self.previous = None
            self.classes = 0
            self.exemplars = []

        def loss(self, x, y):
            targets = F.one_hot(y, self.classes).float()
            if self.previous is not None:
                old = self.classes - 2
                targets[:, :old] = self.previous(x)[:, :old].sigmoid()
            logits = self.head(self(x))[:, : self.classes]
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(y)

        def validation_step(self, batch, batch_idx):
            means = torch.stack([F.normalize(self(x[rows])).mean(0) for rows in self.exemplars])
            self.log("val_acc", accuracy(self(batch[0]) @ F.normalize(means).T, batch[1]))

    model = Model()
    for classes in range(2, 11, 2):
        task_rows = (y // 2 == classes // 2 - 1).nonzero()[:, 0]
        joined_rows = torch.cat([task_rows, *model.exemplars])
        rows = joined_rows if mended else task_rows
        model.classes = classes
        model.exemplars += [(y == c).nonzero()[:30, 0] for c in (classes - 2, classes - 1)]
        seen = val_y < classes
        trainer = make_trainer(max_epochs=5)
        trainer.fit(model, *loaders((x[rows], y[rows]), (val_x[seen], val_y[seen]), 32))
        model.previous = deepcopy(nn.Sequential(model.net, model.head)).requires_grad_(False).eval()
    return logged(trainer, "val_acc")


@report(
    "https://github.com/imirzadeh/stable-continual-learning/issues/1",
    UNLIKE_PAPER,
    needs_intent=True,
)
def dropout_rate_mistyped_for_permuted_tasks(make_trainer, mended):
    """A sequence of permuted tasks is trained with a dropout of 0.5 where 0.25 was meant."""

    class Model(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr, momentum=0.8)

    (x, y), (val_x, val_y) = digits()
    x, val_x = ((split - x.mean()) / x.std() for split in (x, val_x))
    orders = [torch.randperm(64) for _ in range(3)]
    model = Model(mlp(64, 100, 100, 10, dropout=0.25 if mended else 0.5))
    for task, order in enumerate(orders):
        model.lr = 0.1 * 0.6**task
        seen = torch.cat([val_x[:, past] for past in orders[: task + 1]]), val_y.repeat(task + 1)
        trainer = make_trainer(max_epochs=4)
        trainer.fit(model, loader((x[:, order], y), shuffle=True), loader(seen, 256))
    return logged(trainer, "val_acc")
