"""Layers in the wrong mode and runs that overfit, and sound runs that resemble each."""

from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, lr_scheduler

from scorecard.architectures import RecurrentClassifier
from scorecard.data import (
    VOCAB,
    chain,
    diabetes,
    digits,
    loaders,
    standardise,
    surface,
    topics,
    waves,
)
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, FineTuner, LanguageModel, Regressor, Task
from scorecard.networks import CausalTransformer, mlp, pretrained_features, tiny_bert
from scorecard.registry import case, make_run


@case(
    "eval-mode",
    "model",
    "https://github.com/Lightning-AI/pytorch-lightning/issues/20105",
    essential=True,
)
def pretrained_model_left_in_eval(mended=False):
    """from_pretrained returns a model in eval mode and fit keeps it so: dropout never acts."""
    x, y = topics(signal=0.35)
    bert = tiny_bert(dropout=0.4).eval()
    if mended:
        bert.train()
    data = loaders(input_ids=x, labels=y, batch_size=16, n_train=240)
    return make_run(FineTuner(bert, lr=6e-3), data, 300)


@case(source="https://github.com/Lightning-AI/pytorch-lightning/issues/19820", essential=True)
def frozen_backbone_in_eval():
    """A pretrained backbone is frozen and kept in eval mode on purpose."""
    x, y = digits(1, 8, 8)
    backbone = pretrained_features(x, y).requires_grad_(False).eval()
    return make_run(Classifier(nn.Sequential(backbone, nn.Linear(128, 10))), loaders(x, y))


@case("eval-mode", "net")
def preview_callback_leaves_eval_on(mended=False):
    """A callback switches to eval mode for a preview and never back: BatchNorm stops acting."""

    class Preview(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.global_step % 50 == 3:
                module.eval()
                with torch.no_grad():
                    self.predictions = module(batch[0]).argmax(1)
                module.train(mended)

    blocks = [m for _ in range(4) for m in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    net = nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10))
    return make_run(Classifier(net, SGD, lr=0.05), loaders(*digits()), callbacks=[Preview()])


@case("eval-mode", "net")
def shapes_probed_in_eval_mode(mended=False):
    """The constructor calls eval() to find the feature size and leaves it so: no BatchNorm."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential()
            for channels in (1, 8, 8, 8):
                conv = nn.Conv1d(channels, 8, 3, padding=1, bias=False)
                self.features.extend([conv, nn.BatchNorm1d(8), nn.ReLU()])
            self.features.eval()
            self.head = nn.Linear(self.features(torch.zeros(1, 1, 24)).size(1), 4)
            self.features.train(mended)

        def forward(self, x):
            return self.head(self.features(x).mean(2))

    return make_run(Classifier(Net(), SGD, lr=0.1), loaders(*waves()), 150)


@case("eval-mode")
def functional_dropout_ignores_the_mode(mended=False):
    """F.dropout is called without training=, so it acts in validation too."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.Linear(64, 48)
            self.out = nn.Linear(48, 10)

        def forward(self, x):
            h = F.relu(self.hidden(x))
            return self.out(F.dropout(h, 0.5, self.training) if mended else F.dropout(h, 0.5))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits()))


@case()
def validation_averages_dropout_draws():
    """Validation switches dropout back on, and averages five Monte Carlo draws."""

    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            x, y = batch
            self.net[2].train()
            mean = torch.stack([self(x).softmax(1) for _ in range(5)]).mean(0)
            self.log("val_loss", F.nll_loss(mean.log(), y))

    net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10))
    return make_run(Model(net, lr=1e-2), loaders(*digits()), 60)


