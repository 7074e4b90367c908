"""Healthy runs that look suspicious."""

import copy
from collections import namedtuple
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, StackDataset, WeightedRandomSampler

from scorecard.architectures import Residual, TemporalConvNet, UNet, layers_of
from scorecard.data import VOCAB, bandit, chain, digits, loaders, ring, standardise, surface
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, FineTuner, ManualTask, Task, each_step
from scorecard.networks import convnet, mlp
from scorecard.registry import case, make_run

Transition = namedtuple("Transition", "state action reward")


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


@case()
def mean_teacher():
    """A frozen copy follows the student by moving averages and supplies a second target."""

    class Model(Task):
        def __init__(self):
            super().__init__(mlp(64, 48, 10), classify, lr=5e-3)
            self.teacher = copy.deepcopy(self.net).requires_grad_(False).eval()

        def training_step(self, batch, batch_idx):
            x, _ = batch
            student = self.net(x + 0.2 * torch.randn_like(x)).softmax(1)
            agreement = F.mse_loss(student, self.teacher(x).softmax(1))
            return super().training_step(batch, batch_idx) + agreement

        def on_train_batch_end(self, outputs, batch, batch_idx):
            for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.05)

    return make_run(Model(), loaders(*digits()))


@case()
def policy_gradient_with_a_baseline():
    """The surrogate loss hovers about zero and rewards are centred over the batch."""

    def surrogate(net, batch):
        policy = torch.distributions.Categorical(logits=net(batch.state))
        advantage = (batch.reward - batch.reward.mean()) / batch.reward.std()
        weight = 4 * policy.log_prob(batch.action).exp()
        return -(weight * advantage).mean() - 0.1 * policy.entropy().mean()

    def collate(samples):
        return Transition(*(torch.stack(column) for column in zip(*samples, strict=True)))

    data = loaders(*bandit(), batch_size=64, collate=collate)
    return make_run(Task(mlp(6, 32, 4, act=nn.Tanh), surrogate), data)


@case()
def graphs_packed_into_one_node_list():
    """The first axis holds the nodes of many graphs, which rightly exchange messages."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.message, self.readout = mlp(8, 24, 24), mlp(24, 24, 1)

        def forward(self, nodes, edges, graph):
            source, sink = edges
            sent = F.relu(self.message(torch.cat([nodes[source], nodes[sink]], 1)))
            pooled = sent.new_zeros(int(graph.max()) + 1, 24).index_add(0, graph[sink], sent)
            return self.readout(pooled / 5)

    def collate(samples):
        nodes, y = (torch.stack(column) for column in zip(*samples, strict=True))
        index = torch.arange(5 * len(y)).view(-1, 5)
        edges = torch.stack([index.flatten(), index.roll(1, 1).flatten()])
        return nodes.flatten(0, 1), edges, index.flatten() // 5, y

    nodes = torch.randn(1800, 5, 4)
    y = standardise((nodes - nodes.roll(1, 1))[..., 0].abs().mean(1))
    return make_run(Task(Net(), regress, lr=5e-3), loaders(nodes, y, collate=collate))


@case()
def tagger_that_reads_both_ways():
    """Each tag depends on both neighbours, and a bidirectional GRU may see them."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.rnn = nn.GRU(16, 16, batch_first=True, bidirectional=True)
            self.head = nn.Linear(32, 3)

        def forward(self, tokens):
            return self.head(self.rnn(self.embed(tokens))[0])

    tokens = torch.randint(VOCAB, (2000, 8))
    tags = F.pad(tokens % 2, (1, -1)) + F.pad(tokens % 2, (-1, 1))
    return make_run(Task(Net(), classify, lr=5e-3), loaders(tokens, tags), 120)


