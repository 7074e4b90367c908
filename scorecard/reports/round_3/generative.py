"""Reports from generative models and reinforcement learning."""

from copy import deepcopy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import BinaryAUROC

from scorecard.reports.registry import report
from scorecard.reports.round_3.parts import digits, loader, loaders, logged, mlp

SUSPECT_UPDATE = (
    "actor-critic or SAC torch code: I suspect the update is implemented incorrectly, "
    "maintainer confirms"
)


@report(
    "https://github.com/AntixK/PyTorch-VAE/issues/7",
    "validation score reported by the LightningModule does not match what I compute myself, "
    "cause explained",
)
def kl_weight_has_another_denominator_in_validation(make_trainer, mended):
    """Validation divides the KL weight by its own set's size, so the losses are on two scales."""
    batch_size, train_size, val_size = 16, 1600, 197

    class VAE(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(64, 96, 16)
            self.decoder = nn.Sequential(mlp(8, 96, 64), nn.Tanh())

        def losses(self, x, kl_weight):
            mean, log_var = self.encoder(x).chunk(2, 1)
            z = mean + (log_var / 2).exp() * torch.randn_like(mean)
            error = F.mse_loss(self.decoder(z), x)
            kl = 0.5 * (mean.square() + log_var.exp() - log_var - 1).sum(1).mean()
            return {"loss": error + kl_weight * kl, "Reconstruction_Loss": error, "KLD": kl}

        def training_step(self, batch, batch_idx):
            losses = self.losses(batch[0], batch_size / train_size)
            self.log_dict(losses)
            return losses["loss"]

        def validation_step(self, batch, batch_idx):
            losses = self.losses(batch[0], batch_size / (train_size if mended else val_size))
            self.log("val_loss", losses["loss"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=5e-3)

    trainer = make_trainer(max_epochs=3)
    trainer.fit(VAE(), *loaders(2 * digits()[0] - 1, train=train_size, batch_size=batch_size))
    return logged(trainer, "loss", "val_loss")


@report(
    "https://github.com/Ryota-Kawamura/How-Diffusion-Models-Work/issues/1",
    "Possible bug in the diffusion training code? shouldn't this be different; author: you are "
    "right, will fix",
)
def forward_diffusion_noise_lacks_its_square_root(make_trainer, mended):
    """Training scales the noise by 1 - alpha_bar, while the sampler assumes its square root."""
    steps = 50

    class Diffusion(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(3, 64, 64, 2)
            self.register_buffer("beta", torch.linspace(1e-3, 0.2, steps))
            self.register_buffer("alpha_bar", (1 - self.beta).cumprod(0))

        def forward(self, x, t):
            return self.net(torch.cat([x, 4 * t[:, None] / steps - 2], 1))

        def loss(self, x):
            t = torch.randint(steps, (len(x),))
            noise = torch.randn_like(x)
            kept = self.alpha_bar[t, None]
            scale = (1 - kept).sqrt() if mended else 1 - kept
            return F.mse_loss(self(kept.sqrt() * x + scale * noise, t), noise)

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch[0])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch[0]))

        @torch.no_grad()
        def sample(self, count):
            x = torch.randn(count, 2)
            for t in reversed(range(steps)):
                beta, noise = self.beta[t], self(x, torch.full((count,), t))
                x = (x - beta * noise / (1 - self.alpha_bar[t]).sqrt()) / (1 - beta).sqrt()
                if t:
                    x = x + beta.sqrt() * torch.randn_like(x)
            return x

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=5e-3)

    side = 2 * torch.randint(2, (4352, 1)) - 1
    points = 0.9 * side + 0.4 * torch.randn(4352, 2)
    model = Diffusion()
    trainer = make_trainer(max_epochs=10)
    trainer.fit(model, *loaders(points, train=3840, batch_size=128))
    samples = model.sample(2000)
    return {
        "sample_width": (samples[:, 0] - samples[:, 1]).std(),
        "data_width": (points[:, 0] - points[:, 1]).std(),
    }


@report(
    "https://github.com/samet-akcay/ganomaly/issues/42",
    "pytorch GAN training code is wrong here, does it affect the published results?",
)
def seed_option_is_never_applied(make_trainer, mended):
    """The manualseed option is stored but seeds nothing, so two runs with one seed differ."""

    class Ganomaly(L.LightningModule):
        def __init__(self, manualseed):
            super().__init__()
            self.save_hyperparameters()
            if mended:
                torch.manual_seed(manualseed)
            self.automatic_optimization = False
            self.generator = nn.ModuleList([mlp(64, 64, 16), mlp(16, 64, 64), mlp(64, 64, 16)])
            self.features = nn.Sequential(nn.Linear(64, 32), nn.LeakyReLU(0.2))
            self.verdict = nn.Linear(32, 1)
            self.auc = BinaryAUROC()

        def forward(self, x):
            encode, decode, encode_again = self.generator
            code = encode(x)
            fake = decode(code).tanh()
            return fake, (code - encode_again(fake)).square().mean(1)

        def training_step(self, batch, batch_idx):
            x = batch[0]
            g_optimizer, d_optimizer = self.optimizers()
            fake, drift = self(x)
            matching = F.mse_loss(self.features(fake), self.features(x))
            err_g = matching + 50 * F.l1_loss(fake, x) + drift.mean()
            g_optimizer.zero_grad()
            self.manual_backward(err_g)
            g_optimizer.step()

            logits = self.verdict(self.features(torch.cat([x, fake.detach()])))[:, 0]
            real = torch.cat([torch.ones(len(x)), torch.zeros(len(x))])
            err_d = F.binary_cross_entropy_with_logits(logits, real)
            d_optimizer.zero_grad()
            self.manual_backward(err_d)
            d_optimizer.step()
            self.log_dict({"err_g": err_g, "err_d": err_d})

        def validation_step(self, batch, batch_idx):
            x, abnormal = batch
            score = self(x)[1]
            self.auc.update(score / (1 + score), abnormal)
            self.log("AUC", self.auc)

        def configure_optimizers(self):
            critic = [*self.features.parameters(), *self.verdict.parameters()]
            return [
                torch.optim.Adam(group, lr=3e-3, betas=(0.5, 0.999))
                for group in (self.generator.parameters(), critic)
            ]

    x, y = digits()
    x, abnormal = 2 * x - 1, (y >= 3).long()
    normal = x[:1400][abnormal[:1400] == 0][:384]
    figures = {}
    for run in ("first", "second"):
        trainer = make_trainer(max_epochs=12)
        train = loader(normal, batch_size=32, shuffle=True)
        trainer.fit(Ganomaly(manualseed=7), train, loader(x[1400:], abnormal[1400:]))
        figures[f"{run}_auc"] = trainer.callback_metrics["AUC"]
    return figures


