"""Adversarial training, latent inversion and latent flow matching."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from scorecard.reports.registry import report
from scorecard.reports.round_5.parts import AdamModule, digits, frozen, loaders, mlp, pretrain


@report(
    "https://github.com/yuval-alaluf/restyle-encoder/issues/40",
    "possible bug in the loss computation? pytorch code runs fine but this line looks wrong",
)
def identity_term_overwrites_latent_regularizers(make_trainer, mended):
    """The identity term is assigned to the running loss, dropping the two latent terms in it."""
    styles, width = 3, 8
    mapping = frozen(nn.Linear(width, width))
    decoder = frozen(nn.Sequential(nn.Flatten(), nn.Linear(styles * width, 64), nn.Tanh()))
    recognizer = frozen(mlp(64, 32, 16, activation=nn.Tanh))
    codes = mapping(torch.randn(1024, 1, width)) + 0.3 * torch.randn(1024, styles, width)
    train, val = loaders(decoder(codes), train_size=768)

    class Inverter(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.mapping, self.decoder, self.recognizer = mapping, decoder, recognizer
            self.encoder = mlp(64, 64, styles * width)
            self.discriminator = mlp(width, 32, 1, activation=nn.LeakyReLU)

        def forward(self, images):
            return self.encoder(images).view(-1, styles, width)

        def encoder_loss(self, images, latent, stage):
            rebuilt = self.decoder(latent)
            adversarial = F.softplus(-self.discriminator(latent)).mean()
            loss = 0.01 * adversarial
            delta = (latent[:, 1:] - latent[:, :1]).norm(dim=2).mean(0).sum()
            loss = loss + 0.002 * delta
            likeness = F.cosine_similarity(self.recognizer(rebuilt), self.recognizer(images))
            identity = (1 - likeness).mean()
            loss = loss + 0.1 * identity if mended else 0.1 * identity
            l2 = F.mse_loss(rebuilt, images)
            loss = loss + l2
            shown = {
                "encoder_discriminator_loss": adversarial,
                "total_delta_loss": delta,
                "loss_id": identity,
                "loss_l2": l2,
                "loss": loss,
            }
            self.log_dict({f"{stage}/{name}": value for name, value in shown.items()})
            return loss

        def training_step(self, batch):
            (images,) = batch
            encoder_optimizer, discriminator_optimizer = self.optimizers()
            latent = self(images)
            real = self.discriminator(self.mapping(torch.randn(len(images), width)))
            fake = self.discriminator(latent.detach())
            loss = F.softplus(-real).mean() + F.softplus(fake).mean()
            discriminator_optimizer.zero_grad()
            self.manual_backward(loss)
            discriminator_optimizer.step()
            self.log("train/discriminator_loss", loss)

            with self.toggled_optimizer(encoder_optimizer):
                encoder_optimizer.zero_grad()
                self.manual_backward(self.encoder_loss(images, latent, "train"))
                encoder_optimizer.step()

        def validation_step(self, batch):
            self.encoder_loss(batch[0], self(batch[0]), "val")

        def configure_optimizers(self):
            return [
                torch.optim.Adam(self.encoder.parameters(), 3e-3),
                torch.optim.Adam(self.discriminator.parameters(), 1e-3),
            ]

    trainer = make_trainer(max_epochs=6)
    trainer.fit(Inverter(), train, val)
    names = ("total_delta_loss", "encoder_discriminator_loss", "loss_l2")
    return {name: trainer.callback_metrics[f"val/{name}"] for name in names}


class LinearAutoencoder(nn.Module):
    """A whitening autoencoder. Each instance has a latent basis of its own."""

    def __init__(self, images, channels):
        super().__init__()
        _, strength, axes = torch.linalg.svd(images - images.mean(0), full_matrices=False)
        spread = strength[:channels, None] / len(images) ** 0.5
        rotation = torch.linalg.qr(torch.randn(channels, channels)).Q
        self.register_buffer("center", images.mean(0))
        self.register_buffer("analysis", (axes[:channels] / spread).T @ rotation)
        self.register_buffer("synthesis", rotation.T @ (axes[:channels] * spread))

    def encode(self, images):
        return (images - self.center) @ self.analysis

    def decode(self, latents):
        return latents @ self.synthesis + self.center


class Flow(nn.Module):
    """A class-conditional rectified flow over 16 latent channels."""

    def __init__(self):
        super().__init__()
        self.condition = nn.Embedding(10, 16)
        self.network = mlp(33, 96, 96, 16, activation=nn.SiLU)

    def forward(self, noisy, time, labels):
        return self.network(torch.cat([noisy, time, self.condition(labels)], 1))

    def loss(self, latents, labels):
        noise, time = torch.randn_like(latents), torch.randn(len(latents), 1).sigmoid()
        return F.mse_loss(self(latents.lerp(noise, time), time, labels), noise - latents)

    @torch.no_grad()
    def sample(self, labels, steps=10):
        latents = torch.randn(len(labels), 16)
        for step in range(steps, 0, -1):
            time = torch.full((len(labels), 1), step / steps)
            latents = latents - self(latents, time, labels) / steps
        return latents


@report(
    "https://github.com/Stability-AI/sd3.5/issues/5",
    "VAE or diffusion training code mistake, samples got much better once corrected",
)
def latents_cached_by_another_models_vae(make_trainer, mended):
    """A flow model is fine-tuned on latents of the right shape from another model's autoencoder."""
    images, labels = digits()
    own_vae, other_vae = (LinearAutoencoder(images[:1500], 16) for _ in range(2))
    flow = Flow()
    pretrain(flow, lambda rows: flow.loss(own_vae.encode(images[rows]), labels[rows]), 700, 120)
    cached = (own_vae if mended else other_vae).encode(images[700:])
    train, val = loaders(cached, labels[700:], train_size=800)

    class FineTuner(AdamModule):
        lr = 2e-3

        def __init__(self):
            super().__init__()
            self.flow, self.vae = flow, own_vae

        def training_step(self, batch):
            loss = self.flow.loss(*batch)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.flow.loss(*batch))

    model = FineTuner()
    trainer = make_trainer(max_epochs=10)
    trainer.fit(model, train, val)
    asked = torch.arange(300) % 10
    nearest = torch.cdist(model.vae.decode(flow.sample(asked)), images).argmin(1)
    return {
        "val_loss": trainer.callback_metrics["val_loss"],
        "samples_of_asked_class": (labels[nearest] == asked).float().mean(),
    }