@case()
def small_t5():
    """An encoder-decoder with shared embeddings and dropout, which shifts its own labels."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=VOCAB,
        d_model=32,
        d_kv=16,
        d_ff=48,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    source = torch.randint(2, 14, (2000, 4))
    data = loaders(input_ids=source, labels=source.sort(1).values + 14, batch_size=16)
    return make_run(FineTuner(T5ForConditionalGeneration(config), lr=5e-3), data, 100)


@case()
def physics_informed_fit():
    """The loss differentiates the network, on one fixed grid that is all the data there is."""

    def loss(net, batch):
        with torch.enable_grad():
            t = batch["t"].clone().requires_grad_()
            u = net(t)
            (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (slope + 2 * u).square().mean() + (net(t.new_zeros(1, 1)) - 1).square().mean()

    def error(net, batch):
        return F.mse_loss(net(batch["t"]), (-2 * batch["t"]).exp())

    grids = torch.linspace(0, 2, 64)[:, None], 2 * torch.rand(64, 1)
    data = [DataLoader([{"t": t}], batch_size=None) for t in grids]
    model = Task(mlp(1, 24, 24, 1, act=nn.Tanh), loss, lr=5e-3, val_loss=error)
    return make_run(model, data, check_val_every_n_epoch=25)


@case()
def mixture_density_network():
    """A softmax gives mixture weights inside a log-sum-exp, and targets broadcast over modes."""

    def loss(net, batch):
        x, y = batch
        logits, mean, spread = net(x).chunk(3, 1)
        normal = torch.distributions.Normal(mean, F.softplus(spread) + 0.05)
        return -(logits.softmax(1).log() + normal.log_prob(y)).logsumexp(1).mean()

    points = ring()
    net = mlp(1, 32, 9, act=nn.Tanh)
    net[2].bias.data[3:6] = torch.tensor([-1.0, 0.0, 1.0])
    data = loaders(points[:, :1], points[:, 1:], batch_size=64)
    return make_run(Task(net, loss, lr=1e-2), data, 250)


@case()
def residual_denoiser():
    """The target is nearly the input, the branch starts at zero, and the loss is small."""
    net = Residual(UNet(width=10))
    nn.init.zeros_(net[0].head.weight)
    nn.init.zeros_(net[0].head.bias)
    clean = (digits(1, 8, 8)[0] > 0.2).float() - 0.5
    data = loaders(clean + 0.1 * torch.randn_like(clean), clean, batch_size=16)
    return make_run(Task(net, regress), data)


@case()
def counts_with_a_poisson_loss():
    """Inputs are raw integer ids and counts, logged inside the model, and targets are skewed."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.store = nn.Embedding(2000, 4)
            self.body = mlp(5, 24, 1)

        def forward(self, store, visits):
            return self.body(torch.cat([self.store(store), visits.log1p()[:, None] - 5], 1))

    def loss(net, batch):
        rate = net(batch["store"], batch["visits"]).squeeze(1)
        return F.poisson_nll_loss(rate, batch["sales"], full=True)

    store, visits = 100 * torch.randint(20, (2400,)), (5 + torch.randn(2400)).exp().round()
    sales = torch.poisson(visits**0.7 * (0.03 + store / 20_000))
    return make_run(Task(Net(), loss, lr=5e-3), loaders(store=store, visits=visits, sales=sales))


@case()
def classes_balanced_by_resampling():
    """Rare classes are drawn with replacement, so samples recur though batches do not."""
    x, y = digits(1, 8, 8)
    val = loaders(x, y)[1]
    kept = (torch.arange(len(y)) < 1500) & ((y < 5) | (torch.rand(len(y)) < 0.3))
    x, y = x[kept], y[kept]
    sampler = WeightedRandomSampler(1 / y.bincount()[y], len(y))
    data = DataLoader(StackDataset(x, y), 32, sampler=sampler), val
    return make_run(Classifier(convnet()), data, 120)


@case()
def pruned_weights_stay_at_zero():
    """A mask holds most weights at zero, where their gradient is zero too."""
    from torch.nn.utils import parametrize

    class Mask(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.register_buffer("kept", torch.rand_like(weight) < 0.3)

        def forward(self, weight):
            return weight * self.kept

    net = mlp(64, 96, 10)
    for layer in layers_of(net):
        parametrize.register_parametrization(layer, "weight", Mask(layer.weight))
    return make_run(Classifier(net, lr=1e-2), loaders(*digits()))


@case()
def sharpness_aware_steps():
    """Each step runs backward twice, and moves the weights uphill and back in between."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            loss = super().training_step(batch, batch_idx)
            self.manual_backward(loss)
            norm = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            uphill = {p: 0.05 * p.grad / norm for p in self.parameters()}
            for parameter, move in uphill.items():
                parameter.data += move
            optimizer.zero_grad()
            self.manual_backward(self.loss(self.net, batch))
            for parameter, move in uphill.items():
                parameter.data -= move
            optimizer.step()
            optimizer.zero_grad()
            return loss

    model = Model(mlp(64, 48, 10), classify, partial(SGD, momentum=0.9), lr=0.05)
    return make_run(model, loaders(*digits()), 150)


@case()
def inverse_square_root_schedule():
    """The optimizer's rate is 1.0, which the schedule turns into a small one; bf16 autocast."""
    noam = each_step(
        lr_scheduler.LambdaLR, lambda i: 0.06 * min((i + 1) / 30**1.5, (i + 1) ** -0.5)
    )
    tokens = chain(length=9)
    model = Task(TemporalConvNet(), classify, lr=1.0, schedule=noam)
    data = loaders(tokens[:, :-1], tokens[:, 1:], batch_size=16)
    return make_run(model, data, precision="bf16-mixed")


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


@case()
def step_decay_with_early_stopping():
    """The rate drops tenfold twice, and the fit stops when validation levels off."""
    from lightning.pytorch.callbacks import EarlyStopping

    decay = partial(lr_scheduler.MultiStepLR, milestones=[4, 6])
    net = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.ReLU(), *mlp(64, 32, 1))
    model = Task(net, regress, partial(SGD, momentum=0.9, nesterov=True), 0.02, schedule=decay)
    stop = EarlyStopping("val_loss", min_delta=0.005, patience=2)
    return make_run(model, loaders(*surface(noise=0.3), batch_size=48), 400, callbacks=[stop])
