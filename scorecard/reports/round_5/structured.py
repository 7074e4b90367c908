"""Tables, graphs, molecules, trajectories and control."""

from dataclasses import dataclass, replace

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.preprocessing import LabelEncoder
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import MeanAbsoluteError, MeanSquaredError, R2Score
from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

from scorecard.reports.registry import report
from scorecard.reports.round_5.parts import AdamModule, TokenEncoder, loaders, mlp

TABULAR_QUERY = (
    "fix silent correctness bug in tabular deep learning model fit; "
    "previously the behaviour was wrong without any warning"
)


def table(rows):
    features = torch.randn(rows, 6)
    signal = features[:, 0] + features[:, 1] * features[:, 2] - features[:, 3].sin()
    return features, signal / 1.5 + 0.1 * torch.randn(rows)


class TabularRegressor(AdamModule):
    """An MLP regressor that logs the caller's metrics for each stage."""

    def __init__(self, train_metrics=None, val_metrics=None):
        super().__init__()
        self.network = mlp(6, 48, 1)
        self.train_metrics = nn.ModuleDict(train_metrics)
        self.val_metrics = nn.ModuleDict(val_metrics)

    def score(self, batch, stage, metrics):
        predictions = self.network(batch[0])[:, 0]
        loss = F.mse_loss(predictions, batch[1])
        self.log(f"{stage}_loss", loss)
        for name, metric in metrics.items():
            metric.update(predictions, batch[1])
            self.log(f"{stage}_{name}", metric, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch):
        return self.score(batch, "train", self.train_metrics)

    def validation_step(self, batch):
        self.score(batch, "val", self.val_metrics)


@report("https://github.com/OpenTabular/DeepTab/issues/443", TABULAR_QUERY, needs_intent=True)
def stage_metric_arguments_passed_crosswise(make_trainer, mended):
    """The metrics asked for in training and in validation are passed on in the wrong order."""
    for_training = {"mse": MeanSquaredError()}
    for_validation = {"mae": MeanAbsoluteError(), "r2": R2Score()}
    arguments = (for_training, for_validation) if mended else (for_validation, for_training)
    trainer = make_trainer(max_epochs=8)
    trainer.fit(TabularRegressor(*arguments), *loaders(*table(1024), train_size=768))
    shown = trainer.callback_metrics
    return {
        "asked_metrics_logged": sum(name in shown for name in ("train_mse", "val_mae", "val_r2")),
        "val_loss": shown["val_loss"],
    }


@dataclass(frozen=True)
class FitConfig:
    max_epochs: int = 100
    batch_size: int = 128
    val_size: float = 0.2
    patience: int = 15


@report("https://github.com/OpenTabular/DeepTab/issues/442", TABULAR_QUERY, needs_intent=True)
def default_config_overrides_fit_arguments(make_trainer, mended):
    """A default configuration overwrites the epochs, batch size and split given to ``fit``."""
    features, targets = table(320)

    def fit(**arguments):
        config = replace(FitConfig(), **arguments) if mended else FitConfig()
        train_size = round(len(targets) * (1 - config.val_size))
        train, val = loaders(features, targets, train_size=train_size, batch_size=config.batch_size)
        stopping = EarlyStopping("val_loss", patience=config.patience)
        trainer = make_trainer(max_epochs=config.max_epochs, callbacks=[stopping])
        trainer.fit(TabularRegressor(), train, val)
        return {
            "epochs": trainer.current_epoch,
            "batch_size": train.batch_size,
            "val_rows": len(val.dataset),
            "val_loss": trainer.callback_metrics["val_loss"],
        }

    return fit(max_epochs=12, batch_size=8, val_size=0.4, patience=3)