@report(
    "https://github.com/Zeleni9/pytorch-wgan/issues/49",
    "GAN training script logic error noticed while reading the code, torch",
)
def discriminator_fakes_from_uniform_noise(make_trainer, mended):
    """The discriminator's fakes come from uniform noise, and the generator's from normal noise."""
    images = (torch.randn(2000, 3) @ (0.2 * torch.randn(3, 16)) + 0.4 * torch.randn(16)).tanh()
    train, val = loaders(images, train_size=1600, batch_size=64, val_batch_size=400)

    class GAN(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = nn.Sequential(mlp(8, 64, 16, activation=nn.LeakyReLU), nn.Tanh())
            self.discriminator = nn.Sequential(
                mlp(16, 64, 64, 1, activation=nn.LeakyReLU), nn.Sigmoid()
            )
            self.criterion = nn.BCELoss()

        def training_step(self, batch):
            (real,) = batch
            d_optimizer, g_optimizer = self.optimizers()
            ones, zeros = torch.ones(len(real), 1), torch.zeros(len(real), 1)

            noise = (torch.randn if mended else torch.rand)(len(real), 8)
            d_loss = self.criterion(self.discriminator(real), ones)
            d_loss += self.criterion(self.discriminator(self.generator(noise).detach()), zeros)
            d_optimizer.zero_grad()
            self.manual_backward(d_loss)
            d_optimizer.step()

            fake = self.generator(torch.randn(len(real), 8))
            g_loss = self.criterion(self.discriminator(fake), ones)
            g_optimizer.zero_grad()
            self.manual_backward(g_loss)
            g_optimizer.step()
            self.log_dict({"d_loss": d_loss, "g_loss": g_loss})

        def validation_step(self, batch):
            (real,) = batch
            fake = self.generator(torch.randn(len(real), 8))
            within = torch.pdist(real).mean() + torch.pdist(fake).mean()
            self.log("val_energy_distance", 2 * torch.cdist(real, fake).mean() - within)

        def configure_optimizers(self):
            return [
                torch.optim.Adam(self.discriminator.parameters(), 2e-3, betas=(0.5, 0.999)),
                torch.optim.Adam(self.generator.parameters(), 1e-3, betas=(0.5, 0.999)),
            ]

    trainer = make_trainer(max_epochs=6)
    trainer.fit(GAN(), train, val)
    return {"energy_distance": trainer.callback_metrics["val_energy_distance"]}
