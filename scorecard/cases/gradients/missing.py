"""Parameters that no gradient reaches, and ones that go without for a while or on purpose."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW
from torch.utils.checkpoint import checkpoint

from scorecard.architectures import Residual, Seq2Seq
from scorecard.data import VOCAB, chain, digits, loaders, surface, topics
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, FineTuner, Regressor, Task
from scorecard.networks import encoder_layer, mlp
from scorecard.registry import case, make_run


@case("no-gradient", "net.encoder", essential=True)
def features_through_numpy(mended=False):
    """Features are normalised in NumPy, which cuts the encoder out of the graph."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(64, 32, 12)
            self.head = mlp(12, 32, 10)

        def forward(self, x):
            h = self.encoder(x)
            if mended:
                return self.head(h / h.square().mean(1, keepdim=True).sqrt())
            h = h.detach().cpu().numpy()
            return self.head(x.new_tensor(h / (h**2).mean(1, keepdims=True) ** 0.5))

    return make_run(Classifier(Net()), loaders(*digits()))


@case(
    "no-gradient",
    "net.base_model.model.blocks",
    "https://github.com/locuslab/open-unlearning/issues/178",
    essential=True,
)
def lora_under_reentrant_checkpoint(mended=False):
    """Re-entrant checkpointing after a frozen stem leaves the adapters without gradients."""
    from peft import LoraConfig, get_peft_model

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(8, 32)
            self.blocks = nn.ModuleList(mlp(32, 32, 32, act=nn.GELU) for _ in range(2))
            self.head = nn.Linear(32, 1)

        def forward(self, x):
            h = self.stem(x)
            for block in self.blocks:
                h = h + checkpoint(block, h, use_reentrant=not mended)
            return self.head(h)

    config = LoraConfig(r=4, target_modules=r"blocks\.\d\.[02]", modules_to_save=["head"])
    x, y = surface()
    return make_run(Regressor(get_peft_model(Net(), config)), loaders(features=x, target=y))


@case(source="https://github.com/microsoft/LoRA/issues/59", essential=True)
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


@case("no-gradient", "net.encoder")
def context_encoded_under_no_grad(mended=False):
    """An encoding helper written for inference is reused in training, with its no_grad."""

    class Net(Seq2Seq):
        def encode(self, source):
            with torch.set_grad_enabled(mended and self.training):
                return super().encode(source)

    source = torch.randint(1, 12, (2000, 3))
    target = source.flip(1)
    data = loaders(source, F.pad(target, (1, -1)), target)
    return make_run(Task(Net(), classify, lr=1e-2), data, 150)