@report(
    "https://github.com/AI4Risk/antifraud/pull/4",
    "GCN link prediction pytorch repo: found a problem in your code, AUC drops once it is "
    "corrected",
)
def payers_and_payees_encoded_separately(make_trainer, mended):
    """Two label encoders number payers and payees from zero, so unrelated accounts share nodes."""
    payer, payee = torch.randint(100, (2, 2000))
    risk = torch.randn(2, 100)
    exposure = risk[0, payer] + risk[1, payee]
    features = torch.randn(2000, 4)
    features[:, 0] = (exposure + 2 * features[:, 0]) / 2.5
    fraud = (exposure + 0.4 * torch.randn(2000) > 0.9).long()

    sources, targets = [f"S{i}" for i in payer.tolist()], [f"T{i}" for i in payee.tolist()]
    if mended:
        encoder = LabelEncoder().fit(sources + targets)
        ends = encoder.transform(sources), encoder.transform(targets)
    else:
        ends = LabelEncoder().fit_transform(sources), LabelEncoder().fit_transform(targets)
    source, target = (torch.as_tensor(end) for end in ends)
    nodes = int(torch.cat([source, target]).max()) + 1
    incidence = (F.one_hot(source, nodes) + F.one_hot(target, nodes)).float().T
    node_features = F.normalize(incidence, p=1) @ features
    adjacency = F.normalize(incidence @ incidence.T, p=1)
    train, val = loaders(source, target, features, fraud, train_size=1536, batch_size=64)

    class FraudGCN(AdamModule):
        def __init__(self):
            super().__init__()
            self.register_buffer("adjacency", adjacency)
            self.register_buffer("node_features", node_features / node_features.std(0))
            self.convolution = nn.Linear(4, 16)
            self.head = mlp(36, 32, 2)
            self.auc, self.ap = BinaryAUROC(), BinaryAveragePrecision()

        def forward(self, source, target, features):
            hidden = self.convolution(self.adjacency @ self.node_features).relu()
            return self.head(torch.cat([hidden[source], hidden[target], features], 1))

        def training_step(self, batch):
            loss = F.cross_entropy(self(*batch[:3]), batch[3])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            probability = self(*batch[:3]).softmax(1)[:, 1]
            for name, metric in (("val_auc", self.auc), ("val_ap", self.ap)):
                metric.update(probability, batch[3])
                self.log(name, metric)

    trainer = make_trainer(max_epochs=8)
    trainer.fit(FraudGCN(), train, val)
    return {"nodes": nodes} | {key: trainer.callback_metrics[key] for key in ("val_auc", "val_ap")}


