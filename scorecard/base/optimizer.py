"""Runs with a fault in the optimizer or the length of the run."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adadelta, Adam, lr_scheduler

from scorecard.data import chain, digits, loaders, topics
from scorecard.modules import Classifier, FineTuner, LanguageModel
from scorecard.networks import CausalTransformer, conv_features, convnet, mlp, tiny_bert
from scorecard.registry import case, make_run


@case(
    "not-in-optimizer",
    "head",
    "https://github.com/huggingface/pytorch-openai-transformer-lm/pull/6",
)
def head_missing_from_optimizer(mended=False):
    """The optimizer is given the body's parameters but not the new head's."""

    class Model(Classifier):
        def __init__(self):
            super().__init__(conv_features())
            self.head = nn.Linear(128, 10)

        def forward(self, x):
            return self.head(self.net(x))

        def configure_optimizers(self):
            return Adam(self.parameters() if mended else self.net.parameters(), lr=self.lr)

    return make_run(Model(), loaders(*digits(1, 8, 8)))


@case("not-in-optimizer", "net.0", "https://github.com/huggingface/transformers/pull/3519")
def embedding_grown_after_optimizer(mended=False):
    """The embedding is swapped for a larger one after the optimizer took the old one."""

    class Model(Classifier):
        def extend_vocabulary(self, size):
            old, new = self.net[0], nn.EmbeddingBag(size, 8)
            new.weight.data[: old.num_embeddings] = old.weight.data
            self.net[0] = new

        def setup(self, stage):
            if mended and stage == "fit":
                self.extend_vocabulary(128)

        def on_fit_start(self):
            if not mended:
                self.extend_vocabulary(128)

    net = nn.Sequential(nn.EmbeddingBag(120, 8), mlp(8, 32, 4))
    return make_run(Model(net, lr=1e-2), loaders(*topics(vocab=120)))


@case("unregistered-parameter", "net.hidden", "https://github.com/pytorch/pytorch/issues/715")
def layers_in_plain_list(mended=False):
    """Hidden layers sit in a Python list, so only the output layer is a parameter."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            hidden = [nn.Linear(a, b) for a, b in pairwise((64, 48, 48, 48))]
            self.hidden = nn.ModuleList(hidden) if mended else hidden
            self.out = nn.Linear(48, 10)

        def forward(self, x):
            for layer in self.hidden:
                x = F.relu(layer(x))
            return self.out(x)

    return make_run(Classifier(Net()), loaders(*digits()), validate=False)


@case("weights-frozen", None, "https://github.com/Kai-46/minFM/issues/4")
def spike_guard_drops_every_step(mended=False):
    """A guard against large gradients has a limit below the usual norm and drops every update."""

    class Model(Classifier):
        max_norm = 50.0 if mended else 0.5

        def on_before_optimizer_step(self, optimizer):
            norm = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            if norm > self.max_norm:
                optimizer.zero_grad()

    return make_run(Model(convnet()), loaders(*digits(1, 8, 8)))


@case("updates-rounded-away", "net.1", "https://github.com/vllm-project/speculators/pull/765")
def bf16_norm_gains_stay_at_one(mended=False):
    """In pure bfloat16 the step is below half the spacing at 1.0, so norm gains never move."""
    net = nn.Sequential(nn.Linear(64, 16), nn.RMSNorm(16), nn.GELU(), nn.Linear(16, 10))
    precision = "bf16-mixed" if mended else "bf16-true"
    return make_run(Classifier(net, lr=4e-4), loaders(*digits()), 250, precision=precision)


@case("lr-too-high", None, "https://github.com/huggingface/transformers/issues/735")
def bert_collapses_at_high_lr(mended=False):
    """A far too high rate makes BERT give the same logits for every input."""
    x, y = topics()
    model = FineTuner(tiny_bert(), lr=2e-3 if mended else 0.2)
    return make_run(model, loaders(input_ids=x, labels=y, batch_size=16), 150)


@case("lr-too-low")
def adadelta_with_adam_rate(mended=False):
    """The optimizer was changed to Adadelta but the rate of 1e-3 was kept."""
    model = Classifier(mlp(64, 48, 10), Adadelta, lr=1.0 if mended else 1e-3)
    return make_run(model, loaders(*digits()))


@case(
    "lr-schedule", None, "https://github.com/ace-step/ACE-Step/pull/198", also_fair=("lr-too-low",)
)
def warmup_stepped_per_epoch(mended=False):
    """A warm-up counted in steps advances once per epoch, Lightning's default interval."""

    class Model(LanguageModel):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            warmup = lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 80))
            return [optimizer], [{"scheduler": warmup, "interval": "step"} if mended else warmup]

    data = loaders(input_ids=chain(1200), batch_size=16)
    return make_run(Model(CausalTransformer(), lr=5e-3), data)


@case(
    "lr-schedule",
    None,
    "https://github.com/Lornatang/SRGAN-PyTorch/issues/1",
    also_fair=("lr-too-low",),
)
def epoch_decay_stepped_per_batch(mended=False):
    """A decay meant for every third epoch fires every third batch."""

    class Model(Classifier):
        def configure_optimizers(self):
            optimizer = SGD(self.parameters(), lr=0.05, momentum=0.9)
            decay = lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.3)
            return [optimizer], [{"scheduler": decay, "interval": "epoch" if mended else "step"}]

    return make_run(Model(mlp(64, 48, 48, 10)), loaders(*digits()))


@case("gradients-not-zeroed", None, "https://github.com/yastrebksv/TennisCourtDetector/issues/7")
def manual_loop_without_zero_grad(mended=False):
    """Manual optimization never clears the gradients."""

    class Model(Classifier):
        def __init__(self):
            super().__init__(mlp(64, 48, 48, 10))
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            if mended:
                optimizer.zero_grad()
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(loss)
            optimizer.step()
            return loss

    return make_run(Model(), loaders(*digits()), 250)


@case("overfitting", None, "https://github.com/moein-shariatnia/OpenAI-CLIP/issues/9")
def wide_net_on_few_noisy_samples(mended=False):
    """A wide network memorises 160 samples with noisy labels while validation loss climbs."""
    x, y = digits()
    y = torch.where(torch.rand(len(y)) < 0.3, torch.randint_like(y, 10), y)
    data = loaders(x, y, n_train=None if mended else 160)
    return make_run(Classifier(mlp(64, 128, 128, 10)), data, 250)