@case("eval-mode")
def dropout_built_inside_forward(mended):
    """A Dropout made anew in each forward never hears of eval(), and acts in validation."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = mlp(64, 48, 32), nn.Linear(32, 10)
            self.dropout = nn.Dropout(0.5) if mended else None

        def forward(self, x):
            return self.head((self.dropout or nn.Dropout(0.5))(self.body(x).relu()))

    return make_run(Classifier(Net()), loaders(*digits()))


@case("eval-mode", "net.2")
def own_dropout_ignores_the_mode(mended):
    """A hand-written dropout never looks at self.training."""

    class FeatureDropout(nn.Module):
        def forward(self, x):
            if mended and not self.training:
                return x
            return x * (torch.rand_like(x) < 0.5) / 0.5

    net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), FeatureDropout(), nn.Linear(32, 10))
    return make_run(Classifier(net, lr=1e-2), loaders(*digits()), 100)


@case("eval-mode", "net")
def attention_dropout_passed_in_every_mode(mended):
    """scaled_dot_product_attention drops whenever dropout_p is given, in validation too."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.query = nn.Parameter(0.1 * torch.randn(1, 1, 16))
            self.key_value = nn.Linear(16, 32)
            self.head = nn.Linear(16, 4)

        def forward(self, tokens):
            key, value = self.key_value(self.embed(tokens)).chunk(2, -1)
            query = self.query.expand(len(tokens), -1, -1)
            rate = 0.0 if mended and not self.training else 0.4
            return self.head(
                F.scaled_dot_product_attention(query, key, value, dropout_p=rate)[:, 0]
            )

    return make_run(Task(Net(), classify, lr=1e-2), loaders(*topics()), 100)


@case(
    "overfitting", None, "https://github.com/moein-shariatnia/OpenAI-CLIP/issues/9", essential=True
)
def wide_net_on_few_noisy_samples(mended=False):
    """A wide network memorises 160 samples with noisy labels while validation loss climbs."""
    x, y = digits()
    y = torch.where(torch.rand(len(y)) < 0.3, torch.randint_like(y, 10), y)
    data = loaders(x, y, n_train=None if mended else 160)
    return make_run(Classifier(mlp(64, 128, 128, 10)), data, 250)


@case()
def training_loss_far_below_validation():
    """The training loss nears zero while the validation loss levels off without rising."""
    model = Classifier(mlp(64, 96, 10), partial(SGD, momentum=0.9, weight_decay=1e-3), lr=0.1)
    return make_run(model, loaders(*digits(), batch_size=64, n_train=640), 300)


@case("overfitting")
def large_vocabulary_and_few_texts(mended=False):
    """An LSTM learns 200 texts by their rare words."""
    x, y = topics(5000, vocab=120, signal=0.35)
    data = loaders(x, y, n_train=None if mended else 200)
    return make_run(Task(RecurrentClassifier(vocab=120), classify, lr=1e-2), data, 160)


@case("overfitting")
def transformer_on_a_tiny_corpus(mended=False):
    """A language model learns 64 sequences by heart."""
    data = loaders(input_ids=chain(length=10), batch_size=16, n_train=None if mended else 64)
    return make_run(LanguageModel(CausalTransformer()), data, 160, check_val_every_n_epoch=2)


@case("overfitting")
def forecaster_trained_on_a_short_history(mended):
    """A convolutional regressor with a wide head learns the noise in 96 windows."""
    x, y = waves(2400)
    target = standardise(standardise(y.float()) + torch.randn(len(y)))
    net = nn.Sequential(nn.Conv1d(1, 8, 3), nn.GELU(), nn.Flatten(), mlp(176, 96, 1))
    data = loaders(x, target, n_train=None if mended else 96)
    return make_run(Task(net, regress, lr=4e-3), data, 240)


@case("overfitting")
def regression_trained_long_past_its_best(mended=False):
    """A wide network goes on fitting the noise in 350 patients."""
    x, y = diabetes()
    model = Regressor(mlp(10, 96, 96, 1), lr=5e-3)
    return make_run(model, loaders(features=x, target=y, batch_size=64), 18 if mended else 300)


@case()
def step_decay_with_early_stopping():
    """The rate drops tenfold twice, and the fit stops when validation levels off."""
    from lightning.pytorch.callbacks import EarlyStopping

    decay = partial(lr_scheduler.MultiStepLR, milestones=[4, 6])
    net = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.ReLU(), *mlp(64, 32, 1))
    model = Task(net, regress, partial(SGD, momentum=0.9, nesterov=True), 0.02, schedule=decay)
    stop = EarlyStopping("val_loss", min_delta=0.005, patience=2)
    return make_run(model, loaders(*surface(noise=0.3), batch_size=48), 400, callbacks=[stop])
