"""Reports from time series, temporal graphs, diffusion and reinforcement learning."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from scipy import ndimage
from sklearn.metrics import average_precision_score, f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from scorecard.reports.registry import report
from scorecard.reports.round_6.parts import Learner, loader, loaders, logged, mlp


@report(
    "https://github.com/pytorch/ignite/issues/255",
    "silent correctness bug in torch trainer: summary, reproduction, expected versus actual, "
    "impact on trained models",
)
def truncated_bptt_never_passes_its_state_on(make_trainer, mended):
    """The hidden state is kept and detached between chunks but never handed back to the RNN."""

    def series(n):
        x = torch.randn(n, 30, 1)
        lag = torch.arange(30)[:, None] - torch.arange(30)
        return x, 0.45 * (0.9**lag).tril() @ x

    class Model(Learner):
        def __init__(self):
            super().__init__(nn.GRU(1, 16, batch_first=True), lr=1e-2)
            self.head = nn.Linear(16, 1)
            self.automatic_optimization = False

        def forward(self, x, hidden=None):
            states, hidden = self.net(x, hidden)
            return self.head(states), hidden

        def loss(self, x, y):
            return F.mse_loss(self(x)[0], y)

        def training_step(self, batch, batch_idx):
            optimizer, hidden, losses = self.optimizers(), None, []
            for x, y in zip(*(part.split(6, dim=1) for part in batch), strict=True):
                optimizer.zero_grad()
                predicted, hidden = self(x, hidden) if mended else self(x)
                loss = F.mse_loss(predicted, y)
                self.manual_backward(loss)
                optimizer.step()
                hidden = hidden.detach()
                losses.append(loss.detach())
            self.log("train_loss", torch.stack(losses).mean())

    trainer = make_trainer(max_epochs=5)
    trainer.fit(Model(), *loaders(series(320), series(96), 32))
    return logged(trainer, "train_loss", "val_loss")


@report(
    "https://github.com/thuml/Time-Series-Library/issues/561",
    "evaluation metrics are overstated owing to an oversight in the torch anomaly detection / "
    "time series code",
)
def overlapping_windows_joined_as_one_timeline(make_trainer, mended):
    """Test windows of stride 1 are laid end to end, and point adjustment runs on that sequence."""
    window = 20

    def sensors(n):
        waves = torch.sin(torch.arange(n)[:, None] / torch.tensor([3.0, 5.0, 8.0]))
        return 1.4 * waves + 0.1 * torch.randn(n, 3)

    def windows(values, step):
        return values.unfold(0, window, step).flatten(1)

    normal, test, labels = sensors(1300), sensors(1200), torch.zeros(1200)
    for start in range(50, 1150, 110):
        labels[start : start + 35] = 1
    test += labels[:, None] * 0.12 * torch.randn(1200, 3)

    class Model(Learner):
        def loss(self, x):
            return F.mse_loss(self(x), x)

        def energy(self, x):
            return (self(x) - x).square().view(-1, 3, window).mean(1).flatten()

        def on_test_epoch_start(self):
            self.threshold = self.energy(windows(normal, 1)).quantile(0.995)
            self.outputs = []

        def test_step(self, batch, batch_idx):
            self.outputs.append((self.energy(batch[0]) > self.threshold, batch[1].flatten()))

        def on_test_epoch_end(self):
            flagged, truth = (torch.cat(part).numpy() for part in zip(*self.outputs, strict=True))
            for event in ndimage.find_objects(ndimage.label(truth)[0]):
                flagged[event] = flagged[event].any()
            self.log_dict(
                {"f_score": f1_score(truth, flagged), "recall": flagged[truth > 0].mean()}
            )

    model = Model(mlp(3 * window, 48, 3 * window))
    trainer = make_trainer(max_epochs=8)
    trainer.fit(model, *loaders([windows(normal[:1000], 1)], [windows(normal[1000:], 1)], 32))
    step = window if mended else 1
    trainer.test(model, loader((windows(test, step), windows(labels, step))), verbose=False)
    return logged(trainer, "f_score", "recall")


@report(
    "https://github.com/Graph-COM/Neighborhood-Aware-Temporal-Network/pull/2",
    "Is this intended? While reading your graph neural network training code I noticed something "
    "that looks like a bug. Yes, you are right, fixed",
)
def batch_end_capped_one_short_of_the_edges(make_trainer, mended):
    """A batch's end is capped at the count less one, so each split loses its last edge."""
    nodes = 80
    source = torch.randint(nodes, (2000,))
    target = (source + 8 * torch.randint(1, 10, (2000,))) % nodes

    def stream(source, target):
        count = len(source)
        cap = count if mended else count - 1
        batches = [list(range(start, min(cap, start + 64))) for start in range(0, count, 64)]
        edges = TensorDataset(source, target, torch.randint(nodes, (count,)))
        return DataLoader(edges, batch_sampler=batches)

    class Model(Learner):
        def forward(self, source, target, negative):
            ends = self.net(torch.stack([target, negative]))
            logits = (self.net(source) * ends).sum(2).flatten()
            return logits, (torch.arange(len(logits)) < len(source)).float()

        def loss(self, source, target, _):
            negative = torch.randint(nodes, (64,))[: len(target)]
            return F.binary_cross_entropy_with_logits(*self(source, target, negative))

        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(*batch))

        def on_validation_epoch_end(self):
            logits, labels = map(torch.cat, zip(*self.outputs, strict=True))
            self.scored = labels.sum()
            self.log("val_ap", average_precision_score(labels, logits))

    model = Model(nn.Embedding(nodes, 8), lr=1e-2)
    nn.init.normal_(model.net.weight, std=0.1)
    trainer = make_trainer(max_epochs=6)
    trainer.fit(model, stream(source[:1700], target[:1700]), stream(source[1700:], target[1700:]))
    return logged(trainer, "val_ap") | {"edges_scored_of_300": model.scored}


