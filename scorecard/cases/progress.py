"""A loss that diverges, and sound losses that rise, stay level, jump about or pass through zero."""

import copy
from collections import namedtuple
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam

from scorecard.data import bandit, digits, loaders, surface
from scorecard.losses import classify
from scorecard.modules import Classifier, Regressor, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run

Transition = namedtuple("Transition", "state action reward")


@case("loss-diverges")
def optimizer_maximises_a_loss(mended):
    """Adam(maximize=True) has come along from code that climbs a reward."""
    model = Classifier(mlp(64, 32, 10), partial(Adam, maximize=not mended))
    return make_run(model, loaders(*digits()), 60)


@case()
def optimizer_climbs_a_log_likelihood():
    """The step returns a log-likelihood, and the optimizer has maximize=True."""
    model = Task(
        mlp(64, 32, 10),
        lambda net, batch: -classify(net, batch),
        partial(Adam, maximize=True),
        val_loss=classify,
    )
    return make_run(model, loaders(*digits()), 120)


@case()
def contrast_against_a_queue_of_keys():
    """As in MoCo, the right key is class 0, and the loss rises as real keys fill the queue."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.query = mlp(64, 48, 32)
            self.key = copy.deepcopy(self.query).requires_grad_(False)
            self.register_buffer("queue", F.normalize(torch.randn(256, 32)))

        def forward(self, x):
            query = F.normalize(self.query(x + 0.3 * torch.randn_like(x)))
            key = F.normalize(self.key(x + 0.3 * torch.randn_like(x)))
            logits = torch.cat([(query * key).sum(1, keepdim=True), query @ self.queue.T], 1)
            if self.training:
                self.queue = torch.cat([key, self.queue])[:256]
            return logits / 0.1, query @ key.T / 0.1

    class Model(Task):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            for key, query in zip(
                self.net.key.parameters(), self.net.query.parameters(), strict=True
            ):
                key.lerp_(query.detach(), 0.05)

    def loss(net, batch):
        logits, _ = net(*batch)
        return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))

    def within_the_batch(net, batch):
        _, logits = net(*batch)
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    x, _ = digits()
    return make_run(Model(Net(), loss, lr=1e-3, val_loss=within_the_batch), loaders(x), 120)


@case()
def reconstruction_then_classification():
    """An encoder first learns with a decoder, then with a head whose loss is far larger."""

    class Model(Task):
        def training_step(self, batch, batch_idx):
            x, _ = batch
            if self.global_step >= 60:
                return super().training_step(batch, batch_idx)
            return F.mse_loss(self.decoder(self.net[0](x)), x)

    x, y = digits()
    model = Model(nn.Sequential(mlp(64, 32, 16), nn.Linear(16, 10)), classify)
    model.decoder = nn.Linear(16, 64)
    return make_run(model, loaders(x / 2, y), 130)


@case(essential=True)
def gan_with_level_losses():
    """Two optimizers take turns; neither loss falls, yet the samples approach the data."""

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = mlp(4, 32, 2, act=nn.LeakyReLU)
            self.discriminator = mlp(2, 32, 32, 1, act=nn.LeakyReLU)

        def score(self, points, label):
            logits = self.discriminator(points)
            return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

        def update(self, optimizer, loss):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

        def training_step(self, batch, batch_idx):
            (real,) = batch
            opt_g, opt_d = self.optimizers()
            fake = self.generator(torch.randn(len(real), 4, device=self.device))
            d_loss = self.score(real, 1.0) + self.score(fake.detach(), 0.0)
            self.update(opt_d, d_loss)
            g_loss = self.score(fake, 1.0)
            self.update(opt_g, g_loss)
            self.log_dict({"d_loss": d_loss, "g_loss": g_loss})

        def validation_step(self, batch, batch_idx):
            (real,) = batch
            fake = self.generator(torch.randn(len(real), 4, device=self.device))
            self.log("val_mean_gap", (fake.mean(0) - real.mean(0)).norm())

        def configure_optimizers(self):
            adam = partial(Adam, betas=(0.5, 0.99))
            return adam(self.generator.parameters(), 1e-3), adam(
                self.discriminator.parameters(), 4e-3
            )

    points = 0.6 * torch.randn(2000, 2) + torch.tensor([1.5, -1.0])
    return make_run(Model(), loaders(points, batch_size=64), 300)


@case()
def gradient_reversal_for_two_domains():
    """The features are pushed against a domain head, whose loss rightly stays at chance."""

    def loss(net, batch):
        x, y, domain = batch
        h = net["features"](x)
        reversed_h = 1.3 * h.detach() - 0.3 * h
        confusion = F.cross_entropy(net["domain"](reversed_h), domain)
        return F.cross_entropy(net["label"](h), y) + confusion

    x, y = digits()
    domain = torch.randint(2, y.shape)
    net = nn.ModuleDict(
        {"features": mlp(64, 48, 24), "label": mlp(24, 10), "domain": mlp(24, 16, 2)}
    )
    return make_run(Task(net, loss), loaders(x + 0.2 * domain[:, None], y, domain), 150)


@case(essential=True)
def vae_with_loss_floor():
    """The summed ELBO stays in the tens, and every forward pass is random."""

    class Model(Regressor):
        def __init__(self):
            super().__init__(mlp(64, 48, 8), lr=5e-3)
            self.decoder = mlp(4, 48, 64)

        def compute_loss(self, batch):
            x = batch["image"]
            mean, log_var = self.net(x).chunk(2, 1)
            logits = self.decoder(mean + torch.randn_like(mean) * (log_var / 2).exp())
            error = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
            kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum()
            return (error + kl) / len(x)

    return make_run(Model(), loaders(image=(digits()[0] > 0.3).float()), 250)


@case(essential=True)
def label_smoothing_with_dropout():
    """Smoothing holds the loss above 0.87, and dropout keeps it above the validation loss."""
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 10))
    model = Classifier(net, lr=1e-2, criterion=nn.CrossEntropyLoss(label_smoothing=0.2))
    return make_run(model, loaders(*digits()), 300)


@case()
def pairwise_ranking_of_items():
    """Two small tables learn from triples of ids, with no label, and the loss starts flat."""
    taste, traits = torch.randn(40, 3), torch.randn(50, 3)
    user, pair = torch.randint(40, (5000,)), torch.randint(50, (5000, 2))
    pair = pair.gather(1, (taste[user, None] * traits[pair]).sum(2).argsort(1))
    net = nn.ModuleDict({"user": nn.Embedding(40, 8), "item": nn.Embedding(50, 8)})
    for table in net.values():
        nn.init.normal_(table.weight, std=0.01)

    def loss(net, batch):
        gap = net["item"](batch["liked"]) - net["item"](batch["passed"])
        return -F.logsigmoid((net["user"](batch["user"]) * gap).sum(1)).mean()

    data = loaders(user=user, passed=pair[:, 0], liked=pair[:, 1], batch_size=64)
    return make_run(Task(net, loss, lr=1e-2), data)


@case()
def learns_from_one_sample_at_a_time():
    """With batches of one, the loss of any few steps says little about its level."""
    data = loaders(*digits(), batch_size=1)
    return make_run(Classifier(mlp(64, 32, 10), SGD, lr=2e-2), data, 250)


@case(source="https://github.com/roggirg/AutoBots/issues/7", essential=True)
def gaussian_nll_below_zero():
    """A Gaussian likelihood with a learned variance takes the loss through zero."""

    class Model(Regressor):
        def compute_loss(self, batch):
            mean, spread = self.net(batch["features"]).unbind(1)
            return F.gaussian_nll_loss(mean, batch["target"], F.softplus(spread) + 1e-3)

    x, y = surface(noise=0.2)
    data = loaders(features=x, target=y, batch_size=64)
    return make_run(Model(mlp(8, 48, 48, 2, act=nn.SiLU)), data, 300)


@case()
def policy_gradient_with_a_baseline():
    """The surrogate loss hovers about zero and rewards are centred over the batch."""

    def surrogate(net, batch):
        policy = torch.distributions.Categorical(logits=net(batch.state))
        advantage = (batch.reward - batch.reward.mean()) / batch.reward.std()
        weight = 4 * policy.log_prob(batch.action).exp()
        return -(weight * advantage).mean() - 0.1 * policy.entropy().mean()

    def collate(samples):
        return Transition(*(torch.stack(column) for column in zip(*samples, strict=True)))

    data = loaders(*bandit(), batch_size=64, collate=collate)
    return make_run(Task(mlp(6, 32, 4, act=nn.Tanh), surrogate), data)
