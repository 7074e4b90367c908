"""Reports from reinforcement learning."""

import torch
import torch.nn.functional as F
from torch.distributions import Categorical

from scorecard.reports.registry import report
from scorecard.reports.round_7.parts import Learner, loader, mlp

LOOKS_INCORRECT = (
    "actor critic pytorch implementation looks incorrect, policy does not converge, here "
    "is what is wrong"
)
CHOICES = 4


def payoffs(states):
    """The reward of each choice: its own feature, on top of a level that the state sets."""
    return states[:, :CHOICES] + 4 + 2 * states[:, CHOICES:]


class ActorCritic(Learner):
    """Picks one choice in each state, and fits a critic to the reward."""

    def __init__(self):
        super().__init__(mlp(CHOICES + 1, 32, CHOICES), lr=1e-2)
        self.critic = mlp(CHOICES + 1, 32, 1)

    def training_step(self, batch, batch_idx):
        (states,) = batch
        policy = Categorical(logits=self(states))
        actions = policy.sample()
        rewards = payoffs(states).gather(1, actions[:, None])[:, 0]
        values = self.critic(states)[:, 0]
        policy_loss = -(self.advantages(rewards, values) * policy.log_prob(actions)).mean()
        value_loss = F.smooth_l1_loss(values, rewards)
        self.log_dict(
            {"policy_loss": policy_loss, "value_loss": value_loss, "reward": rewards.mean()}
        )
        return policy_loss + value_loss


def train_and_score(make_trainer, agent):
    states = loader((torch.randn(2048, CHOICES + 1),), 32, shuffle=True)
    make_trainer(max_epochs=4, limit_val_batches=0).fit(agent, states)
    fresh = torch.randn(2048, CHOICES + 1)
    expected = (agent(fresh).softmax(1) * payoffs(fresh)).sum(1)
    return {
        "regret": (payoffs(fresh).amax(1) - expected).mean(),
        "critic_error": (agent.critic(fresh)[:, 0] - expected).abs().mean(),
    }


@report("https://github.com/bentrevett/pytorch-rl/issues/2", LOOKS_INCORRECT, needs_intent=True)
def critic_trained_but_never_consulted(make_trainer, mended):
    """The policy loss uses raw returns, so the critic learns but has no effect on the actor."""

    class Agent(ActorCritic):
        def advantages(self, rewards, values):
            return rewards - values.detach() if mended else rewards

    return train_and_score(make_trainer, Agent())


@report("https://github.com/astariul/encode-attend-navigate-pytorch/pull/3", LOOKS_INCORRECT)
def policy_loss_also_trains_the_critic(make_trainer, mended):
    """The baseline is not detached, so the policy loss drags the critic away from the rewards."""

    class Agent(ActorCritic):
        def advantages(self, rewards, values):
            return rewards - (values.detach() if mended else values)

    return train_and_score(make_trainer, Agent())
