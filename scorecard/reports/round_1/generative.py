"""Autoencoders, image compression and adversarial training."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from scorecard.reports.registry import report
from scorecard.reports.round_1.parts import AdamModule, digits, loader, loaders, mlp, psnr

GAN_QUERY = "GAN training code in pytorch has a subtle mistake, thanks for pointing it out"


@report(
    "https://github.com/ethanluoyc/pytorch-vae/issues/3",
    "VAE pytorch implementation mistake, samples look much better after correcting it",
)
def elbo_terms_averaged_over_their_own_sizes(make_trainer, mended):
    """The error is averaged over pixels and the KL over latents, so the KL wins and codes die."""

    class VAE(AdamModule):
        lr = 2e-3

        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(784, 100, 16), mlp(8, 100, 784)

        def step(self, x, stage):
            mean, log_sigma = self.encoder(x).chunk(2, 1)
            decoded = self.decoder(mean + log_sigma.exp() * torch.randn_like(mean)).sigmoid()
            kl = 0.5 * (mean**2 + (2 * log_sigma).exp() - 2 * log_sigma - 1)
            if mended:
                error, kl = F.mse_loss(decoded, x, reduction="sum") / len(x), kl.sum(1).mean()
            else:
                error, kl = F.mse_loss(decoded, x), kl.mean()
            self.log_dict({f"{stage}_loss": error + kl, f"{stage}_kl_loss": kl})
            return error + kl

        def training_step(self, batch, _):
            return self.step(batch[0], "train")

        def validation_step(self, batch, _):
            self.step(batch[0], "val")

    x = digits(28)[0].flatten(1)
    model = VAE()
    make_trainer(max_epochs=6).fit(model, *loaders(x, n_train=1440))
    with torch.no_grad():
        codes = model.encoder(x[1440:])[:, :8]
        error = F.mse_loss(model.decoder(codes).sigmoid(), x[1440:])
    return {"unexplained_variance": error / x.var(0).mean(), "code_spread": codes.std(0).mean()}


@report(
    "https://github.com/CVL-UESTC/DCAE/issues/6",
    "is this a bug in train.py? segmentation. yes you are right, thanks, will fix",
)
def codec_trains_on_its_test_split(make_trainer, mended):
    """The training set of an image codec is opened with the name of the test split."""

    class Codec(AdamModule):
        def __init__(self):
            super().__init__()
            self.analysis = nn.Sequential(
                nn.Conv2d(1, 24, 4, 2, 1), nn.GELU(), nn.Conv2d(24, 12, 4, 2, 1)
            )
            self.synthesis = nn.Sequential(
                nn.ConvTranspose2d(12, 24, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(24, 1, 4, 2, 1)
            )
            self.log_scale = nn.Parameter(torch.zeros(12, 1, 1))

        def forward(self, x):
            y = 4 * self.analysis(x)
            y = y + torch.rand_like(y) - 0.5 if self.training else y.round()
            scale = self.log_scale.exp()
            mass = ((0.5 - y.abs()) / scale).sigmoid() - ((-0.5 - y.abs()) / scale).sigmoid()
            bpp = -mass.clamp_min(1e-9).log2().sum() / x.numel()
            mse = F.mse_loss(self.synthesis(y / 4), x)
            return {"loss": 0.0035 * 255**2 * mse + bpp, "mse_loss": mse, "bpp_loss": bpp}

        def training_step(self, batch, _):
            terms = self(batch[0])
            self.log_dict({f"train_{name}": value for name, value in terms.items()})
            return terms["loss"]

        def validation_step(self, batch, _):
            self.log_dict({f"test_{name}": value for name, value in self(batch[0]).items()})

    images = digits()[0]
    splits = {"train": images[:960], "test": images[960:1088]}
    train = loader(splits["train" if mended else "test"], batch_size=16, shuffle=True)
    model = Codec()
    trainer = make_trainer(max_steps=240)
    trainer.fit(model, train, loader(splits["test"], batch_size=64))
    with torch.no_grad():
        unseen = model.eval()(images[1088:])["loss"]
    return {"shown_loss": trainer.callback_metrics["test_loss"], "unseen_loss": unseen}


class SuperResolutionGAN(L.LightningModule):
    """Twofold upscaling; a subclass gives ``train_batch``, which takes both optimizers."""

    def __init__(self, mended):
        super().__init__()
        self.automatic_optimization = False
        self.mended = mended
        self.g_model = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.PReLU(),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.PReLU(),
            nn.Conv2d(16, 4, 3, padding=1),
            nn.PixelShuffle(2),
        )
        self.d_model = nn.Sequential(
            nn.Conv2d(1, 12, 3, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(12, 24, 3, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(216, 1, bias=self.d_bias),
        )

    @staticmethod
    def adversarial(logits, label):
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    def training_step(self, batch, _):
        g_optimizer, d_optimizer = self.optimizers()
        self.train_batch(*batch, g_optimizer, d_optimizer if self.mended else g_optimizer)

    def log_batch(self, g_loss, d_loss, gt_output, sr_output):
        self.log("Train/G_Loss", g_loss)
        self.log("Train/D_Loss", d_loss)
        self.log("Train/D(GT)_Probability", gt_output.mean().sigmoid())
        self.log("Train/D(SR)_Probability", sr_output.mean().sigmoid())

    def validation_step(self, batch, _):
        small, gt = batch
        self.log("Test/PSNR", psnr(self.g_model(small), gt))

    def configure_optimizers(self):
        return [torch.optim.Adam(m.parameters(), lr=2e-3) for m in (self.g_model, self.d_model)]


def fit_upscaler(make_trainer, model):
    images = digits(12)[0][:1200]
    before = nn.utils.parameters_to_vector(model.d_model.parameters()).detach()
    trainer = make_trainer(max_epochs=5)
    trainer.fit(model, *loaders(F.avg_pool2d(images, 2), images, n_train=896))
    after = nn.utils.parameters_to_vector(model.d_model.parameters()).detach()
    return {
        "discriminator_moved": (after - before).norm(),
        "d_loss": trainer.callback_metrics["Train/D_Loss"],
        "psnr": trainer.callback_metrics["Test/PSNR"],
    }


@report("https://github.com/Lornatang/ESRGAN-PyTorch/issues/39", GAN_QUERY)
def esrgan_gets_generator_optimizer_twice(make_trainer, mended):
    """The generator's optimizer is also passed as that of the relativistic discriminator."""

    class ESRGAN(SuperResolutionGAN):
        d_bias = False  # It would cancel in the relativistic differences.

        def relativistic(self, winner, loser):
            above = self.adversarial(winner - loser.mean(), 1.0)
            return (above + self.adversarial(loser - winner.mean(), 0.0)) / 2

        def train_batch(self, small, gt, g_optimizer, d_optimizer):
            self.d_model.requires_grad_(False)
            self.g_model.zero_grad()
            sr = self.g_model(small)
            fooling = self.relativistic(self.d_model(sr), self.d_model(gt))
            g_loss = F.l1_loss(sr, gt) + 0.005 * fooling
            self.manual_backward(g_loss)
            g_optimizer.step()

            self.d_model.requires_grad_(True)
            self.d_model.zero_grad()
            gt_output, sr_output = self.d_model(gt), self.d_model(sr.detach())
            d_loss = self.relativistic(gt_output, sr_output)
            self.manual_backward(d_loss)
            d_optimizer.step()
            self.log_batch(g_loss, d_loss, gt_output, sr_output)

    return fit_upscaler(make_trainer, ESRGAN(mended))


