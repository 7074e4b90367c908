"""Healthy runs whose network or gradients look like a fault."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

from scorecard.architectures import Denoiser, Residual, UNet, pretrained
from scorecard.data import VOCAB, chain, digits, loaders, ring, topics
from scorecard.losses import classify, denoise, regress
from scorecard.modules import Classifier, FineTuner, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case()
def stochastic_depth():
    """Whole blocks are left out at random, and have no gradient in those steps."""

    class Block(Residual):
        def forward(self, x):
            return x if self.training and torch.rand(()) < 0.3 else super().forward(x)

    blocks = [Block(nn.LayerNorm(32), *mlp(32, 32, 32, act=nn.GELU)) for _ in range(4)]
    net = nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10))
    return make_run(Classifier(net), loaders(*digits()), 150)


@case()
def layer_scale_starts_tiny():
    """Each branch is multiplied by a gain of 1e-5, so its first gradients are minute."""

    class LayerScale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.full((32,), 1e-5))

        def forward(self, x):
            return self.gain * x

    blocks = [
        Residual(nn.LayerNorm(32), *mlp(32, 48, 32, act=nn.GELU), LayerScale()) for _ in range(3)
    ]
    net = nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10))
    return make_run(Classifier(net, AdamW), loaders(*digits()), 150)


@case()
def summed_loss_under_adam():
    """The loss is summed over pixels and samples; Adam is indifferent to norms in the thousands."""

    def loss(net, batch):
        noisy, clean = batch
        return F.mse_loss(net(noisy), clean, reduction="sum")

    x, _ = digits(1, 8, 8)
    data = loaders(x + 0.3 * torch.randn_like(x), x)
    return make_run(Task(UNet(), loss, lr=5e-3, val_loss=regress), data, 150)


@case()
def loss_term_switched_on_later():
    """A second loss term joins at step 80, and the gradient norm steps up with it."""

    class Model(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.global_step < 80:
                return loss
            x, y = batch
            return loss + 3 * classify(self.net, (x + 0.4 * torch.randn_like(x), y))

    return make_run(Model(mlp(64, 48, 10), classify, lr=5e-3), loaders(*digits()))


@case()
def small_llama_from_scratch():
    """Embeddings start at std 0.02, and the pre-norm residual stream grows through depth."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=16,
    )
    tokens = chain(length=8)
    data = loaders(input_ids=tokens, labels=tokens, batch_size=16)
    return make_run(FineTuner(LlamaForCausalLM(config), lr=5e-3), data, 80, gradient_clip_val=1.0)


@case()
def diffusion_with_zero_output_layer():
    """The output starts at exactly zero, time runs to 999, and the loss is noisy with a floor."""
    return make_run(Task(Denoiser(), denoise, lr=5e-3), loaders(ring(), batch_size=64), 300)


@case()
def relu_units_for_rare_words():
    """Inputs are sparse counts and the biases negative, so each unit fires for few samples."""
    tokens, y = topics(4000, length=4, vocab=64, signal=0.8)
    net = mlp(64, 64, 4)
    nn.init.constant_(net[0].bias, -0.25)
    counts = F.one_hot(tokens, 64).sum(1).float()
    return make_run(Classifier(net), loaders(counts, y, batch_size=8), 300)


@case()
def zero_initialised_linear_model():
    """All weights start equal, which is harmless with no hidden layer."""
    net = nn.Linear(64, 10)
    nn.init.zeros_(net.weight)
    nn.init.zeros_(net.bias)
    return make_run(Classifier(net, SGD, lr=0.5), loaders(*digits()))


@case()
def distillation_from_a_teacher():
    """The teacher is in eval mode, outside the optimizer, and run under no_grad, not frozen."""

    class Model(Task):
        def __init__(self, teacher):
            super().__init__(mlp(64, 24, 10), classify, lr=5e-3)
            self.teacher = teacher.eval()

        def training_step(self, batch, batch_idx):
            x, _ = batch
            with torch.no_grad():
                soft = (self.teacher(x) / 2).softmax(1)
            return 4 * F.kl_div((self.net(x) / 2).log_softmax(1), soft, reduction="batchmean")

        def configure_optimizers(self):
            return Adam(self.net.parameters(), self.lr)

    x, y = digits()
    teacher = nn.Sequential(
        nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
    )
    return make_run(Model(pretrained(teacher, classify, x, y)), loaders(x, y))


@case()
def fixed_features_and_a_list_of_aliases():
    """A plain tensor holds a fixed projection, and a plain list holds registered layers."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.projection = 3 * torch.randn(2, 16)
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
            self.order = [self.first, self.second]
            self.head = nn.Linear(32, 1)

        def forward(self, xy):
            phase = xy @ self.projection.to(xy)
            h = torch.cat([phase.sin(), phase.cos()], 1)
            for layer in self.order:
                h = F.silu(layer(h))
            return self.head(h)

    xy = 2 * torch.rand(2000, 2) - 1
    return make_run(Task(Net(), regress), loaders(xy, (5 * xy[:, 0]).sin() * xy[:, 1]))
