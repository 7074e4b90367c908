"""Activations that grow far too large, and a residual stream that grows harmlessly."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.architectures import Residual, layers_of, wave_convnet
from scorecard.data import VOCAB, chain, digits, loaders, waves
from scorecard.losses import regress
from scorecard.modules import Classifier, FineTuner, LanguageModel, Task
from scorecard.networks import CausalTransformer, mlp
from scorecard.registry import case, make_run


@case(
    "activation-scale",
    "net.head",
    "https://github.com/huggingface/transformers/pull/26441",
    also_fair=("saturated-units",),
    essential=True,
)
def tied_head_with_unit_variance(mended=False):
    """The head is tied to a unit-variance embedding, so the logits start far too large."""
    net = CausalTransformer(width=64)
    net.head.weight = net.embed.weight
    if mended:
        nn.init.normal_(net.embed.weight, std=0.05)
    nn.init.normal_(net.position.weight, std=0.02)
    data = loaders(input_ids=chain(), batch_size=16)
    return make_run(LanguageModel(net, lr=5e-4), data, 150)


@case("activation-scale", "net", also_fair=("exploding-gradient",))
def unit_normal_weights(mended=False):
    """Hand-made layers draw their weights from a unit normal, with no regard to fan-in."""

    class Dense(nn.Module):
        def __init__(self, n_in, n_out):
            super().__init__()
            scale = (2 / n_in) ** 0.5 if mended else 1.0
            self.weight = nn.Parameter(scale * torch.randn(n_in, n_out))
            self.bias = nn.Parameter(torch.zeros(n_out))

        def forward(self, x):
            return x @ self.weight + self.bias

    hidden = [m for sizes in pairwise((64, *[40] * 5)) for m in (Dense(*sizes), nn.ReLU())]
    return make_run(Classifier(nn.Sequential(*hidden, Dense(40, 10))), loaders(*digits()), 150)


@case("activation-scale", "net", also_fair=("exploding-gradient",))
def fan_in_forgets_the_kernel(mended):
    """A hand-written He initialisation divides by the channels and not by the kernel width."""
    net = wave_convnet(depth=7, width=8)
    for conv in layers_of(net, nn.Conv1d):
        nn.init.normal_(conv.weight, std=(2 / conv.in_channels / (5 if mended else 1)) ** 0.5)
    return make_run(Classifier(net), loaders(*waves()), 100)


@case("activation-scale", "net", also_fair=("exploding-gradient",))
def neighbours_summed_without_normalising(mended=False):
    """Five graph layers sum over neighbours, and each multiplies the scale by the degree."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(*s) for s in pairwise((4, *[16] * 5)))
            self.head = nn.Linear(16, 1)
            for layer in self.layers:
                nn.init.kaiming_normal_(layer.weight)

        def forward(self, x, adjacency):
            if mended:
                adjacency = adjacency / adjacency.sum(2, keepdim=True)
            for layer in self.layers:
                x = F.relu(layer(adjacency @ x))
            return self.head(x.mean(1))

    centre = torch.randn(1200, 1, 4)
    x = centre + 0.5 * torch.randn(1200, 14, 4)
    adjacency = ((torch.rand(1200, 14, 14) < 0.6) | torch.eye(14, dtype=torch.bool)).float()
    data = loaders(x, adjacency, centre[:, 0, 0] - centre[:, 0, 1].abs(), batch_size=16)
    return make_run(Task(Net(), regress), data, 150)


@case("activation-scale", "net", also_fair=("exploding-gradient",))
def unscaled_residual_branches(mended=False):
    """Twelve Kaiming-initialised branches without normalisation each multiply the variance."""
    blocks = [Residual(*mlp(24, 24, 24)) for _ in range(12)]
    for block in blocks:
        for layer in layers_of(block):
            nn.init.kaiming_normal_(layer.weight)
        if mended:
            block[-1].weight.data /= len(blocks)
    net = nn.Sequential(nn.Linear(64, 24), *blocks, nn.Linear(24, 10))
    return make_run(Classifier(net, lr=2e-3), loaders(*digits()), 100)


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