@report("https://github.com/Lornatang/SRGAN-PyTorch/issues/85", GAN_QUERY)
def srgan_never_uses_discriminator_optimizer(make_trainer, mended):
    """The discriminator's half of each batch ends with a step of the generator's optimizer."""

    class SRGAN(SuperResolutionGAN):
        d_bias = True

        def train_batch(self, small, gt, g_optimizer, d_optimizer):
            self.d_model.requires_grad_(False)
            self.g_model.zero_grad()
            sr = self.g_model(small)
            g_loss = F.mse_loss(sr, gt) + 0.001 * self.adversarial(self.d_model(sr), 1.0)
            self.manual_backward(g_loss)
            g_optimizer.step()

            self.d_model.requires_grad_(True)
            self.d_model.zero_grad()
            gt_output = self.d_model(gt)
            gt_loss = self.adversarial(gt_output, 1.0)
            self.manual_backward(gt_loss)
            sr_output = self.d_model(sr.detach())
            sr_loss = self.adversarial(sr_output, 0.0)
            self.manual_backward(sr_loss)
            d_optimizer.step()
            self.log_batch(g_loss, gt_loss + sr_loss, gt_output, sr_output)

    return fit_upscaler(make_trainer, SRGAN(mended))


@report("https://github.com/bluestyle97/STGAN-pytorch/issues/2", GAN_QUERY, needs_intent=True)
def reconstruction_starts_from_edited_image(make_trainer, mended):
    """An attribute editor's reconstruction pass is fed the edited image, not the real one."""
    images = digits()[0][:1120]
    attributes = torch.randint(2, (len(images), 2)).float()
    marks = torch.zeros(2, 1, 8, 8)
    marks[0, :, :, 0] = marks[1, :, :, 7] = 1
    images = torch.maximum(images, torch.einsum("na,achw->nchw", attributes, marks))
    images = 1.8 * images.flatten(1) - 0.9

    class Editor(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = mlp(66, 128, 64), mlp(64, 64, 3)

        def forward(self, x, change):
            return (x + self.generator(torch.cat([x, change], 1))).tanh()

        def judge(self, x, wanted):
            output = self.critic(x)
            error = F.binary_cross_entropy_with_logits(output[:, 1:], wanted, reduction="sum")
            return output[:, 0].mean(), error / len(x)

        def training_step(self, batch, _):
            x_real, original = batch
            g_optimizer, d_optimizer = self.optimizers()
            wanted = original[torch.randperm(len(original))]
            x_fake = self(x_real, wanted - original)

            real_score, d_cls = self.judge(x_real, original)
            between = x_real.lerp(x_fake.detach(), torch.rand(len(x_real), 1)).requires_grad_()
            slope = torch.autograd.grad(
                self.critic(between)[:, 0].sum(), between, create_graph=True
            )[0]
            penalty = ((slope.norm(dim=1) - 1) ** 2).mean()
            d_adv = self.critic(x_fake.detach())[:, 0].mean() - real_score + 10 * penalty
            d_optimizer.zero_grad()
            self.manual_backward(d_adv + d_cls)
            d_optimizer.step()
            self.log_dict({"D/loss": d_adv + d_cls, "D/loss_adv": d_adv, "D/loss_cls": d_cls})

            with self.toggled_optimizer(g_optimizer):
                fake_score, g_cls = self.judge(x_fake, wanted)
                rebuilt = self(x_real if mended else x_fake, torch.zeros_like(original))
                g_rec = F.l1_loss(rebuilt, x_real)
                g_loss = -fake_score + 10 * g_cls + 100 * g_rec
                g_optimizer.zero_grad()
                self.manual_backward(g_loss)
                g_optimizer.step()
            self.log_dict({"G/loss": g_loss, "G/loss_cls": g_cls, "G/loss_rec": g_rec})

        def validation_step(self, batch, _):
            x, original = batch
            self.log("val/loss_rec", F.l1_loss(self(x, torch.zeros_like(original)), x))

        def configure_optimizers(self):
            return [
                torch.optim.Adam(m.parameters(), lr=4e-3, betas=(0.5, 0.999))
                for m in (self.generator, self.critic)
            ]

    model = Editor()
    trainer = make_trainer(max_epochs=5)
    trainer.fit(model, *loaders(images, attributes, n_train=960))
    with torch.no_grad():
        edited = model(images[960:], 1 - 2 * attributes[960:]).view(-1, 8, 8)
    flipped = (edited[:, :, [0, 7]].mean(1) > 0) != attributes[960:].bool()
    return {
        "reconstruction_error": trainer.callback_metrics["val/loss_rec"],
        "edits_that_took": flipped.float().mean(),
    }