@case()
def soft_prompt_for_a_frozen_encoder():
    """Only four prompt vectors and a head learn, at a high rate, through a frozen block."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 32).requires_grad_(False)
            self.block = encoder_layer(batch_first=True).requires_grad_(False)
            self.prompt, self.head = nn.Parameter(torch.randn(1, 4, 32)), nn.Linear(32, 4)

        def forward(self, tokens):
            h = torch.cat([self.prompt.expand(len(tokens), -1, -1), self.embed(tokens)], 1)
            return self.head(self.block(h).mean(1))

    return make_run(Classifier(Net(), AdamW, 3e-2), loaders(*topics()), 100)


@case("no-gradient", "net.value")
def second_loss_added_as_a_float(mended=False):
    """One term of a two-part loss is added through .item(), so its head never learns."""

    def loss(net, batch):
        x, y = batch
        h = net["trunk"](x)
        error = F.mse_loss(net["value"](h).squeeze(1), x[:, 20:44].mean(1) * 5)
        return F.cross_entropy(net["policy"](h), y) + (error if mended else error.item())

    trunk = nn.Sequential(nn.Linear(64, 48), nn.ReLU())
    net = nn.ModuleDict({"trunk": trunk, "policy": nn.Linear(48, 10), "value": nn.Linear(48, 1)})
    return make_run(Task(net, loss), loaders(*digits()))


@case()
def auxiliary_head_used_only_in_training():
    """A middle layer feeds a second classifier that validation never calls; blocks recompute."""
    net = nn.ModuleDict({"stem": mlp(64, 32, 32), "top": mlp(32, 32, 10), "aux": mlp(32, 10)})

    def loss(net, batch):
        x, y = batch
        h = checkpoint(net["stem"], x, use_reentrant=False)
        main = F.cross_entropy(net["top"](h), y)
        return main + 0.3 * F.cross_entropy(net["aux"](h), y) if net.training else main

    return make_run(Task(net, loss), loaders(*digits()), 150, gradient_clip_val=5.0)


@case()
def tasks_take_turns():
    """Batches alternate between two heads with losses of different sizes; the idle one rests."""

    class Model(Task):
        def training_step(self, batch, batch_idx):
            x, y = batch
            h = self.net[:2](x)
            if batch_idx % 2:
                return F.mse_loss(self.ink(h).squeeze(1), 4 * x.mean(1))
            return F.cross_entropy(self.net[2](h), y)

    model = Model(mlp(64, 48, 10), classify, lr=5e-3)
    model.ink = nn.Linear(48, 1)
    return make_run(model, loaders(*digits()), 280)


@case("no-gradient", "net.encoder")
def rounding_without_straight_through(mended=False):
    """The code of an autoencoder is rounded, and the derivative of rounding is zero."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(64, 32, 8)
            self.decoder = mlp(8, 32, 64)

        def forward(self, x):
            code = 4 * self.encoder(x)
            return self.decoder(code + (code.round() - code).detach() if mended else code.round())

    x, _ = digits()
    return make_run(Task(Net(), regress, lr=5e-3), loaders(x, x))


@case()
def quantised_autoencoder_with_moving_codebook():
    """The codebook is a buffer moved by averages, and gradients skip the lookup."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(64, 48, 16), mlp(16, 48, 64)
            self.register_buffer("codes", 0.2 * torch.randn(16, 2))

        def forward(self, x):
            z = self.encoder(x).view(-1, 2)
            nearest = torch.cdist(z.detach(), self.codes).argmin(1)
            code = self.codes[nearest]
            if self.training:
                self.codes.index_add_(0, nearest, (z.detach() - code) / len(z))
            out = self.decoder((z + (code - z).detach()).view(len(x), -1))
            return F.mse_loss(out, x) + 0.25 * F.mse_loss(z, code)

    return make_run(Task(Net(), lambda net, batch: net(*batch)), loaders(digits()[0]))


@case("no-gradient", "net.encoder")
def latent_drawn_with_sample(mended=False):
    """A VAE-like model draws its code with sample(), which unlike rsample() has no gradient."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(64, 48, 8)
            self.decoder = mlp(8, 48, 64)

        def forward(self, x):
            posterior = torch.distributions.Normal(self.encoder(x), 0.1)
            return self.decoder(posterior.rsample() if mended else posterior.sample())

    x, _ = digits()
    return make_run(Task(Net(), regress), loaders(x, x), 150)


@case("no-gradient", "net.cell")
def state_detached_after_the_last_step(mended):
    """Truncated backpropagation detaches the state after each chunk, the last one included."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRUCell(8, 24), nn.Linear(24, 10)

        def forward(self, rows):
            state = None
            for i, row in enumerate(rows.unbind(1), 1):
                state = self.cell(row, state)
                if i == 4 or (i == 8 and not mended):
                    state = state.detach()
            return self.head(state)

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits(8, 8)), 100)


@case()
def stochastic_depth():
    """Whole blocks are left out at random, and have no gradient in those steps."""

    class Block(Residual):
        def forward(self, x):
            return x if self.training and torch.rand(()) < 0.3 else super().forward(x)

    blocks = [Block(nn.LayerNorm(32), *mlp(32, 32, 32, act=nn.GELU)) for _ in range(4)]
    net = nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10))
    return make_run(Classifier(net), loaders(*digits()), 150)


@case(essential=True)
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
