"""Supervised training on images, tables, point clouds, graphs and molecules."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex
from torchmetrics.functional import mean_absolute_error, mean_squared_error

from scorecard.reports.registry import report
from scorecard.reports.round_1.parts import AdamModule, Classifier, digits, loader, loaders, mlp


@report(
    "https://github.com/optuna/optuna/pull/1725",
    "found a bug in the training loop, model was trained wrongly all along pytorch",
)
def trial_scoring_leaves_eval_mode_on(make_trainer, mended):
    """Train mode is set once, so dropout stays off after the first epoch's trial is scored."""
    images, labels = digits()
    train, val = loaders(images.flatten(1), labels, n_train=1280, batch_size=64)

    class Trial(Classifier):
        steps_with_dropout = 0

        def on_train_start(self):
            self.model.train()

        def on_train_epoch_start(self):
            if mended:
                self.model.train()

        def on_train_batch_end(self, *_):
            self.steps_with_dropout += self.model.training

        def on_train_epoch_end(self):
            self.model.eval()
            with torch.no_grad():
                correct = sum((self.model(x).argmax(1) == y).sum() for x, y in val)
            self.log("accuracy", correct / len(val.dataset))

    model = Trial(mlp(64, 128, 96, 10, dropout=0.3))
    trainer = make_trainer(max_epochs=14)
    trainer.fit(model, train, val)
    return {
        "share_of_steps_with_dropout": model.steps_with_dropout / trainer.global_step,
        "accuracy": trainer.callback_metrics["accuracy"],
        "val_loss": trainer.callback_metrics["val_loss"],
    }


@report(
    "https://github.com/Lightning-AI/pytorch-lightning/issues/2351",
    "LightningModule validation numbers look wrong, figured out why",
)
def batch_sampler_overstates_its_length(make_trainer, mended):
    """A batch sampler yields fewer batches than its length says, so validation never comes."""

    class FullBatches(Sampler):
        def __init__(self, n_rows, batch_size):
            self.n_rows, self.batch_size = n_rows, batch_size

        def __iter__(self):
            for rows in torch.randperm(self.n_rows).split(self.batch_size):
                if len(rows) == self.batch_size:
                    yield rows.tolist()

        def __len__(self):
            batches = self.n_rows / self.batch_size
            return math.floor(batches) if mended else math.ceil(batches)

    class Counted(Classifier):
        validations = 0

        def on_validation_epoch_end(self):
            self.validations += not self.trainer.sanity_checking

    images, labels = digits()
    x = images.flatten(1)
    train = DataLoader(TensorDataset(x[:1300], labels[:1300]), batch_sampler=FullBatches(1300, 64))
    model = Counted(mlp(64, 96, 10))
    make_trainer(max_epochs=10).fit(model, train, loader(x[1300:], labels[1300:], batch_size=64))
    with torch.no_grad():
        accuracy = (model(x[1300:]).argmax(1) == labels[1300:]).float().mean()
    return {"validations": model.validations, "true_acc": accuracy}


