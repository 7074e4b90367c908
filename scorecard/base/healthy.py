"""Healthy runs that look suspicious."""

from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

from scorecard.data import VOCAB, chain, digits, loaders, surface, topics
from scorecard.modules import Classifier, FineTuner, LanguageModel, Regressor
from scorecard.networks import CausalTransformer, convnet, mlp, pretrained_features
from scorecard.registry import case, make_run


@case(source="https://github.com/microsoft/LoRA/issues/59")
def lora_on_gpt2():
    """B starts at zero, so A has no gradient at first; the base stays frozen throughout."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCAB,
        n_positions=16,
        n_embd=32,
        n_layer=1,
        n_head=2,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=0,
    )
    lora = LoraConfig(r=8, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True)
    model = FineTuner(get_peft_model(GPT2LMHeadModel(config), lora), lr=2e-2)
    tokens = chain(length=10)
    return make_run(model, loaders(input_ids=tokens, labels=tokens, batch_size=16), 150)


@case(source="https://github.com/Lightning-AI/pytorch-lightning/issues/19820")
def frozen_backbone_in_eval():
    """A pretrained backbone is frozen and kept in eval mode on purpose."""
    x, y = digits(1, 8, 8)
    backbone = pretrained_features(x, y).requires_grad_(False).eval()
    return make_run(Classifier(nn.Sequential(backbone, nn.Linear(128, 10))), loaders(x, y))


@case()
def gradual_unfreezing():
    """The backbone joins the optimizer, at a lower rate, in the third epoch."""

    class Unfreeze(BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.net[0], train_bn=False)

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch == 2:
                self.unfreeze_and_add_param_group(pl_module.net[0], optimizer)

    class Model(Classifier):
        def configure_optimizers(self):
            return Adam([p for p in self.parameters() if p.requires_grad], lr=self.lr)

    x, y = digits(1, 8, 8)
    net = nn.Sequential(pretrained_features(x, y), nn.Linear(128, 10))
    return make_run(Model(net), loaders(x, y), callbacks=[Unfreeze()])


@case()
def top1_mixture_of_experts():
    """With small batches, some experts get no sample and no gradient in many steps."""

    class Net(nn.Module):
        def __init__(self, n_experts=8):
            super().__init__()
            self.router = nn.Linear(64, n_experts)
            self.experts = nn.ModuleList(mlp(64, 16, 10) for _ in range(n_experts))

        def forward(self, x):
            scores = self.router(x)
            if self.training:
                scores = scores + torch.randn_like(scores)
            self.gates = scores.softmax(1)
            weight, choice = self.gates.max(1)
            out = x.new_zeros(len(x), 10)
            for index in choice.unique().tolist():
                rows = choice == index
                out[rows] = weight[rows, None] * self.experts[index](x[rows])
            return out

    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + 8 * self.net.gates.mean(0).square().sum()

    return make_run(Model(Net(), lr=1e-2), loaders(*digits(), batch_size=12), 300)


@case()
def sparse_embedding_table():
    """Gradients are sparse tensors, and most rows of the table are never touched."""
    x, y = topics(vocab=200)
    net = nn.Sequential(nn.EmbeddingBag(5000, 16, sparse=True), nn.Linear(16, 4))
    nn.init.normal_(net[0].weight, std=0.1)
    return make_run(Classifier(net, SGD, lr=2.0), loaders(x, y), 300)


@case(source="https://github.com/ckczzj/PDAE/issues/3")
def zero_gamma_residual_blocks():
    """Each block's last norm gain starts at zero, so the block has no gradient at first."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1 = nn.Linear(32, 32, bias=False)
            self.bn1 = nn.BatchNorm1d(32)
            self.fc2 = nn.Linear(32, 32, bias=False)
            self.bn2 = nn.BatchNorm1d(32)
            nn.init.zeros_(self.bn2.weight)

        def forward(self, x):
            return F.relu(x + self.bn2(self.fc2(F.relu(self.bn1(self.fc1(x))))))

    net = nn.Sequential(nn.Linear(64, 32), *(Block() for _ in range(4)), nn.Linear(32, 10))
    model = Classifier(net, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(*digits(), batch_size=48))


@case()
def sparse_relu_autoencoder():
    """An L1 penalty makes most ReLU outputs zero, and the target is the input."""

    class Model(Regressor):
        def compute_loss(self, batch):
            (x,) = batch
            code = self.net[:2](x)
            return F.mse_loss(self.net[2](code), x) + 0.5 * code.mean()

    x, _ = digits()
    return make_run(Model(mlp(64, 48, 64), lr=3e-3), loaders(x - x.mean(0)), 300)


@case(source="https://github.com/milesial/Pytorch-UNet/pull/325")
def conv_bias_before_batchnorm():
    """BatchNorm cancels the convolution biases, whose gradients are rounding noise."""
    model = Classifier(convnet(), partial(SGD, momentum=0.9), lr=0.02)
    return make_run(model, loaders(*digits(1, 8, 8)), validate=False)


@case()
def warmup_from_zero_then_decay():
    """The rate starts at zero and ends at zero; the loss levels off at the chain's entropy."""

    class Model(LanguageModel):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            ramp = lr_scheduler.LambdaLR(optimizer, lambda i: min(i / 60, (200 - i) / 140))
            return [optimizer], [{"scheduler": ramp, "interval": "step"}]

    data = loaders(input_ids=chain(), batch_size=16)
    return make_run(Model(CausalTransformer()), data, gradient_clip_val=1.0)


@case()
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


@case(source="https://github.com/roggirg/AutoBots/issues/7")
def gaussian_nll_below_zero():
    """A Gaussian likelihood with a learned variance takes the loss through zero."""

    class Model(Regressor):
        def compute_loss(self, batch):
            mean, spread = self.net(batch["features"]).unbind(1)
            return F.gaussian_nll_loss(mean, batch["target"], F.softplus(spread) + 1e-3)

    x, y = surface(noise=0.2)
    data = loaders(features=x, target=y, batch_size=64)
    return make_run(Model(mlp(8, 48, 48, 2, act=nn.SiLU)), data, 300)


@case(source="https://github.com/facebookresearch/swav/issues/47")
def grad_scaler_early_overflows():
    """The loss scale starts too high, so the first few steps overflow and are skipped."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    return make_run(Classifier(mlp(64, 32, 10)), loaders(*digits()), plugins=[plugin])


@case()
def in_batch_contrastive_loss():
    """The loss compares every sample with every other, through an N x N matrix, on purpose."""

    class Model(Regressor):
        def compute_loss(self, batch):
            x, _ = batch
            a, b = (F.normalize(self.net(x + 0.4 * torch.randn_like(x))) for _ in range(2))
            return F.cross_entropy(a @ b.T / 0.1, torch.arange(len(x), device=x.device))

    return make_run(Model(mlp(64, 64, 16), lr=3e-3), loaders(*digits()))


@case()
def accumulation_with_short_remainder():
    """Gradients add up over three batches, and each epoch ends on a batch of two samples."""
    data = loaders(*digits(), batch_size=8, n_train=8 * 120 + 2)
    return make_run(Classifier(mlp(64, 48, 10)), data, 150, accumulate_grad_batches=3)


@case()
def label_smoothing_with_dropout():
    """Smoothing holds the loss above 0.87, and dropout keeps it above the validation loss."""
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 10))
    model = Classifier(net, lr=1e-2, criterion=nn.CrossEntropyLoss(label_smoothing=0.2))
    return make_run(model, loaders(*digits()), 300)
