"""Runs with a fault in the forward pass or the loss."""

from functools import partial

import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from scorecard.data import VOCAB, chain, diabetes, digits, loaders, topics
from scorecard.modules import Classifier, FineTuner, LanguageModel, Regressor
from scorecard.networks import CausalTransformer, encoder_layer, mlp, tiny_bert
from scorecard.registry import case, make_run


@case(
    "dead-units",
    "net.5",
    "https://github.com/ProteomicsML/ProteomicsML/pull/203",
    also_fair=("no-gradient",),
)
def relu_on_regression_output(mended=False):
    """The output ReLU starts below zero for every sample, so it passes no gradient."""
    x, y = diabetes()
    net = mlp(10, 32, 32, 1).append(nn.Softplus() if mended else nn.ReLU())
    nn.init.uniform_(net[4].weight, -0.2, 0.05)
    nn.init.zeros_(net[4].bias)
    return make_run(Regressor(net, lr=3e-3), loaders(features=x, target=y - y.min()))


@case(
    "activation-scale",
    "net.head",
    "https://github.com/huggingface/transformers/pull/26441",
    also_fair=("saturated-units",),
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


@case("eval-mode", "model", "https://github.com/Lightning-AI/pytorch-lightning/issues/20105")
def pretrained_model_left_in_eval(mended=False):
    """from_pretrained returns a model in eval mode and fit keeps it so: dropout never acts."""
    x, y = topics(signal=0.35)
    bert = tiny_bert(dropout=0.4).eval()
    if mended:
        bert.train()
    data = loaders(input_ids=x, labels=y, batch_size=16, n_train=240)
    return make_run(FineTuner(bert, lr=6e-3), data, 300)


@case("double-softmax", "net.5", "https://github.com/bowang-lab/Transformer-GCN-QA/pull/32")
def softmax_before_cross_entropy(mended=False):
    """The network ends in a softmax and the loss applies another."""
    net = mlp(64, 48, 48, 10).append(nn.Identity() if mended else nn.Softmax(dim=1))
    model = Classifier(net, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(*digits()), 250)


@case("loss-broadcast", None, "https://github.com/pytorch/pytorch/issues/16045")
def column_against_flat_target(mended=False):
    """Predictions (N, 1) meet targets (N,), so the best answer is the batch mean."""

    class Model(Regressor):
        def compute_loss(self, batch):
            x, y = batch
            return F.mse_loss(self.net(x), y[:, None] if mended else y)

    return make_run(Model(mlp(10, 32, 1), lr=3e-3), loaders(*diabetes()))


@case("batch-mixing", "net.encoder", "https://github.com/IBM/TabFormer/pull/14")
def encoder_without_batch_first(mended=False):
    """Batch-first input goes to a sequence-first encoder, which attends across samples."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 32)
            self.encoder = encoder_layer(batch_first=mended)
            self.head = nn.Linear(32, 4)

        def forward(self, tokens):
            return self.head(self.encoder(self.embed(tokens))[:, 0])

    return make_run(Classifier(Net()), loaders(*topics(), batch_size=24))


@case(
    "future-leak", "net.block", "https://github.com/alex-matton/causal-transformer-decoder/issues/1"
)
def decoder_without_causal_mask(mended=False):
    """No causal mask is passed, so each position reads the token it should predict."""

    class Net(CausalTransformer):
        def attention_mask(self, length):
            return super().attention_mask(length) if mended else None

    data = loaders(input_ids=chain(length=9), batch_size=24)
    return make_run(LanguageModel(Net()), data, 250)