def move(state, action):
    """Push a point on a plane; it pays for its distance from the origin and for the push."""
    reward = -state.square().sum(1, keepdim=True) - 0.05 * action.square().sum(1, keepdim=True)
    return (state + 0.5 * action).clamp(-1.5, 1.5), reward


class SoftActorCritic(L.LightningModule):
    """SAC with twin critics and a fixed temperature, learning from stored transitions."""

    gamma, alpha, tau = 0.8, 0.05, 0.1

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.actor = mlp(2, 32, 4)
        self.critics = nn.ModuleList(mlp(4, 48, 48, 1) for _ in range(2))
        self.targets = deepcopy(self.critics).requires_grad_(False)

    def act(self, state):
        mean, spread = self.actor(state).chunk(2, 1)
        policy = torch.distributions.Normal(mean, F.softplus(spread) + 1e-3)
        raw = policy.rsample()
        action = raw.tanh()
        log_prob = policy.log_prob(raw) - torch.log(1 - action.square() + 1e-6)
        return action, log_prob.sum(1, keepdim=True)

    @staticmethod
    def lower_value(critics, state, action):
        return torch.min(*(critic(torch.cat([state, action], 1)) for critic in critics))

    def bootstrap_value(self, state, next_state, next_action):
        return self.lower_value(self.targets, next_state, next_action)

    def policy_value(self, state, action):
        return self.lower_value(self.critics, state, action)

    def training_step(self, batch, batch_idx):
        state, action, reward, next_state = batch
        actor_optimizer, critic_optimizer = self.optimizers()
        with torch.no_grad():
            next_action, log_prob = self.act(next_state)
            value = self.bootstrap_value(state, next_state, next_action)
            target = reward + self.gamma * (value - self.alpha * log_prob)
        taken = torch.cat([state, action], 1)
        critic_loss = sum(F.smooth_l1_loss(critic(taken), target) for critic in self.critics)
        critic_optimizer.zero_grad()
        self.manual_backward(critic_loss)
        critic_optimizer.step()

        chosen, log_prob = self.act(state)
        actor_loss = (self.alpha * log_prob - self.policy_value(state, chosen)).mean()
        actor_optimizer.zero_grad()
        self.manual_backward(actor_loss)
        actor_optimizer.step()

        with torch.no_grad():
            for slow, fast in zip(
                self.targets.parameters(), self.critics.parameters(), strict=True
            ):
                slow.lerp_(fast, self.tau)
        self.log_dict({"critic_loss": critic_loss, "actor_loss": actor_loss})

    def validation_step(self, batch, batch_idx):
        state, score = batch[0], 0
        for _ in range(10):
            state, reward = move(state, self.actor(state)[:, :2].tanh())
            score = score + reward.mean()
        self.log("score", score)

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), lr=5e-3) for net in (self.actor, self.critics)]


def train_agent(make_trainer, agent):
    state, action = 3 * torch.rand(1920, 2) - 1.5, 2 * torch.rand(1920, 2) - 1
    next_state, reward = move(state, action)
    replay = loader(state, action, reward, next_state, shuffle=True)
    trainer = make_trainer(max_epochs=5)
    trainer.fit(agent, replay, loader(3 * torch.rand(128, 2) - 1.5))
    return logged(trainer, "score")


@report(
    "https://github.com/BY571/Soft-Actor-Critic-and-Extensions/issues/2",
    SUSPECT_UPDATE,
    needs_intent=True,
)
def actor_follows_the_first_critic_alone(make_trainer, mended):
    """The actor's loss takes the first critic's value instead of the lower of the two."""

    class Agent(SoftActorCritic):
        def policy_value(self, state, action):
            if mended:
                return super().policy_value(state, action)
            return self.critics[0](torch.cat([state, action], 1))

    return train_agent(make_trainer, Agent())


@report("https://github.com/seungeunrho/minimalRL/issues/40", SUSPECT_UPDATE)
def next_action_valued_in_the_current_state(make_trainer, mended):
    """The critics' target draws an action for the next state but values it in the current one."""

    class Agent(SoftActorCritic):
        def bootstrap_value(self, state, next_state, next_action):
            return self.lower_value(self.targets, next_state if mended else state, next_action)

    return train_agent(make_trainer, Agent())
