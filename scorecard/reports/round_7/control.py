"""Reports from reinforcement learning."""

import copy
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.data import DataLoader, TensorDataset

from scorecard.reports.registry import report
from scorecard.reports.round_7.parts import Learner, loader, mlp

CHANGED_LINE = (
    "possible bug in your pytorch PPO / SAC implementation, "
    "performance improves after I changed this line"
)


def clipped_objective(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


@report(
    "https://github.com/ZimmermanGroup/conformer-rl/issues/63",
    "pytorch agent reward never improves, found the bug, now it learns",
    needs_intent=True,
)
def curriculum_advances_on_the_latest_reward(make_trainer, mended):
    """The curriculum reads the last episode's reward, not the average, and moves on by luck."""
    torsions = 7
    best_angles = torch.randint(5, (torsions,))

    class Agent(Learner):
        def __init__(self):
            super().__init__(mlp(torsions, 32, 5), lr=1e-2)
            self.level, self.skill_at_promotion = 1, []

        def policy(self, states):
            return Categorical(logits=self(states))

        @torch.no_grad()
        def train_dataloader(self):
            states = torch.eye(torsions)[: self.level].repeat(128, 1, 1)
            actions = self.policy(states).sample()
            rewards = (actions == best_angles[: self.level]).all(1).float()
            self.rewards = rewards.tolist()
            return loader((states, actions, rewards), 64, shuffle=True)

        def loss(self, states, actions, rewards):
            policy = self.policy(states)
            gain = policy.log_prob(actions).sum(1) * (rewards - rewards.mean())
            return -gain.mean() - 0.01 * policy.entropy().mean()

        def on_train_epoch_end(self):
            average = fmean(self.rewards)
            self.log_dict({"reward": average, "level": float(self.level)})
            if (average if mended else self.rewards[-1]) > 0.7 and self.level < torsions:
                self.level += 2
                self.skill_at_promotion.append(average)

    agent = Agent()
    make_trainer(max_epochs=120, reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(
        agent
    )
    return {
        "lowest_reward_at_promotion": min(agent.skill_at_promotion),
        "level": agent.level,
        "final_reward": fmean(agent.rewards),
    }


@report(
    "https://github.com/p-christ/Deep-Reinforcement-Learning-Algorithms-with-PyTorch/pull/60",
    CHANGED_LINE,
)
def expectation_over_actions_taken_with_mean(make_trainer, mended):
    """Probability-weighted values are averaged, not summed, so the future all but vanishes."""
    cells, gamma, alpha = 6, 0.95, 0.01
    observe = torch.eye(cells)

    def step(cell, action):
        """Left, stay, right, or leave for a small reward. The far end pays in full."""
        after = (cell + torch.tensor([-1, 0, 1, 0])[action]).clamp(0, cells - 1)
        arrived, left = after == cells - 1, action == 3
        return after, 1.0 * arrived + 0.2 * left, (arrived | left).float()

    def expectation(logits, values):
        weighted = logits.softmax(1) * (values - alpha * logits.log_softmax(1))
        return weighted.sum(1) if mended else weighted.mean(1)

    class SAC(Learner):
        def __init__(self):
            super().__init__(mlp(cells, 32, 4))
            self.critics = nn.ModuleList(mlp(cells, 32, 4) for _ in range(2))
            self.targets = copy.deepcopy(self.critics).requires_grad_(False)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            state, action, reward, done, after = batch
            with torch.no_grad():
                ahead = torch.min(*(target(after) for target in self.targets))
                goal = reward + gamma * (1 - done) * expectation(self(after), ahead)
            values = [critic(state) for critic in self.critics]
            critic_loss = sum(F.mse_loss(q.gather(1, action[:, None])[:, 0], goal) for q in values)
            actor_loss = -expectation(self(state), torch.min(*values).detach()).mean()
            for optimizer, loss in zip(self.optimizers(), (critic_loss, actor_loss), strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
            with torch.no_grad():
                pairs = zip(self.targets.parameters(), self.critics.parameters(), strict=True)
                for slow, fast in pairs:
                    slow.lerp_(fast, 0.2)
            self.log_dict({"critic_loss": critic_loss, "actor_loss": actor_loss})

        def configure_optimizers(self):
            return [
                torch.optim.Adam(self.critics.parameters(), 1e-2),
                torch.optim.Adam(self.net.parameters(), 1e-3),
            ]

    cell, action = torch.randint(cells - 1, (1920,)), torch.randint(4, (1920,))
    after, reward, done = step(cell, action)
    replay = loader((observe[cell], action, reward, done, observe[after]), shuffle=True)
    agent = SAC()
    make_trainer(max_epochs=10, limit_val_batches=0).fit(agent, replay)
    cell, alive, total = torch.arange(cells - 1), torch.ones(cells - 1), 0
    with torch.no_grad():
        for _ in range(2 * cells):
            cell, reward, done = step(cell, agent(observe[cell]).argmax(1))
            total, alive = total + alive * reward, alive * (1 - done)
    return {"episode_return": total.mean()}


@report("https://github.com/MrSyee/pg-is-all-you-need/pull/7", CHANGED_LINE)
def flat_rewards_meet_a_column_of_values(make_trainer, mended):
    """Rewards and masks are stored flat and values as a column, so returns become a matrix."""
    horizon, envs = 8, 32

    class PPO(Learner):
        def __init__(self):
            super().__init__(mlp(1, 32, 1))
            self.critic = mlp(1, 32, 1)
            self.log_std = nn.Parameter(torch.tensor([-0.5]))

        def policy(self, state):
            return Normal(self(state), self.log_std.exp())

        @torch.no_grad()
        def train_dataloader(self):
            state, steps = 2 * torch.rand(envs, 1) - 1, []
            for time in range(horizon):
                policy = self.policy(state)
                action = policy.sample()
                after = (state + 0.3 * action.clamp(-1, 1)).clamp(-2, 2)
                reward = -after.square().sum(1)
                mask = torch.full((envs,), float(time < horizon - 1))
                if mended:
                    reward, mask = reward.reshape(-1, 1), mask.reshape(-1, 1)
                steps.append((state, action, policy.log_prob(action), reward, mask, after))
                state = after
            rollout = [torch.cat(column) for column in zip(*steps, strict=True)]
            self.episode_return = rollout[3].sum() / envs
            return loader(rollout, 32, shuffle=True)

        def loss(self, state, action, old_log_prob, reward, mask, after):
            value = self.critic(state)
            returns = reward + 0.9 * mask * self.critic(after).detach()
            log_prob = self.policy(state).log_prob(action)
            actor_loss = clipped_objective(log_prob, old_log_prob, returns - value.detach())
            return actor_loss + 0.5 * (returns - value).pow(2).mean()

        def on_train_epoch_end(self):
            self.log("episode_return", self.episode_return)

    agent = PPO()
    make_trainer(max_epochs=25, reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(agent)
    return {"episode_return": agent.episode_return}


@report("https://github.com/ikostrikov/pytorch-a2c-ppo-acktr-gail/pull/98", CHANGED_LINE)
def rollouts_joined_by_worker_and_unrolled_by_time(make_trainer, mended):
    """Minibatches list one worker after another, but the recurrent policy reads time first."""
    horizon, envs = 6, 64

    def collate(episodes):
        columns = zip(*episodes, strict=True)
        if mended:
            return [torch.stack(column, 1).flatten(0, 1) for column in columns]
        return [torch.cat(column) for column in columns]

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 32)
            self.actor, self.critic = nn.Linear(32, 3), nn.Linear(32, 1)

        def forward(self, observations):
            hidden = self.gru(observations.view(horizon, -1, 4))[0].flatten(0, 1)
            return self.actor(hidden), self.critic(hidden).squeeze(1)

    class PPO(Learner):
        @torch.no_grad()
        def train_dataloader(self):
            # A cue shows once, and the action that it names pays at every step.
            cue = torch.randint(3, (envs,))
            shown = torch.cat([cue[None], torch.full((horizon - 1, envs), 3)])
            observations = F.one_hot(shown, 4).float()
            logits, values = self(observations.flatten(0, 1))
            policy = Categorical(logits=logits.view(horizon, envs, 3))
            actions = policy.sample()
            rewards = (actions == cue).float()
            self.reward = rewards.mean()
            returns = rewards.clone()
            for time in reversed(range(horizon - 1)):
                returns[time] += 0.5 * returns[time + 1]
            advantages = returns - values.view(horizon, envs)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-5)
            rollout = observations, actions, policy.log_prob(actions), returns, advantages
            episodes = TensorDataset(*(column.transpose(0, 1) for column in rollout))
            return DataLoader(episodes, 8, shuffle=True, collate_fn=collate)

        def loss(self, observations, actions, old_log_probs, returns, advantages):
            logits, values = self(observations)
            policy = Categorical(logits=logits)
            actor_loss = clipped_objective(policy.log_prob(actions), old_log_probs, advantages)
            return actor_loss + 0.5 * F.mse_loss(values, returns) - 0.01 * policy.entropy().mean()

        def on_train_epoch_end(self):
            self.log("reward", self.reward)

    agent = PPO(Policy())
    trainer = make_trainer(
        max_epochs=20,
        reload_dataloaders_every_n_epochs=1,
        limit_val_batches=0,
        gradient_clip_val=0.5,
    )
    trainer.fit(agent)
    return {"reward_per_step": agent.reward}
