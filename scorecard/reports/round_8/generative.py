"""Reports from generative models."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.reports.registry import report
from scorecard.reports.round_7.parts import Learner, digits, loader, loaders, logged, mlp

POOR_SAMPLES = (
    "possible bug in VAE or normalizing flow pytorch implementation, samples poor, author "
    "confirms the mistake"
)
LATENT = 6


def images():
    """Training and validation digits in black and white, without labels."""
    return [((x > 0.5).float(),) for x, _ in digits()]


def log_normal(z, mean=0.0, log_var=None):
    """The log density of a diagonal Gaussian, up to a constant."""
    log_var = torch.zeros_like(z) if log_var is None else log_var
    return -0.5 * (log_var + (z - mean) ** 2 / log_var.exp()).sum(1)


class VAE(Learner):
    def __init__(self):
        super().__init__(mlp(LATENT, 48, 64), lr=5e-3)
        self.encoder = mlp(64, 48, 2 * LATENT)

    def encode(self, x):
        return self.encoder(x).chunk(2, 1)

    def draw(self, mean, log_var):
        return mean + (0.5 * log_var).exp() * torch.randn_like(mean)

    def surprise(self, z, x):
        return F.binary_cross_entropy_with_logits(self.net(z), x, reduction="none").sum(1)


@report(
    "https://github.com/Adversarial-Deep-Learning/code-soup/issues/69",
    "GAN generator does not learn, pytorch, there is a mistake in the training loop, should be",
)
def discriminator_gradients_never_cleared(make_trainer, mended):
    """Only the generator's gradients are zeroed, so the discriminator's pile up all run long."""

    class GAN(Learner):
        def __init__(self):
            super().__init__(mlp(4, 32, 2))
            self.discriminator = mlp(2, 32, 32, 1)
            self.automatic_optimization = False

        def verdict(self, points, label):
            logits = self.discriminator(points)
            return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

        def training_step(self, batch, batch_idx):
            (real,) = batch
            g_optimizer, d_optimizer = self.optimizers()
            fake = self(torch.randn(len(real), 4))
            if mended:
                self.discriminator.zero_grad()
            d_loss = self.verdict(real, 1.0) + self.verdict(fake.detach(), 0.0)
            self.manual_backward(d_loss)
            d_optimizer.step()
            self.net.zero_grad()
            g_loss = self.verdict(fake, 1.0)
            self.manual_backward(g_loss)
            g_optimizer.step()
            self.log_dict({"d_loss": d_loss, "g_loss": g_loss})

        def configure_optimizers(self):
            return [
                torch.optim.Adam(self.net.parameters(), 1e-3, betas=(0.5, 0.999)),
                torch.optim.Adam(self.discriminator.parameters(), 3e-3, betas=(0.5, 0.999)),
            ]

    real = torch.tensor([1.5, -1.0]) + 0.5 * torch.randn(2560, 2)
    model = GAN()
    make_trainer(max_epochs=10, limit_val_batches=0).fit(model, loader((real,), shuffle=True))
    fake = model(torch.randn(len(real), 4))
    return {"quantile_gap": (fake.sort(0).values - real.sort(0).values).abs().mean()}


@report("https://github.com/wohlert/semi-supervised-pytorch/issues/21", POOR_SAMPLES)
def log_determinant_summed_over_the_batch(make_trainer, mended):
    """Every sample is credited with the whole batch's log determinant, so the flow only expands."""

    class FlowVAE(VAE):
        def __init__(self):
            super().__init__()
            self.coupling = mlp(LATENT // 2, 16, LATENT)

        def terms(self, x):
            mean, log_var = self.encode(x)
            start = self.draw(mean, log_var)
            kept, moved = start.chunk(2, 1)
            shift, log_scale = self.coupling(kept).chunk(2, 1)
            log_scale = log_scale.tanh()
            z = torch.cat([kept, moved * log_scale.exp() + shift], 1)
            return self.surprise(z, x) + log_normal(start, mean, log_var) - log_normal(
                z
            ), log_scale.sum(1)

        def loss(self, x):
            cost, log_det = self.terms(x)
            return (cost - (log_det if mended else sum(log_det))).mean()

    train, val = images()
    model, trainer = FlowVAE(), make_trainer(max_epochs=10)
    trainer.fit(model, *loaders(train, val))
    cost, log_det = model.terms(*val)
    return logged(trainer, "val_loss") | {
        "true_loss": (cost - log_det).mean(),
        "log_det": log_det.mean(),
    }


@report("https://github.com/noegroup/stochastic_normalizing_flows/issues/1", POOR_SAMPLES)
def blend_weight_passed_in_place_of_the_image(make_trainer, mended):
    """A call omits the image, so the blend weight takes its place and steers the Langevin steps."""
    steps, size = 3, 0.05

    class LangevinVAE(VAE):
        def force(self, z, x, blend=1.0):
            """The gradient of the log prior plus ``blend`` times the log likelihood."""
            first, _, last = self.net
            hidden = first(z)
            residual = x - last(hidden.relu()).sigmoid()
            return blend * ((residual @ last.weight) * (hidden > 0)) @ first.weight - z

        def loss(self, x):
            mean, log_var = self.encode(x)
            z = self.draw(mean, log_var)
            work = log_normal(z, mean, log_var)
            for step in range(1, steps + 1):
                blend, noise = step / steps, torch.randn_like(z)
                force = self.force(z, x, blend) if mended else self.force(z, blend)
                after = z + size * force + (2 * size) ** 0.5 * noise
                back = (z - after - size * self.force(after, x, blend)) / (2 * size) ** 0.5
                work, z = work + log_normal(noise) - log_normal(back), after
            return (work + self.surprise(z, x) - log_normal(z)).mean()

    trainer = make_trainer(max_epochs=10)
    trainer.fit(LangevinVAE(), *loaders(*images()))
    return logged(trainer, "val_loss")


@report("https://github.com/masato-ka/airc-rl-agent/issues/43", POOR_SAMPLES)
def log_variance_squeezed_through_softplus(make_trainer, mended):
    """Softplus keeps the log variance positive, and that wide noise is also drawn at inference."""

    class StateEncoder(VAE):
        def __init__(self):
            super().__init__()
            self.spread = nn.Identity() if mended else nn.Softplus()

        def forward(self, x):
            mean, log_var = self.encode(x)
            log_var = self.spread(log_var)
            z = self.draw(mean, log_var) if self.training or not mended else mean
            return z, mean, log_var

        def loss(self, x):
            z, mean, log_var = self(x)
            divergence = 0.5 * (mean**2 + log_var.exp() - log_var - 1).sum(1)
            return (self.surprise(z, x) + divergence).mean()

    train, (x,) = images()
    model, trainer = StateEncoder(), make_trainer(max_epochs=15)
    trainer.fit(model, *loaders(train, (x,)))
    model.eval()
    first, second = model(x)[0], model(x)[0]
    return {
        "reconstruction_loss": model.surprise(first, x).mean(),
        "gap_between_two_encodings": (first - second).abs().mean(),
    }