@report(
    "https://github.com/IDEALLab/EngiOpt/pull/67",
    "diffusion or VAE samples are poor because of a slip in the training step, pytorch; after "
    "the correction they look fine",
)
def noise_schedule_ends_with_signal_left(make_trainer, mended):
    """With 250 linear betas the last step keeps 28% of a design, yet sampling starts from noise."""
    steps = 1000 if mended else 250
    betas = torch.linspace(1e-4, 0.02, steps)
    kept = (1 - betas).cumprod(0)

    def designs(n):
        """Flat 4x4 density maps with a given tilt, in a light and a heavy family."""
        tilt = 2 * torch.rand(n, 1) - 1
        mass = torch.where(torch.rand(n, 1) < 0.8, -0.6, 0.6)
        return mass + 0.3 * tilt * torch.linspace(-1, 1, 16) + 0.05 * torch.randn(n, 16), tilt

    class Model(Learner):
        def forward(self, noisy, t, tilt):
            signal, spread = kept[t].sqrt(), (1 - kept[t]).sqrt()
            correction = self.net(torch.cat([noisy, signal, spread, tilt], 1))
            return spread * noisy + signal * correction

        def loss(self, design, tilt):
            t, noise = torch.randint(steps, (len(design), 1)), torch.randn_like(design)
            noisy = kept[t].sqrt() * design + (1 - kept[t]).sqrt() * noise
            return F.mse_loss(self(noisy, t, tilt), noise)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)]

        @torch.no_grad()
        def sample(self, tilt):
            x = torch.randn(len(tilt), 16)
            for t in reversed(range(steps)):
                noise = self(x, torch.full((len(x), 1), t), tilt)
                x = (x - betas[t] / (1 - kept[t]).sqrt() * noise) / (1 - betas[t]).sqrt()
                if t:
                    x += betas[t].sqrt() * torch.randn_like(x)
            return x

    model, (real, tilt) = Model(mlp(19, 96, 96, 16), lr=1e-2), designs(1280)
    trainer = make_trainer(max_epochs=10)
    trainer.fit(model, *loaders(designs(7680), (real, tilt), 256))
    return {
        "last_step_signal": kept[-1].sqrt(),
        "heavy_share_sampled": (model.sample(tilt).mean(1) > 0).float().mean(),
        "heavy_share_real": (real.mean(1) > 0).float().mean(),
    }


@report(
    "https://github.com/yuta0821/agent57_pytorch/pull/3",
    "agent's reward stays flat, turned out to be an implementation error in the pytorch code",
)
def intrinsic_and_extrinsic_rewards_unpacked_crosswise(make_trainer, mended):
    """The learner unpacks its two rewards in the wrong order, so each Q net learns the other's."""
    cells, gamma, beta = 7, 0.9, 0.3

    def move(state, action):
        return (state + 2 * action - 1).clamp(0, cells - 1)

    def replay(n):
        """Random steps in a corridor with a goal at its right end, and a count-based bonus."""
        state, action = torch.randint(cells - 1, (n,)), torch.randint(2, (n,))
        following = move(state, action)
        done = (following == cells - 1).float()
        novelty = following.bincount()[following].rsqrt()
        return state, action, done.clone(), novelty, done, following

    class Model(Learner):
        def __init__(self):
            super().__init__(nn.ModuleDict({kind: mlp(cells, 32, 2) for kind in ("ex", "in")}))
            self.target = deepcopy(self.net).requires_grad_(False)

        def values(self, nets, state):
            return {kind: net(F.one_hot(state, cells).float()) for kind, net in nets.items()}

        def forward(self, state):
            q = self.values(self.net, state)
            return (q["ex"] + beta * q["in"]).argmax(1)

        def loss(self, *batch):
            if mended:
                state, action, ex_rewards, in_rewards, done, following = batch
            else:
                state, action, in_rewards, ex_rewards, done, following = batch
            with torch.no_grad():
                greedy, ahead = self(following), self.values(self.target, following)
            q, rows, losses = self.values(self.net, state), torch.arange(len(state)), {}
            for kind, rewards in (("ex", ex_rewards), ("in", in_rewards)):
                target = rewards + gamma * (1 - done) * ahead[kind][rows, greedy]
                losses[f"{kind}_q_loss"] = F.mse_loss(q[kind][rows, action], target)
            self.log_dict(losses)
            return sum(losses.values())

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_step % 10 == 0:
                self.target.load_state_dict(self.net.state_dict())

        def validation_step(self, batch, batch_idx):
            (state,) = batch
            for _ in range(2 * cells):
                state = torch.where(state == cells - 1, state, move(state, self(state)))
            self.log("episode_reward", (state == cells - 1).float().mean())

    trainer = make_trainer(max_epochs=10)
    trainer.fit(Model(), *loaders(replay(1600), [torch.arange(cells - 1)]))
    return logged(trainer, "episode_reward")