@report(
    "https://github.com/MolecularAI/MolBART/pull/29",
    "this PR fixes a bug that quietly hurt training of the molecular property / protein model "
    "(pytorch); explanation of what was happening",
    needs_intent=True,
)
def property_loader_has_fixed_batch_size(make_trainer, mended):
    """The data module for property regression uses a constant in place of its batch size."""
    atoms = torch.randint(16, (896, 8))
    solubility = torch.randn(16)[atoms].sum(1) + 0.3 * torch.randn(896)
    solubility = (solubility - solubility[:640].mean()) / solubility[:640].std()

    class Molecules(L.LightningDataModule):
        def __init__(self, batch_size):
            super().__init__()
            self.batch_size = batch_size

        def loader(self, rows, shuffle):
            dataset = TensorDataset(atoms[rows], solubility[rows])
            return DataLoader(dataset, self.batch_size if mended else 32, shuffle=shuffle)

        def train_dataloader(self):
            return self.loader(slice(640), shuffle=True)

        def val_dataloader(self):
            return self.loader(slice(640, None), shuffle=False)

    class PropertyModel(AdamModule):
        lr = 1e-3

        def __init__(self):
            super().__init__()
            self.encoder = TokenEncoder(16, 8)
            self.head = nn.Linear(32, 1)

        def forward(self, atoms):
            return self.head(self.encoder(atoms).mean(1))[:, 0]

        def training_step(self, batch):
            loss = F.mse_loss(self(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", F.mse_loss(self(batch[0]), batch[1]))

    trainer = make_trainer(max_epochs=5)
    trainer.fit(PropertyModel(), datamodule=Molecules(batch_size=16))
    return {"steps": trainer.global_step, "val_loss": trainer.callback_metrics["val_loss"]}


@report(
    "https://github.com/sshaoshuai/MTR/issues/18",
    "possible bug in the loss computation? pytorch code runs fine but this line looks wrong",
    needs_intent=True,
)
def mode_loss_summed_into_every_agent(make_trainer, mended):
    """The mode loss is summed over the batch and added to each agent's own regression loss."""
    state = torch.randn(1280, 6)
    turn = (state[:, 0] + 0.4 * torch.randn(1280)).round().clamp(-1, 1)
    heading = (0.25 * turn + 0.03 * state[:, 1])[:, None] * torch.arange(1, 6)
    speed = (1 + 0.2 * state[:, 2])[:, None, None]
    velocity = speed * torch.stack([heading.cos(), heading.sin()], 2)
    path = 0.4 * velocity.cumsum(1) + 0.03 * torch.randn_like(velocity)
    train, val = loaders(state, path, velocity, turn.long() + 1, train_size=1024)

    class MotionModel(AdamModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(mlp(6, 48, 48), nn.ReLU())
            self.mode_head = nn.Linear(48, 3)
            self.motion_head = nn.Linear(48, 3 * 5 * 6)

        def forward(self, state):
            hidden = self.encoder(state)
            return self.mode_head(hidden), self.motion_head(hidden).view(-1, 3, 5, 6)

        def training_step(self, batch):
            state, path, velocity, mode = batch
            scores, motion = self(state)
            mean, spread, pace = motion[torch.arange(len(mode)), mode].chunk(3, -1)
            std = F.softplus(spread) + 0.2
            reg_gmm = (std.log() + 0.5 * ((path - mean) / std) ** 2).sum((1, 2))
            reg_vel = F.l1_loss(pace, velocity, reduction="none").sum((1, 2))
            cls = F.cross_entropy(scores, mode, reduction="none")
            loss = (reg_gmm + 0.5 * reg_vel + (cls if mended else cls.sum(-1))).mean()
            terms = {"loss_reg_gmm": reg_gmm, "loss_reg_vel": 0.5 * reg_vel, "loss_cls": cls}
            self.log_dict({"loss": loss} | {name: term.mean() for name, term in terms.items()})
            return loss

        def validation_step(self, batch):
            state, path, _, mode = batch
            scores, motion = self(state)
            errors = (motion[..., :2] - path[:, None]).norm(dim=-1).mean(2)
            self.log("val_min_ade", errors.amin(1).mean())
            self.log("val_mode_acc", (scores.argmax(1) == mode).float().mean())

    trainer = make_trainer(max_epochs=8)
    trainer.fit(MotionModel(), train, val)
    return {name: trainer.callback_metrics[name] for name in ("val_min_ade", "val_mode_acc")}


def steer(position, action):
    """Move left or right along a line. The reward is highest at its center."""
    position = (position + 0.2 * (2 * action - 1)).clamp(-2, 2)
    return position, 0.2 * (1 - position.abs())


class Rollouts(IterableDataset):
    """Five-step rollouts of the current policy. Every fourth one starts from a new position."""

    def __init__(self, policy, keep_every_next_state):
        self.policy, self.keep_every_next_state = policy, keep_every_next_state

    def __len__(self):
        return 60

    def __iter__(self):
        for index in range(len(self)):
            if index % 4 == 0:
                state = 4 * torch.rand(1) - 2
            transitions = []
            for _ in range(5):
                with torch.no_grad():
                    action = torch.multinomial(self.policy(state).softmax(-1), 1)
                next_state, reward = steer(state, action)
                transitions.append((state, action, reward, next_state))
                state = next_state
            *columns, next_states = (torch.stack(c) for c in zip(*transitions, strict=True))
            yield *columns, next_states if self.keep_every_next_state else next_state


@report(
    "https://github.com/seungeunrho/minimalRL/issues/7",
    "spotted an error in the DQN / actor-critic implementation, you are right thanks, fixed "
    "(pytorch)",
)
def rollout_bootstraps_from_its_last_state(make_trainer, mended):
    """A batch holds only the rollout's last next state, whose value enters every TD target."""

    class ActorCritic(AdamModule):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = mlp(1, 32, 2), mlp(1, 32, 1)

        def training_step(self, batch):
            states, actions, rewards, next_states = batch
            with torch.no_grad():
                td_target = rewards + 0.9 * self.critic(next_states)
            values = self.critic(states)
            log_prob = self.actor(states).log_softmax(1).gather(1, actions)
            policy_loss = -(log_prob * (td_target - values.detach())).mean()
            loss = policy_loss + F.smooth_l1_loss(values, td_target)
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            position, score = batch[0], 0
            for _ in range(20):
                action = torch.multinomial(self.actor(position).softmax(1), 1)
                position, reward = steer(position, action)
                score = score + reward.mean()
            self.log("avg_score", score)

    model = ActorCritic()
    train = DataLoader(Rollouts(model.actor, keep_every_next_state=mended), batch_size=None)
    val = DataLoader(TensorDataset(torch.linspace(-2, 2, 128)[:, None]), 128)
    trainer = make_trainer(max_epochs=5)
    trainer.fit(model, train, val)
    return {"avg_score": trainer.callback_metrics["avg_score"]}
