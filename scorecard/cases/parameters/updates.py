"""Weights that stand still, lose their updates to rounding or decay away, and their look-alikes."""

import copy
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adam, AdamW
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from scorecard.architectures import Denoiser, RecurrentClassifier, UNet, layers_of, pretrained
from scorecard.data import VOCAB, bandit, diabetes, digits, loaders, ring, strokes, topics
from scorecard.losses import action_value, classify, denoise, regress, segment
from scorecard.modules import Classifier, ManualTask, Task
from scorecard.networks import convnet, mlp
from scorecard.registry import case, make_run


@case("weights-frozen", None, "https://github.com/Kai-46/minFM/issues/4", essential=True)
def spike_guard_drops_every_step(mended=False):
    """A guard against large gradients has a limit below the usual norm and drops every update."""

    class Model(Classifier):
        max_norm = 50.0 if mended else 0.5

        def on_before_optimizer_step(self, optimizer):
            norm = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            if norm > self.max_norm:
                optimizer.zero_grad()

    return make_run(Model(convnet()), loaders(*digits(1, 8, 8)))


@case()
def actor_updated_every_third_batch():
    """The critic steps on every batch and the actor on every third, so it often stands still."""

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.actor = mlp(3, 24, 1).append(nn.Tanh())
            self.critic = mlp(4, 48, 1)

        def training_step(self, batch, batch_idx):
            state, action, reward = batch
            for_actor, for_critic = self.optimizers()
            for_critic.zero_grad()
            self.manual_backward(regress(self.critic, (torch.cat([state, action], 1), reward)))
            for_critic.step()
            if batch_idx % 3 == 2:
                for_actor.zero_grad()
                self.manual_backward(-self.critic(torch.cat([state, self.actor(state)], 1)).mean())
                for_actor.step()

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", regret(batch[0], self.actor(batch[0])).mean())

        def configure_optimizers(self):
            return Adam(self.actor.parameters(), 3e-3), Adam(self.critic.parameters(), 1e-2)

    def regret(state, action):
        return (action[:, 0] - 0.6 * state[:, 0].tanh()).square()

    state, action = torch.randn(2400, 3), 2 * torch.rand(2400, 1) - 1
    return make_run(Model(), loaders(state, action, -regret(state, action), batch_size=64), 320)


@case()
def adam_hands_over_to_sgd():
    """Two optimizers hold the same weights, and the second waits for the last steps."""

    class Model(ManualTask):
        def configure_optimizers(self):
            return Adam(self.parameters(), self.lr), SGD(self.parameters(), 0.05)

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()[self.global_step >= 110]
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    return make_run(Model(mlp(64, 32, 10), classify, lr=1e-2), loaders(*digits()), 130)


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


@case()
def lbfgs_runs_on_after_converging():
    """LBFGS solves a small regression in a few steps, and then leaves the weights as they are."""
    x, y = diabetes()
    train, val = loaders(x, y)
    data = DataLoader(train.dataset, len(train.dataset)), val
    optimizer = partial(LBFGS, line_search_fn="strong_wolfe")
    model = Task(nn.Linear(10, 1), regress, optimizer, lr=1.0)
    return make_run(model, data, 40, check_val_every_n_epoch=20)


@case("weights-frozen")
def clipping_switched_off_with_zero(mended):
    """A limit of 0 was meant to switch clipping off, and scales every gradient to nothing."""

    class Model(Classifier):
        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            nn.utils.clip_grad_norm_(self.parameters(), float("inf") if mended else 0.0)

    return make_run(Model(RecurrentClassifier(nn.GRU), lr=1e-2), loaders(*topics()), 100)


@case(essential=True)
def sparse_embedding_table():
    """Gradients are sparse tensors, and most rows of the table are never touched."""
    x, y = topics(vocab=200)
    net = nn.Sequential(nn.EmbeddingBag(5000, 16, sparse=True), nn.Linear(16, 4))
    nn.init.normal_(net[0].weight, std=0.1)
    return make_run(Classifier(net, SGD, lr=2.0), loaders(x, y), 300)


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


@case()
def q_learning_with_a_target_network():
    """A copy that gets no gradient changes only every 25 steps, and the loss jumps when it does."""

    class Model(Task):
        def __init__(self):
            super().__init__(mlp(6, 48, 4), None, lr=5e-3)
            self.target = copy.deepcopy(self.net)

        def temporal_difference(self, batch):
            with torch.no_grad():
                goal = batch["reward"] + 0.5 * self.target(batch["following"]).amax(1)
            return action_value(self.net, (batch["state"], batch["action"], goal))

        def training_step(self, batch, batch_idx):
            if self.global_step % 25 == 0:
                self.target.load_state_dict(self.net.state_dict())
            return self.temporal_difference(batch)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.temporal_difference(batch))

        def configure_optimizers(self):
            return Adam(self.net.parameters(), self.lr)

    state, action, reward = bandit()
    following = 0.8 * state + 0.3 * torch.randn_like(state)
    data = loaders(state=state, action=action, reward=reward, following=following)
    return make_run(Model(), data, 240)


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