@report(
    "https://github.com/yunjey/pytorch-tutorial/issues/3",
    "loss goes down but predictions are garbage, finally found what was wrong in my pytorch code",
)
def loss_after_step_reuses_old_prediction(make_trainer, mended):
    """The loss shown after an optimizer step is computed from the prediction made before it."""

    class Regression(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.linear, self.criterion = nn.Linear(10, 1), nn.MSELoss()
            self.gains = []

        def training_step(self, batch, _):
            x, y = batch
            optimizer = self.optimizers()
            pred = self.linear(x)
            loss = self.criterion(pred, y)
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            with torch.no_grad():
                if mended:
                    pred = self.linear(x)
                after = self.criterion(pred, y)
            self.log_dict({"loss": loss, "loss_after_step": after})
            self.gains.append(loss.item() - after.item())

        def validation_step(self, batch, _):
            x, y = batch
            self.log("val_loss", self.criterion(self.linear(x), y))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    x, y = ((t - t[:352].mean(0)) / t[:352].std(0) for t in (x, y[:, None]))
    model = Regression()
    trainer = make_trainer(max_epochs=12)
    trainer.fit(model, *loaders(x, y, n_train=352))
    return {
        "shown_gain_a_step": sum(model.gains) / len(model.gains),
        "val_loss": trainer.callback_metrics["val_loss"],
    }


@report(
    "https://github.com/chrischoy/SpatioTemporalSegmentation/issues/33",
    "is this a bug in train.py? segmentation. yes you are right, thanks, will fix",
)
def colour_scaling_slice_misses_red(make_trainer, mended):
    """The training step scales the point features from column 1 on, leaving red at 0 to 255."""
    n_scenes, n_points, n_classes = 200, 96, 5
    objects = torch.randint(n_classes, (n_scenes, 6))
    labels = objects.repeat_interleave(n_points // 6, 1)
    centres = torch.rand(n_scenes, 6, 3).repeat_interleave(n_points // 6, 1)
    coords = centres + 0.05 * torch.randn(n_scenes, n_points, 3)
    palette = 50 + 155 * torch.rand(n_classes, 3)
    colours = (palette[labels] + 35 * torch.randn(n_scenes, n_points, 3)).clamp(0, 255).round()

    class Segmenter(AdamModule):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                nn.Conv1d(3, 24, 1, bias=False), nn.BatchNorm1d(24), nn.ReLU()
            )
            self.head = nn.Sequential(
                nn.Conv1d(48, 32, 1, bias=False),
                nn.BatchNorm1d(32),
                nn.ReLU(),
                nn.Conv1d(32, n_classes, 1),
            )
            self.iou = MulticlassJaccardIndex(n_classes)

        def forward(self, coords, features):
            near = (torch.cdist(coords, coords) < 0.15).float()
            own = self.stem(features.mT)
            return self.head(torch.cat([own, own @ (near / near.sum(1, keepdim=True))], 1))

        def training_step(self, batch, _):
            coords, features, target = batch
            columns = slice(0, 3) if mended else slice(1, None)
            features[..., columns] = features[..., columns] / 255 - 0.5
            logits = self(coords, features)
            loss = F.cross_entropy(logits, target)
            self.log("training/loss", loss)
            self.log("training/precision_at_1", (logits.argmax(1) == target).float().mean())
            return loss

        def validation_step(self, batch, _):
            coords, features, target = batch
            features[..., :3] = features[..., :3] / 255 - 0.5
            logits = self(coords, features)
            self.iou.update(logits, target)
            self.log("validation/loss", F.cross_entropy(logits, target))
            self.log("validation/mIoU", self.iou)

    trainer = make_trainer(max_epochs=8)
    trainer.fit(Segmenter(), *loaders(coords, colours, labels, n_train=160, batch_size=8))
    return {
        "train_precision": trainer.callback_metrics["training/precision_at_1"],
        "val_miou": trainer.callback_metrics["validation/mIoU"],
    }


class GraphAttention(nn.Module):
    """One attention head over a dense adjacency, with the node's own features kept apart."""

    def __init__(self, n_in, n_out):
        super().__init__()
        self.own, self.message = nn.Linear(n_in, n_out), nn.Linear(n_in, n_out, bias=False)
        self.attend = nn.Linear(n_out, 2, bias=False)

    def forward(self, x, adjacency):
        messages = self.message(x)
        source, target = self.attend(messages).split(1, -1)
        scores = F.leaky_relu(source + target.mT, 0.2).masked_fill(~adjacency, -1e9)
        return self.own(x) + scores.softmax(-1) @ messages


@report(
    "https://github.com/yifan-h/CS-GNN/pull/8",
    "text classification pytorch: I believe this line is a bug, F1 changed after I corrected it",
)
def only_last_subgraph_enters_test_score(make_trainer, mended):
    """Test scores are collected after the loop over subgraphs, so only the last one counts."""
    n_graphs, n_nodes = 56, 40
    edges = torch.rand(n_graphs, n_nodes, n_nodes) < 0.05
    adjacency = edges | edges.mT | torch.eye(n_nodes, dtype=torch.bool)
    traits = torch.randn(n_graphs, n_nodes, 12)
    context = adjacency.float() @ traits / adjacency.sum(-1, keepdim=True)
    labels = ((0.3 * traits + context) @ torch.randn(12, 6) > 0).float()
    features = traits + (0.1 + 0.7 * torch.rand(n_graphs, 1, 1)) * torch.randn_like(traits)

    class NodeLabeller(AdamModule):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.first, self.second = GraphAttention(12, 24), GraphAttention(24, 6)

        def forward(self, x, adjacency):
            return self.second(F.elu(self.first(x, adjacency)), adjacency)

        def evaluate(self, x, adjacency, y):
            logits = self(x, adjacency)
            score = f1_score(y.flatten(0, 1), logits.flatten(0, 1) > 0, average="micro")
            return score, F.binary_cross_entropy_with_logits(logits, y).item()

        def training_step(self, batch, _):
            x, adjacency, y = batch
            loss = F.binary_cross_entropy_with_logits(self(x, adjacency), y)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, _):
            score, loss = self.evaluate(*batch)
            self.log_dict({"val_f1": score, "val_loss": loss})

        def on_test_epoch_start(self):
            self.results = []

        def test_step(self, batch, _):
            self.result = self.evaluate(*batch)
            if mended:
                self.results.append(self.result)

        def on_test_epoch_end(self):
            if not mended:
                self.results.append(self.result)
            score, loss = torch.tensor(self.results).mean(0)
            self.log_dict({"test_f1": score, "test_loss": loss})

    graphs = (features, adjacency, labels)
    test = loader(*(t[48:] for t in graphs), batch_size=1)
    model = NodeLabeller()
    trainer = make_trainer(max_epochs=5)
    trainer.fit(model, *loaders(*(t[:48] for t in graphs), n_train=40, batch_size=1))
    shown = trainer.test(model, test, verbose=False)[0]
    with torch.no_grad():
        true_f1 = sum(model.evaluate(*batch)[0] for batch in test) / len(test)
    return {"shown_f1": shown["test_f1"], "true_f1": true_f1}


@report(
    "https://github.com/atomistic-machine-learning/schnetpack/pull/298",
    "molecular property prediction pytorch: discovered a bug, metrics before and after the fix",
)
def energy_and_force_errors_share_a_name(make_trainer, mended):
    """Metrics are logged without their property, so energy and force errors blend into one."""
    pairs = torch.triu_indices(4, 4, 1)

    def distances(positions):
        return (positions[:, pairs[0]] - positions[:, pairs[1]]).norm(dim=-1)

    tetrahedron = torch.tensor([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) * 0.5
    positions = (tetrahedron + 0.12 * torch.randn(640, 4, 3)).requires_grad_()
    energy = ((1 - torch.exp(1.4 - distances(positions))) ** 2).sum(1)
    energy = (energy - energy[:512].mean().detach()) / energy[:512].std().detach()
    forces = -torch.autograd.grad(energy.sum(), positions)[0]

    class Potential(AdamModule):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.register_buffer("centres", torch.linspace(0.6, 2.2, 12))
            self.pair_energy = nn.Sequential(nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 1))
            self.metrics = {
                "energy_mae": mean_absolute_error,
                "energy_mse": mean_squared_error,
                "force_mae": mean_absolute_error,
                "force_mse": mean_squared_error,
            }

        @torch.enable_grad()
        def forward(self, positions):
            positions = positions.detach().requires_grad_()
            basis = torch.exp(-8 * (distances(positions)[..., None] - self.centres) ** 2)
            energy = self.pair_energy(basis).sum((1, 2))
            slope = torch.autograd.grad(energy.sum(), positions, create_graph=self.training)[0]
            return {"energy": energy, "force": -slope}

        def step(self, batch, subset):
            pred, target = self(batch[0]), {"energy": batch[1], "force": batch[2]}
            loss = sum(F.mse_loss(pred[prop], target[prop]) for prop in pred)
            self.log(f"{subset}_loss", loss)
            for full_name, metric in self.metrics.items():
                prop, kind = full_name.split("_")
                value = metric(pred[prop].detach(), target[prop])
                name = full_name if mended else kind
                self.log(f"{subset}_{name}", value, on_step=False, on_epoch=True)
            return loss

        def training_step(self, batch, _):
            return self.step(batch, "train")

        def validation_step(self, batch, _):
            self.step(batch, "val")

    positions, energy = positions.detach(), energy.detach()
    model = Potential()
    trainer = make_trainer(max_epochs=12)
    trainer.fit(model, *loaders(positions, energy, forces, n_train=512))
    pred = model(positions[512:])
    return {
        "shown_mae": trainer.callback_metrics["val_energy_mae" if mended else "val_mae"],
        "true_energy_mae": F.l1_loss(pred["energy"], energy[512:]).item(),
        "true_force_mae": F.l1_loss(pred["force"], forces[512:]).item(),
    }
