"""Models that learn from rewards or from a teacher."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader, IterableDataset

from scorecard.reports.registry import report

from .parts import Classifier, Learner, accuracy, digits, loader, logged, mlp, resnet, split

HORIZON = 8
GAMMA = 0.9
DISTILLATION = (
    "knowledge distillation pytorch student gains nothing, I believe the code is wrong here"
)


def starts(n):
    return torch.empty(n).uniform_(-1, 1)


def observe(position, time):
    return torch.stack([position, torch.full_like(position, time / HORIZON)], -1)


def move(position, action):
    """Step left, stay or step right on a line; the reward is highest at its centre."""
    position = (position + 0.25 * (action - 1)).clamp(-1.5, 1.5)
    return position, 0.5 - position.abs()


def advantages(rewards, values, decay=0.95):
    """Generalised advantage estimates of whole episodes, with time on the first axis."""
    estimates, running, following = torch.zeros_like(rewards), 0.0, 0.0
    for t in reversed(range(HORIZON)):
        running = rewards[t] + GAMMA * following - values[t] + GAMMA * decay * running
        estimates[t], following = running, values[t]
    return estimates


class Agent(Learner):
    """An actor and a critic, validated by the return of the sampled policy."""

    def __init__(self):
        super().__init__(mlp(2, 32, 3), 5e-3)
        self.critic = mlp(2, 32, 1)

    def policy(self, states):
        return Categorical(logits=self(states))

    @torch.no_grad()
    def play(self, position):
        """States, actions, log-probabilities and rewards, with time on the first axis."""
        steps = []
        for time in range(HORIZON):
            state = observe(position, time)
            policy = self.policy(state)
            action = policy.sample()
            position, reward = move(position, action)
            steps.append((state, action, policy.log_prob(action), reward))
        return [torch.stack(part) for part in zip(*steps, strict=True)]

    def validation_step(self, batch, batch_idx):
        self.log("episode_return", self.play(batch[0])[3].sum(0).mean())


@report(
    "https://github.com/kengz/SLM-Lab/pull/133",
    "agent never improves, tracked it down to a subtle error in the torch update code, "
    "reinforcement learning",
)
def log_probabilities_copied_out_of_the_graph(make_trainer, mended):
    """An episode's log-probabilities are joined with ``torch.tensor``, which drops their graph."""
    join = torch.stack if mended else torch.tensor

    class ActorCritic(Agent):
        def training_step(self, batch, batch_idx):
            position = batch[0][0]
            states, log_probs, rewards = [], [], []
            for time in range(HORIZON):
                states.append(observe(position, time))
                policy = self.policy(states[-1])
                action = policy.sample()
                log_probs.append(policy.log_prob(action))
                position, reward = move(position, action)
                rewards.append(reward)
            values = self.critic(torch.stack(states)).squeeze(1)
            gain = advantages(torch.stack(rewards), values.detach())
            policy_loss = -(join(log_probs) * gain).mean()
            value_loss = F.mse_loss(values, gain + values.detach())
            loss = policy_loss + value_loss
            self.log_dict({"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss})
            return loss

    train, val = split(starts(306), n_train=50, batch_size=1, val_batch_size=256)
    trainer = make_trainer(max_epochs=5)
    trainer.fit(ActorCritic(), train, val)
    return logged(trainer, "episode_return")


@report(
    "https://github.com/michaelnny/deep_rl_zoo/issues/5",
    "PPO or SAC pytorch implementation bug? I compared with the reference "
    "and returns go up after correcting it",
    needs_intent=True,
)
def advantages_recomputed_at_every_update(make_trainer, mended):
    """PPO's returns and advantages follow the changing critic instead of being fixed per unroll."""

    class Ppo(Agent):
        @torch.no_grad()
        def targets(self, states, rewards):
            values = self.critic(states).squeeze(-1)
            gain = advantages(rewards, values)
            return gain + values, (gain - gain.mean()) / (gain.std() + 1e-8)

        def training_step(self, batch, batch_idx):
            states, actions, old_log_probs, rewards, *fixed = batch
            returns, gain = fixed if mended else self.targets(states, rewards)
            policy = self.policy(states)
            ratio = (policy.log_prob(actions) - old_log_probs).exp()
            policy_loss = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
            value_loss = F.mse_loss(self.critic(states).squeeze(-1), returns)
            entropy = policy.entropy().mean()
            terms = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
            self.log_dict(terms, batch_size=actions.numel())
            return policy_loss + 0.5 * value_loss - 0.01 * entropy

    class Unrolls(IterableDataset):
        def __iter__(self):
            for _ in range(8):
                unroll = agent.play(starts(32))
                if mended:
                    unroll += agent.targets(unroll[0], unroll[3])
                for _ in range(4):
                    yield unroll

    agent = Ppo()
    trainer = make_trainer(max_epochs=5)
    trainer.fit(agent, DataLoader(Unrolls(), batch_size=None), loader(starts(256), batch_size=256))
    return logged(trainer, "episode_return", "value_loss")


def trained_teacher(train):
    teacher = resnet()
    optimizer = torch.optim.Adam(teacher.parameters(), 5e-3)
    for _ in range(2):
        for x, y, *_ in train:
            optimizer.zero_grad()
            F.cross_entropy(teacher(x), y).backward()
            optimizer.step()
    optimizer.zero_grad()
    return teacher.eval().requires_grad_(False)


class Student(Classifier):
    """Mixes the softened divergence from a teacher with cross-entropy on the labels."""

    def __init__(self, net, alpha, temperature):
        super().__init__(net)
        self.alpha = alpha
        self.temperature = temperature

    def distil(self, x, y, teacher_logits):
        logits, t = self(x), self.temperature
        soft = F.kl_div(
            (logits / t).log_softmax(1), (teacher_logits / t).softmax(1), reduction="batchmean"
        )
        loss = self.alpha * t * t * soft + (1 - self.alpha) * F.cross_entropy(logits, y)
        self.log_dict({"train_loss": loss, "train_acc": accuracy(logits, y)})
        return loss


@report("https://github.com/haitongli/knowledge-distillation-pytorch/issues/9", DISTILLATION)
def teacher_and_student_see_different_orders(make_trainer, mended):
    """The teacher's outputs are stored in one shuffled order and read back in another."""
    x, y = digits()
    train = loader(x[:1280], y[:1280], torch.arange(1280), shuffle=True)
    teacher = trained_teacher(train)
    by_batch, by_row = [], torch.empty(1280, 10)
    for images, _, rows in train:
        by_batch.append(teacher(images))
        by_row[rows] = by_batch[-1]

    class Distilled(Student):
        def training_step(self, batch, batch_idx):
            images, labels, rows = batch
            return self.distil(images, labels, by_row[rows] if mended else by_batch[batch_idx])

    model = Distilled(nn.Sequential(nn.Flatten(), mlp(64, 64, 10)), alpha=0.95, temperature=6)
    trainer = make_trainer(max_epochs=5)
    trainer.fit(model, train, loader(x[1280:], y[1280:], batch_size=64))
    return logged(trainer, "val_acc")


@report("https://github.com/haitongli/knowledge-distillation-pytorch/pull/16", DISTILLATION)
def teacher_outputs_fetched_ahead_by_batch(make_trainer, mended):
    """The teacher runs once before training, so its batches no longer match after a reshuffle."""
    train, val = split(*digits(), n_train=1280)
    teacher = trained_teacher(train)
    fetched = None if mended else [teacher(x) for x, _ in train]

    class Distilled(Student):
        def training_step(self, batch, batch_idx):
            x, y = batch
            return self.distil(x, y, teacher(x) if mended else fetched[batch_idx])

    cnn = nn.Sequential(
        nn.Conv2d(1, 12, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), mlp(192, 32, 10)
    )
    trainer = make_trainer(max_epochs=5)
    trainer.fit(Distilled(cnn, alpha=0.9, temperature=4), train, val)
    return logged(trainer, "val_acc")
