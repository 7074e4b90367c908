"""Healthy runs whose optimizer, schedule or course looks like a fault."""

import copy
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from scorecard.architectures import UNet, pretrained, wave_convnet
from scorecard.data import bandit, digits, loaders, strokes, waves
from scorecard.losses import action_value, classify, regress, segment
from scorecard.modules import Classifier, ManualTask, Task, each_step
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case()
def q_learning_with_a_target_network():
    """A copy that gets no gradient changes only every 25 steps, and the loss jumps when it does."""

    class Model(Task):
        def __init__(self):
            super().__init__(mlp(6, 48, 4), None, lr=5e-3)
            self.target = copy.deepcopy(self.net)

        def temporal_difference(self, batch):
            with torch.no_grad():
                goal = batch["reward"] + 0.5 * self.target(batch["following"]).amax(1)
            return action_value(self.net, (batch["state"], batch["action"], goal))

        def training_step(self, batch, batch_idx):
            if self.global_step % 25 == 0:
                self.target.load_state_dict(self.net.state_dict())
            return self.temporal_difference(batch)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.temporal_difference(batch))

        def configure_optimizers(self):
            return Adam(self.net.parameters(), self.lr)

    state, action, reward = bandit()
    following = 0.8 * state + 0.3 * torch.randn_like(state)
    data = loaders(state=state, action=action, reward=reward, following=following)
    return make_run(Model(), data, 240)


@case()
def actor_updated_every_third_batch():
    """The critic steps on every batch and the actor on every third, so it often stands still."""

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.actor = mlp(3, 24, 1).append(nn.Tanh())
            self.critic = mlp(4, 48, 1)

        def training_step(self, batch, batch_idx):
            state, action, reward = batch
            for_actor, for_critic = self.optimizers()
            for_critic.zero_grad()
            self.manual_backward(regress(self.critic, (torch.cat([state, action], 1), reward)))
            for_critic.step()
            if batch_idx % 3 == 2:
                for_actor.zero_grad()
                self.manual_backward(-self.critic(torch.cat([state, self.actor(state)], 1)).mean())
                for_actor.step()

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", regret(batch[0], self.actor(batch[0])).mean())

        def configure_optimizers(self):
            return Adam(self.actor.parameters(), 3e-3), Adam(self.critic.parameters(), 1e-2)

    def regret(state, action):
        return (action[:, 0] - 0.6 * state[:, 0].tanh()).square()

    state, action = torch.randn(2400, 3), 2 * torch.rand(2400, 1) - 1
    return make_run(Model(), loaders(state, action, -regret(state, action), batch_size=64), 320)


@case()
def accumulation_by_hand():
    """Gradients are kept across four batches on purpose, then applied and cleared."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx) / 4)
            if batch_idx % 4 == 3:
                self.optimizers().step()
                self.optimizers().zero_grad()

    data = loaders(*digits(), batch_size=8, n_train=1280)
    return make_run(Model(mlp(64, 48, 10), classify, lr=5e-3), data, 100)


@case()
def pure_bf16_with_ample_steps():
    """Weights are small and steps large enough for bfloat16, though a few round to nothing."""
    model = Classifier(mlp(64, 48, 10), lr=5e-3)
    return make_run(model, loaders(*digits()), precision="bf16-true")


@case()
def one_cycle_with_a_high_peak():
    """The rate climbs to 0.5 and falls to almost nothing, as the schedule intends."""
    cycle = each_step(lr_scheduler.OneCycleLR, 0.5, total_steps=200)
    net = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 10))
    model = Task(net, classify, partial(SGD, momentum=0.9), schedule=cycle)
    return make_run(model, loaders(*digits(), batch_size=64, n_train=1536))


@case()
def tiny_rate_for_a_summed_loss():
    """A rate of 8e-5 is right for SGD on a loss that is summed over 2,048 pixels."""

    def loss(net, batch):
        logits = net(batch["image"])
        return F.binary_cross_entropy_with_logits(logits, batch["mask"], reduction="sum")

    image, mask = strokes()
    model = Task(UNet(), loss, partial(SGD, momentum=0.9), lr=8e-5, val_loss=segment)
    return make_run(model, loaders(image=image, mask=mask), 150)


@case()
def gentle_fine_tuning():
    """A pretrained network adapts to dimmer images at a thirtieth of its first rate."""
    x, y = digits()
    net = pretrained(mlp(64, 64, 10), classify, x, y)
    return make_run(Classifier(net, AdamW, lr=3e-4), loaders(0.7 * x + 0.1, y), 250)


@case()
def cosine_with_warm_restarts():
    """The rate reaches almost zero every 50 steps and jumps back."""
    restarts = each_step(lr_scheduler.CosineAnnealingWarmRestarts, 50)
    model = Task(wave_convnet(), classify, lr=1e-2, schedule=restarts)
    return make_run(model, loaders(*waves()))


@case()
def plateau_scheduler_on_accuracy():
    """The scheduler maximises, rightly, and cuts the rate once accuracy has levelled off."""

    class Model(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.3, patience=1)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_acc"}]

    return make_run(Model(mlp(64, 48, 10), lr=1e-2), loaders(*digits(), batch_size=96), 280)


@case()
def training_loss_far_below_validation():
    """The training loss nears zero while the validation loss levels off without rising."""
    model = Classifier(mlp(64, 96, 10), partial(SGD, momentum=0.9, weight_decay=1e-3), lr=0.1)
    return make_run(model, loaders(*digits(), batch_size=64, n_train=640), 300)
