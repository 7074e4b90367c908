"""Runs in which some weights are not updated, or not by their gradient alone."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

from scorecard.architectures import (
    Denoiser,
    RecurrentClassifier,
    VisionTransformer,
    layers_of,
    wave_convnet,
)
from scorecard.data import bandit, digits, loaders, ring, topics, waves
from scorecard.losses import action_value, classify, denoise, regress
from scorecard.modules import Classifier, ManualTask, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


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


@case("unregistered-parameter", "net.position")
def position_table_as_a_bare_tensor(mended=False):
    """The position table requires a gradient but is no nn.Parameter, so it stays at zero."""
    net = VisionTransformer(patch=2)
    del net.position
    table = torch.zeros(16, 24)
    net.position = nn.Parameter(table) if mended else table.requires_grad_()
    return make_run(Classifier(net, lr=1e-2), loaders(*digits(1, 8, 8), batch_size=16), 150)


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


@case("weights-frozen", also_fair=("no-gradient",))
def gradients_cleared_before_the_step(mended=False):
    """zero_grad sits between backward and step, so the step has nothing to apply."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(loss)
            if not mended:
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()

    return make_run(Model(Denoiser(), denoise, lr=5e-3), loaders(ring(), batch_size=64))


@case("weights-frozen", "net")
def target_network_synced_backwards(mended=False):
    """The target network is copied into the online one after each step, undoing the update."""

    class Model(Task):
        def __init__(self):
            super().__init__(mlp(6, 48, 4), action_value, lr=1e-2)
            self.target = copy.deepcopy(self.net).requires_grad_(False)

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            source, sink = (self.net, self.target) if mended else (self.target, self.net)
            sink.load_state_dict(source.state_dict())

    return make_run(Model(), loaders(*bandit()), 150)


@case("updates-rounded-away", "net")
def bf16_factors_tuned_in_small_steps(mended=False):
    """Pretrained factors near 1 are tuned in pure bfloat16, by steps below its spacing."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.users = nn.Embedding.from_pretrained(users.clone(), freeze=False)
            self.items = nn.Embedding.from_pretrained(items.clone(), freeze=False)

        def forward(self, user, item):
            return (self.users(user) * self.items(item)).sum(1)

    users, items = torch.randn(2, 20, 6).sign() * (0.6 + torch.rand(2, 20, 6))
    user, item = torch.randint(20, (2, 3000))
    drifted = users + 0.15 * torch.randn_like(users)
    rating = (drifted[user] * items[item]).sum(1) + 0.1 * torch.randn(3000)
    data = loaders(user, item, rating, batch_size=64)
    precision = "32-true" if mended else "bf16-true"
    return make_run(Task(Net(), regress, lr=1e-3), data, 250, precision=precision)


@case("updates-rounded-away", "net.log_scale")
def bf16_temperature_never_moves(mended=False):
    """A model cast to bfloat16 has a learned logit scale, for which each step is too small."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(64, 32, 16)
            self.prototypes = nn.Parameter(0.1 * torch.randn(10, 16))
            self.log_scale = nn.Parameter(torch.tensor(1.05))

        def forward(self, x):
            h = F.normalize(self.encoder(x.to(self.log_scale.dtype)))
            return (self.log_scale.exp() * h @ F.normalize(self.prototypes).T).float()

    net = Net() if mended else Net().bfloat16()
    return make_run(Classifier(net, lr=2e-3), loaders(*digits()), 250)


@case("gradients-not-zeroed")
def wrong_optimizer_is_cleared(mended=False):
    """Of two optimizers, the first is cleared twice and the second never."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            encoder, decoder = self.optimizers()
            encoder.zero_grad()
            (decoder if mended else encoder).zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            encoder.step()
            decoder.step()

        def configure_optimizers(self):
            return [Adam(half.parameters(), self.lr) for half in self.net]

    x, _ = digits()
    net = nn.Sequential(mlp(64, 32, 12), mlp(12, 32, 64))
    return make_run(Model(net, regress, lr=1e-2), loaders(x, x), 400)


@case("gradients-not-zeroed")
def zero_grad_hook_lacks_its_call(mended=False):
    """An override of optimizer_zero_grad names the method and does not call it."""

    class Model(Task):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad() if mended else optimizer.zero_grad

    model = Model(wave_convnet(), classify, partial(SGD, momentum=0.9), lr=0.03)
    return make_run(model, loaders(*waves()))
