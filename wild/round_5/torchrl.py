"""TorchRL's loss modules, which learn to steer a point to the origin."""

import lightning
import torch
from lightning import seed_everything
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchrl.data import Bounded, LazyTensorStorage, OneHot, ReplayBuffer
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import (
    MLP,
    EGreedyModule,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss, SoftUpdate
from torchrl.objectives.value import GAE

from wild.round_3._training import fit

HORIZON, DISCOUNT = 16, 0.9
COMPASS = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])


@torch.no_grad()
def episodes(policy, count, exploration=ExplorationType.RANDOM):
    """An action is a velocity, or one of four directions. The reward is minus the distance."""
    place, steps = 2 * torch.rand(count, 2) - 1, []
    for time in range(1, HORIZON + 1):
        with set_exploration_type(exploration):
            step = policy(TensorDict(observation=place, batch_size=[count]))
        action = step["action"].float()
        velocity = action @ COMPASS if action.shape[1] == len(COMPASS) else action
        place = (place + 0.2 * velocity).clamp(-1.5, 1.5)
        step["next"] = {
            "observation": place,
            "reward": -place.norm(dim=1, keepdim=True),
            "done": torch.full((count, 1), time == HORIZON),
            "terminated": torch.zeros(count, 1, dtype=torch.bool),
        }
        steps.append(step)
    return torch.stack(steps, 1)


class Experience(IterableDataset):
    def __init__(self, collect):
        self.collect = collect

    def __iter__(self):
        return self.collect()


class Agent(lightning.LightningModule):
    def __init__(self, objective, lr, updater=None):
        super().__init__()
        self.objective, self.lr, self.updater = objective, lr, updater

    def training_step(self, batch):
        terms = {k: v for k, v in self.objective(batch).items() if k.startswith("loss")}
        self.log_dict(terms, batch_size=len(batch))
        return sum(terms.values())

    def on_train_batch_end(self, *_):
        if self.updater:
            self.updater.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.objective.parameters(), lr=self.lr)


def train(agent, policy, collect, epochs, **settings):
    def reward():
        return episodes(policy, 256, ExplorationType.DETERMINISTIC)["next", "reward"].mean().item()

    untrained = reward()
    loader = DataLoader(Experience(collect), batch_size=None, collate_fn=lambda batch: batch)
    fit(agent, loader, epochs=epochs, **settings)
    return {"reward": reward(), "untrained": untrained}


def replay(policy):
    buffer = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=128)

    def collect():
        buffer.extend(episodes(policy, 32).reshape(-1))
        for _ in range(25):
            yield buffer.sample()

    return collect


def network(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[64, 64])


def gaussian_actor():
    body = nn.Sequential(network(2, 4), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=Bounded(-1, 1, (2,)),
        distribution_class=TanhNormal,
        return_log_prob=True,
    )


def deep_q():
    seed_everything(0)
    policy = QValueActor(network(2, 4), in_keys=["observation"], spec=OneHot(4))
    explorer = TensorDictSequential(policy, EGreedyModule(OneHot(4), eps_init=0.3, eps_end=0.3))
    objective = DQNLoss(policy, action_space="one_hot")
    objective.make_value_estimator(gamma=DISCOUNT)
    agent = Agent(objective, 2e-3, SoftUpdate(objective, eps=0.95))
    return train(agent, policy, replay(explorer), epochs=20)


def soft_actor_critic():
    seed_everything(1)
    policy = gaussian_actor()
    critic = ValueOperator(network(4, 1), in_keys=["observation", "action"])
    objective = SACLoss(policy, critic, alpha_init=0.1)
    objective.make_value_estimator(gamma=DISCOUNT)
    agent = Agent(objective, 1e-3, SoftUpdate(objective, eps=0.98))
    return train(agent, policy, replay(policy), epochs=24)


def proximal():
    seed_everything(2)
    policy, critic = gaussian_actor(), ValueOperator(network(2, 1), in_keys=["observation"])
    advantage = GAE(gamma=DISCOUNT, lmbda=0.95, value_network=critic, average_gae=True)

    def collect():
        with torch.no_grad():
            frames = advantage(episodes(policy, 32)).reshape(-1)
        for _ in range(4):
            for rows in torch.randperm(len(frames)).split(128):
                yield frames[rows]

    agent = Agent(ClipPPOLoss(policy, critic), 3e-4)
    return train(agent, policy, collect, epochs=25, gradient_clip_val=1.0)


HEALTHY = {"deep_q": deep_q, "soft_actor_critic": soft_actor_critic, "proximal": proximal}