@case("weights-frozen", also_fair=("lr-too-low", "lr-schedule"))
def warmup_by_integer_division(mended=False):
    """A hand-written warm-up divides with //, so the rate is zero on every step."""

    class Model(Task):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            done = min(self.global_step + 1, 20)
            for group in optimizer.param_groups:
                group["lr"] = self.lr * done / 20 if mended else self.lr * done // 20
            optimizer.step(closure)

    image, mask = strokes()
    data = loaders(image=image, mask=mask, batch_size=16)
    return make_run(Model(UNet(), segment, lr=1e-2), data, 120)


@case()
def scheduler_holds_the_body_at_zero():
    """The head learns alone, while a scheduler keeps the body's rate at zero."""

    class Model(Task):
        def configure_optimizers(self):
            groups = [{"params": self.net[i].parameters()} for i in (0, 2)]
            optimizer = Adam(groups, self.lr)
            scheduler = LambdaLR(optimizer, [lambda epoch: float(epoch >= 2), lambda _: 1.0])
            return [optimizer], [scheduler]

    return make_run(Model(mlp(64, 32, 10), classify, lr=1e-2), loaders(*digits()), 120)


@case()
def body_given_its_rate_by_hand_later():
    """The body's group starts at a rate of zero, and a hook raises it after 30 steps."""

    class Model(Task):
        def configure_optimizers(self):
            body, head = (self.net[i].parameters() for i in (0, 2))
            return Adam([{"params": body, "lr": 0.0}, {"params": head}], self.lr)

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 30:
                self.trainer.optimizers[0].param_groups[0]["lr"] = self.lr

    return make_run(Model(mlp(64, 32, 10), classify, lr=1e-2), loaders(*digits()), 80)


@case(
    "updates-rounded-away",
    "net.1",
    "https://github.com/vllm-project/speculators/pull/765",
    essential=True,
)
def bf16_norm_gains_stay_at_one(mended=False):
    """In pure bfloat16 the step is below half the spacing at 1.0, so norm gains never move."""
    net = nn.Sequential(nn.Linear(64, 16), nn.RMSNorm(16), nn.GELU(), nn.Linear(16, 10))
    precision = "bf16-mixed" if mended else "bf16-true"
    return make_run(Classifier(net, lr=4e-4), loaders(*digits()), 250, precision=precision)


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


@case("updates-rounded-away", "net", also_fair=("lr-too-low",))
def bf16_checkpoint_tuned_with_sgd(mended=False):
    """A pretrained network is tuned in pure bfloat16 by SGD steps too small to register."""
    x, y = digits()
    net = pretrained(mlp(64, 48, 10), classify, x, y)
    model = Classifier(net, SGD, lr=5e-4)
    precision = "32-true" if mended else "bf16-true"
    return make_run(model, loaders(x + 0.6 * torch.randn(64), y), 400, precision=precision)


@case("updates-rounded-away", "net", also_fair=("lr-too-low",))
def bf16_token_table_under_adagrad(mended):
    """Adagrad's shrinking steps fall below the spacing of a unit-normal table in bfloat16."""
    net = nn.EmbeddingBag(VOCAB, 4, mode="sum")

    def loss(net, batch):
        return F.cross_entropy(net(batch[0]).float(), batch[1])

    task = Task(net, loss, partial(Adagrad, initial_accumulator_value=0.1), 0.012)
    precision = "32-true" if mended else "bf16-true"
    return make_run(task, loaders(*topics()), 600, precision=precision)


@case("updates-rounded-away", "net")
def bf16_moves_only_the_small_weights(mended):
    """In bfloat16, Adam's steps register in the entries near zero and in no others."""
    net = nn.Sequential(nn.EmbeddingBag(32, 32), nn.Linear(32, 4, bias=False))
    net[1].requires_grad_(False)
    precision = "32-true" if mended else "bf16-true"
    return make_run(Classifier(net, lr=1e-3), loaders(*topics()), 300, precision=precision)


@case()
def pure_bf16_with_ample_steps():
    """Weights are small and steps large enough for bfloat16, though a few round to nothing."""
    model = Classifier(mlp(64, 48, 10), lr=5e-3)
    return make_run(model, loaders(*digits()), precision="bf16-true")


@case("weight-scale", "net")
def decoupled_decay_applied_as_a_penalty(mended):
    """A decay that suits AdamW goes to Adam, where it outweighs the loss."""
    optimizer = partial(AdamW if mended else Adam, weight_decay=0.3)
    return make_run(Classifier(mlp(64, 48, 48, 10), optimizer), loaders(*digits()), 220)
