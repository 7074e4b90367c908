"""Parameters that the optimizer or the module does not hold, by mistake or on purpose."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.optim import Adam, AdamW

from scorecard.architectures import (
    RecurrentClassifier,
    Seq2Seq,
    VisionTransformer,
    layers_of,
    pretrained,
    wave_convnet,
)
from scorecard.data import VOCAB, digits, loaders, standardise, topics, waves
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, ManualTask, Task
from scorecard.networks import conv_features, mlp, pretrained_features
from scorecard.registry import case, make_run


@case(
    "not-in-optimizer",
    "head",
    "https://github.com/huggingface/pytorch-openai-transformer-lm/pull/6",
    essential=True,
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


@case(
    "not-in-optimizer",
    "net.0",
    "https://github.com/huggingface/transformers/pull/3519",
    essential=True,
)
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


@case()
def optimizer_holds_float32_master_copies():
    """The model is in bfloat16, and the optimizer updates float32 copies that are copied back."""

    class Model(ManualTask):
        def configure_optimizers(self):
            self.masters = [p.detach().float().requires_grad_() for p in self.parameters()]
            return Adam(self.masters, self.lr)

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            for master, parameter in zip(self.masters, self.parameters(), strict=True):
                master.grad = parameter.grad.float()
            self.optimizers().step()
            for master, parameter in zip(self.masters, self.parameters(), strict=True):
                parameter.data.copy_(master.detach())

    model = Model(mlp(64, 32, 10), classify, lr=1e-2)
    return make_run(model, loaders(*digits()), 60, precision="bf16-true")


@case("not-in-optimizer", "net.embed")
def decay_groups_forget_the_embedding(mended=False):
    """Parameters are sorted into groups by layer type, and embeddings fit neither group."""

    class Model(Task):
        def configure_optimizers(self):
            def parameters(*kinds):
                return [p for layer in layers_of(self, kinds) for p in layer.parameters()]

            plain = parameters(nn.LSTM, nn.Embedding) if mended else parameters(nn.LSTM)
            groups = [{"params": parameters(nn.Linear)}, {"params": plain, "weight_decay": 0.0}]
            return AdamW(groups, self.lr)

    model = Model(RecurrentClassifier(width=8, vocab=100), classify, lr=1e-2)
    return make_run(model, loaders(*topics(vocab=100)))


@case()
def tasks_weighted_by_learned_variances():
    """Two losses are weighted by scalars that start at zero and belong to no layer."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.log_variance = mlp(64, 48, 11, act=nn.ELU), nn.Parameter(torch.zeros(2))

        def forward(self, x, y, ink):
            out = self.body(x)
            parts = torch.stack([F.cross_entropy(out[:, :10], y), F.l1_loss(out[:, 10], ink)])
            return (parts * (-self.log_variance).exp() + self.log_variance).sum()

    x, y = digits()
    task = Task(Net(), lambda net, batch: net(*batch))
    return make_run(task, loaders(x, y, standardise(x.abs().sum(1))))


@case("not-in-optimizer", "net.decoder")
def groups_chosen_by_stale_names(mended=False):
    """Parameter groups are picked by name, and one layer has since been renamed."""

    class Model(Task):
        def configure_optimizers(self):
            def named(*prefixes):
                return [p for n, p in self.net.named_parameters() if n.startswith(prefixes)]

            recurrent = named("encoder", "decoder" if mended else "generator")
            return Adam([{"params": recurrent}, {"params": named("embed", "head")}], self.lr)

    source = torch.randint(1, 12, (2000, 3))
    target = source.roll(1, 1)
    data = loaders(source, F.pad(target, (1, -1)), target)
    return make_run(Model(Seq2Seq(), classify, lr=1e-2), data, 150)


@case("not-in-optimizer", "net.0")
def generator_used_up_by_counting(mended):
    """The body's parameter generator is used up by a count before the optimizer reads it."""

    class Model(Classifier):
        def configure_optimizers(self):
            body = self.net[0].parameters()
            body = list(body) if mended else body
            self.body_size = sum(p.numel() for p in body)
            return AdamW([{"params": body}, {"params": self.net[1].parameters()}], lr=self.lr)

    net = nn.Sequential(wave_convnet()[:-1], nn.Linear(12, 4))
    return make_run(Model(net), loaders(*waves()), 120)


@case("not-in-optimizer", "net.0")
def unfrozen_but_never_added(mended=False):
    """The backbone is unfrozen after one epoch, but the optimizer holds only the head."""

    class Model(Task):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

        def configure_optimizers(self):
            return Adam([p for p in self.parameters() if mended or p.requires_grad], self.lr)

    net = nn.Sequential(mlp(64, 32, 16).requires_grad_(False), nn.Linear(16, 10))
    return make_run(Model(net, classify, lr=5e-3), loaders(*digits()))


@case(essential=True)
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


@case(
    "unregistered-parameter",
    "net.hidden",
    "https://github.com/pytorch/pytorch/issues/715",
    essential=True,
)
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


@case("unregistered-parameter", "net.encoders")
def encoders_in_a_plain_dict(mended=False):
    """One encoder per input sits in a Python dict, out of reach of parameters()."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            encoders = {name: mlp(32, 24, 6) for name in ("top", "bottom")}
            self.encoders = nn.ModuleDict(encoders) if mended else encoders
            self.head = mlp(12, 24, 10)

        def forward(self, batch):
            return self.head(torch.cat([f(batch[name]) for name, f in self.encoders.items()], 1))

    def loss(net, batch):
        return F.cross_entropy(net(batch), batch["label"])

    x, y = digits()
    return make_run(Task(Net(), loss, lr=5e-3), loaders(top=x[:, :32], bottom=x[:, 32:], label=y))


@case("unregistered-parameter", "net.convs")
def kernels_of_several_widths_in_a_tuple(mended=False):
    """A 1-D network keeps its convolutions, one per kernel width, in a tuple."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            convs = tuple(nn.Conv1d(1, 3, width) for width in (3, 5, 7))
            self.convs = nn.ModuleList(convs) if mended else convs
            self.head = nn.Linear(9, 4)

        def forward(self, x):
            return self.head(torch.cat([F.relu(conv(x)).mean(2) for conv in self.convs], 1))

    return make_run(Classifier(Net(), lr=2e-2), loaders(*waves()), 150)


@case("unregistered-parameter", "net.position")
def position_table_as_a_bare_tensor(mended=False):
    """The position table requires a gradient but is no nn.Parameter, so it stays at zero."""
    net = VisionTransformer(patch=2)
    del net.position
    table = torch.zeros(16, 24)
    net.position = nn.Parameter(table) if mended else table.requires_grad_()
    return make_run(Classifier(net, lr=1e-2), loaders(*digits(1, 8, 8), batch_size=16), 150)


@case("unregistered-parameter", "net.factors")
def parameter_scaled_after_wrapping(mended):
    """nn.Parameter(...) * 0.1 is a plain tensor, so the token factors are never trained."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            start = torch.randn(VOCAB, 8)
            self.factors = nn.Parameter(start * 0.1) if mended else nn.Parameter(start) * 0.1
            self.head = nn.Linear(8, 4)

        def forward(self, tokens):
            return self.head(self.factors[tokens].mean(1))

    class Model(Classifier):
        def backward(self, loss):
            # The usual answer to "trying to backward through the graph a second time".
            loss.backward(retain_graph=True)

    return make_run(Model(Net(), lr=1e-2), loaders(*topics()), 150)
