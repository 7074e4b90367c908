"""Reinforcement learning and recommendation."""

import math
import random
from collections import deque

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.utils.data import DataLoader, IterableDataset

from scorecard.reports.registry import report
from scorecard.reports.round_1.parts import AdamModule, loader, loaders, mlp

RL_QUERY = (
    "reinforcement learning agent does not improve, I found the mistake in the implementation "
    "pytorch"
)
RECOMMENDER_QUERY = "recommendation model pytorch, bug in code makes the published numbers invalid"

GOAL, PIT, WALL = 15, 5, 10
STARTS = [cell for cell in range(16) if cell not in (GOAL, PIT, WALL)]


class Experience(IterableDataset):
    """Yields ``count`` fresh results of ``draw`` in each epoch."""

    def __init__(self, draw, count):
        self.draw, self.count = draw, count

    def __iter__(self):
        return (self.draw() for _ in range(self.count))


def move(cell, action):
    """The next cell of a 4 by 4 grid, the reward, and whether the game is over."""
    down, right = ((-1, 0), (1, 0), (0, -1), (0, 1))[action]
    reached = 4 * min(max(cell // 4 + down, 0), 3) + min(max(cell % 4 + right, 0), 3)
    reached = cell if reached == WALL else reached
    return reached, {GOAL: 1.0, PIT: -1.0}.get(reached, -0.1), reached in (GOAL, PIT)


@report(
    "https://github.com/mingen-pan/Reinforcement-Learning-Q-learning-Gridworld-Pytorch/pull/2",
    RL_QUERY,
)
def volatile_no_longer_cuts_the_q_target(make_trainer, mended):
    """The next states are marked volatile, which does nothing, so the Q target gets gradients."""
    boards = torch.eye(16)

    class QLearning(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mlp(16, 64, 64, 4)
            self.memory, self.cell = deque(maxlen=2000), STARTS[0]
            self.steps_with_live_target = 0

        @torch.no_grad()
        def greedy(self, cell):
            return self.model(boards[cell]).argmax().item()

        def play(self, n_moves):
            epsilon = max(0.1, 1 - self.global_step / 250)
            for _ in range(n_moves):
                explore = random.random() < epsilon
                action = random.randrange(4) if explore else self.greedy(self.cell)
                reached, reward, over = move(self.cell, action)
                self.memory.append((self.cell, action, reached, reward, over))
                self.cell = random.choice(STARTS) if over else reached

        def replay(self):
            self.play(4)
            columns = zip(*random.sample(self.memory, 40), strict=True)
            cell, action, reached, reward, over = map(torch.tensor, columns)
            return boards[cell], action, boards[reached], reward, over

        def training_step(self, batch, _):
            state, action, new_state, reward, over = batch
            chosen = self.model(state).gather(1, action[:, None])[:, 0]
            if mended:
                with torch.no_grad():
                    next_q = self.model(new_state)
            else:
                next_q = self.model(Variable(new_state, volatile=True))
            loss = F.mse_loss(chosen, reward + 0.9 * next_q.amax(1) * ~over)
            self.log("loss", loss)
            self.steps_with_live_target += next_q.requires_grad
            return loss

        def validation_step(self, batch, _):
            returns = []
            for cell in batch[0].tolist():
                returns.append(0.0)
                for _ in range(10):
                    cell, reward, over = move(cell, self.greedy(cell))
                    returns[-1] += reward
                    if over:
                        break
            self.log("val_reward", sum(returns) / len(returns))

        def configure_optimizers(self):
            optimizer = torch.optim.RMSprop(self.parameters(), lr=3e-3, alpha=0.9)
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7)]

    model = QLearning()
    model.play(800)
    train = DataLoader(Experience(model.replay, 40), batch_size=None)
    trainer = make_trainer(max_epochs=7, gradient_clip_val=1, gradient_clip_algorithm="value")
    trainer.fit(model, train, loader(torch.tensor(STARTS)))

    best = [0.0] * 16
    for _ in range(20):
        for cell in STARTS:
            best[cell] = max(r + 0.9 * best[c] for c, r, _ in (move(cell, a) for a in range(4)))
    error = F.l1_loss(model.model(boards).amax(1)[STARTS], torch.tensor(best)[STARTS])
    return {
        "val_reward": trainer.callback_metrics["val_reward"],
        "value_error": error.item(),
        "steps_with_gradient_through_target": model.steps_with_live_target,
    }


def push_cart(state, action):
    """The cart and pole one tick later."""
    x, speed, angle, spin = state
    sin, cos = math.sin(angle), math.cos(angle)
    thrust = (20 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    twist = (9.8 * sin - cos * thrust) / (2 / 3 - cos**2 / 22)
    push = thrust - twist * cos / 22
    return x + 0.02 * speed, speed + 0.02 * push, angle + 0.02 * spin, spin + 0.02 * twist


@report("https://github.com/pytorch/examples/issues/512", RL_QUERY)
def running_reward_averages_the_step_index(make_trainer, mended):
    """REINFORCE's running reward is fed the episode's last step index in place of its reward."""

    class Reinforce(AdamModule):
        lr = 1e-2

        def __init__(self):
            super().__init__()
            self.policy = mlp(4, 32, 2)
            self.running_reward, self.earned = 10.0, []

        @torch.no_grad()
        def episode(self):
            state, steps = tuple(random.uniform(-0.05, 0.05) for _ in range(4)), []
            while len(steps) < 100 and abs(state[0]) < 2.4 and abs(state[2]) < 0.21:
                seen = (state[0], state[1], 10 * state[2], state[3])
                action = int(random.random() < self.policy(torch.tensor(seen)).softmax(0)[1])
                steps.append((seen, action, 1.0))
                state = push_cart(state, action)
            return tuple(map(torch.tensor, zip(*steps, strict=True)))

        def training_step(self, batch, _):
            states, actions, rewards = batch
            returns, ep_reward = [0.0], rewards.sum().item()
            for reward in reversed(rewards.tolist()):
                returns.append(reward + 0.99 * returns[-1])
            returns = torch.tensor(returns[:0:-1])
            returns = (returns - returns.mean()) / (returns.std() + 1e-7)
            chosen = torch.distributions.Categorical(logits=self.policy(states)).log_prob(actions)
            loss = -(chosen * returns).sum()
            t = len(rewards) - 1
            self.running_reward += 0.01 * ((ep_reward if mended else t) - self.running_reward)
            self.earned.append(ep_reward)
            self.log_dict({"policy_loss": loss, "running_reward": self.running_reward})
            return loss

        def validation_step(self, batch, _):
            self.log("val_reward", batch[2].sum(), batch_size=1)

    model = Reinforce()
    train, val = (DataLoader(Experience(model.episode, n), batch_size=None) for n in (30, 5))
    trainer = make_trainer(max_epochs=4)
    trainer.fit(model, train, val)
    true = 10.0
    for reward in model.earned:
        true += 0.01 * (reward - true)
    return {
        "shown_running_reward": model.running_reward,
        "true_running_reward": true,
        "val_reward": trainer.callback_metrics["val_reward"],
    }


@report("https://github.com/recommenders-team/recommenders/pull/2359", RECOMMENDER_QUERY)
def rbm_recommends_from_the_held_out_items(make_trainer, mended):
    """An RBM is given the held-out ratings as input, then scored on recommending those items."""
    taste = torch.randn(640, 12) @ torch.randn(12, 80) / 1.5 + 0.5 * torch.randn(80)
    liked = torch.rand(640, 80) < (taste - 2).sigmoid()
    hidden = torch.rand(640, 80) < 0.25
    known, held_out = (liked & ~hidden).float(), (liked & hidden).float()

    class RBM(AdamModule):
        lr = 1e-2

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(0.05 * torch.randn(80, 64))
            self.visible_bias = nn.Parameter(known.mean(0).logit(1e-3))
            self.hidden_bias = nn.Parameter(torch.zeros(64))

        def forward(self, visible, sample=False):
            units = (visible @ self.weight + self.hidden_bias).sigmoid()
            units = units.bernoulli() if sample else units
            return (units @ self.weight.T + self.visible_bias).sigmoid()

        def free_energy(self, visible):
            units = F.softplus(visible @ self.weight + self.hidden_bias).sum(1)
            return -(visible @ self.visible_bias + units).mean()

        def training_step(self, batch, _):
            with torch.no_grad():
                rebuilt = self(batch[0], sample=True)
            self.log("train_rmse", F.mse_loss(rebuilt, batch[0]).sqrt())
            return self.free_energy(batch[0]) - self.free_energy(rebuilt.bernoulli())

        def mean_average_precision(self, given, seen, relevant):
            top = self(given).masked_fill(seen > 0, -1).topk(10).indices
            hits = relevant.gather(1, top)
            precision = hits.cumsum(1) / torch.arange(1, 11)
            return ((precision * hits).sum(1) / relevant.sum(1).clamp(max=10)).mean()

        def validation_step(self, batch, _):
            seen, relevant = batch
            given = seen if mended else relevant
            self.log("val_map", self.mean_average_precision(given, seen, relevant))

    scored = held_out.sum(1) > 0
    seen, relevant = known[scored], held_out[scored]
    model = RBM()
    trainer = make_trainer(max_epochs=12)
    trainer.fit(model, loader(known, shuffle=True), loader(seen, relevant, batch_size=128))
    return {
        "shown_map": trainer.callback_metrics["val_map"],
        "true_map": model.mean_average_precision(seen, seen, relevant).item(),
    }


@report("https://github.com/facebookresearch/RPG_KDD2025/issues/3", RECOMMENDER_QUERY)
def beam_sweep_sets_an_unread_attribute(make_trainer, mended):
    """A sweep sets the model's beam count, but decoding reads the default from the config."""
    config = {"num_beams": 20, "n_edges": 6, "propagation_steps": 2}
    n_items, n_digits, n_codes = 600, 4, 8
    places = torch.rand(n_items, n_digits)
    codes = (places * n_codes).long() + n_codes * torch.arange(n_digits)
    neighbours = torch.cdist(places, places).argsort(1)
    visits = [torch.randint(n_items, (1900,))]
    for _ in range(4):
        visits.append(neighbours[visits[-1], torch.randint(1, 9, (1900,))])
    visits = torch.stack(visits, 1)

    class Recommender(AdamModule):
        lr = 1e-2

        def __init__(self):
            super().__init__()
            self.config = config
            self.n_edges, self.propagation_steps = config["n_edges"], config["propagation_steps"]
            if mended:
                self.num_beams = config["num_beams"]
            self.embedding = nn.Embedding(n_digits * n_codes, 32)
            self.encoder = nn.GRU(32, 48, batch_first=True)
            self.heads = nn.Linear(48, n_digits * n_codes)

        def forward(self, history):
            states = self.encoder(self.embedding(codes[history]).mean(2))[0]
            return self.heads(states[:, -1]).unflatten(1, (n_digits, -1)).log_softmax(2).flatten(1)

        def generate(self, history):
            num_beams = self.num_beams if mended else self.config["num_beams"]
            scores = self(history)[:, codes].sum(2)
            beams = torch.rand_like(scores).topk(num_beams).indices
            for _ in range(self.propagation_steps):
                reached = neighbours[:, : self.n_edges][beams].flatten(1)
                visited = torch.zeros_like(scores, dtype=torch.bool).scatter(1, reached, True)
                beams = scores.masked_fill(~visited, -1e9).topk(num_beams).indices
            return beams[:, :10]

        def training_step(self, batch, _):
            loss = -self(batch[0]).gather(1, codes[batch[1]]).mean()
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, _):
            hits = (self.generate(batch[0]) == batch[1][:, None]).float()
            self.log("recall@10", hits.sum(1).mean())
            self.log("ndcg@10", (hits / torch.arange(2, 12).log2()).sum(1).mean())

    train, val = loaders(visits[:, :-1], visits[:, -1], n_train=1536, batch_size=64)
    model = Recommender()
    trainer = make_trainer(max_epochs=6)
    trainer.fit(model, train, val)
    recalls = {}
    for num_beams in (10, 20, 100):
        model.num_beams = num_beams
        torch.manual_seed(0)
        shown = trainer.validate(model, val, verbose=False)[0]
        recalls[f"recall_with_{num_beams}_beams"] = shown["recall@10"]
    return recalls
