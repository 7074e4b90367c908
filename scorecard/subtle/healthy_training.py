"""Healthy runs whose batches or optimizers look like a fault."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from scorecard.data import diabetes, digits, loaders, surface
from scorecard.losses import classify, regress, segment
from scorecard.modules import Classifier, ManualTask, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case()
def one_sample_left_for_the_last_batch():
    """Each epoch ends with a batch of one, whose gradient is far above that of a mean over 256."""
    x, y = surface(noise=0.5)
    data = loaders(x, y, batch_size=256, n_train=1025)
    return make_run(Task(mlp(8, 16, 1), regress, lr=2e-2), data, 60, check_val_every_n_epoch=6)


@case()
def lbfgs_runs_on_after_converging():
    """LBFGS solves a small regression in a few steps, and then leaves the weights as they are."""
    x, y = diabetes()
    train, val = loaders(x, y)
    data = DataLoader(train.dataset, len(train.dataset)), val
    optimizer = partial(LBFGS, line_search_fn="strong_wolfe")
    model = Task(nn.Linear(10, 1), regress, optimizer, lr=1.0)
    return make_run(model, data, 40, check_val_every_n_epoch=20)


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


@case()
def every_item_is_the_whole_data_set():
    """Full-batch descent: the data set has one item per step, and each is all of the rows."""
    x, y = digits()
    train = DataLoader([(x[:1000], y[:1000])] * 30, batch_size=None)
    return make_run(Classifier(mlp(64, 32, 10), lr=1e-2), (train, loaders(x, y)[1]), 60)


@case()
def reconstruction_then_classification():
    """An encoder first learns with a decoder, then with a head whose loss is far larger."""

    class Model(Task):
        def training_step(self, batch, batch_idx):
            x, _ = batch
            if self.global_step >= 60:
                return super().training_step(batch, batch_idx)
            return F.mse_loss(self.decoder(self.net[0](x)), x)

    x, y = digits()
    model = Model(nn.Sequential(mlp(64, 32, 16), nn.Linear(16, 10)), classify)
    model.decoder = nn.Linear(16, 64)
    return make_run(model, loaders(x / 2, y), 130)


@case()
def learns_from_one_sample_at_a_time():
    """With batches of one, the loss of any few steps says little about its level."""
    data = loaders(*digits(), batch_size=1)
    return make_run(Classifier(mlp(64, 32, 10), SGD, lr=2e-2), data, 250)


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


@case()
def rare_positives_with_a_large_weight():
    """One sample in 200 is a positive that counts a hundredfold, so the norms have a heavy tail."""

    def loss(net, batch):
        x, y = batch
        return F.binary_cross_entropy_with_logits(net(x)[:, 0], y, pos_weight=torch.tensor(100.0))

    x = torch.randn(6000, 8)
    y = (torch.rand(6000) < 0.005).float()
    x += 1.2 * y[:, None]
    return make_run(Task(mlp(8, 16, 1), loss, lr=1e-2), loaders(x, y), 200)


@case()
def optimizer_climbs_a_log_likelihood():
    """The step returns a log-likelihood, and the optimizer has maximize=True."""
    model = Task(
        mlp(64, 32, 10),
        lambda net, batch: -classify(net, batch),
        partial(Adam, maximize=True),
        val_loss=classify,
    )
    return make_run(model, loaders(*digits()), 120)


@case()
def one_hot_rows_recur_in_validation():
    """With 300 categories in 3,000 rows, most validation rows must equal a training row."""
    category = torch.randint(300, (3000,))
    data = loaders(F.one_hot(category).float(), category % 4, batch_size=64)
    return make_run(Classifier(mlp(300, 16, 4), lr=1e-2), data, 100)


@case()
def one_mask_per_batch():
    """With a batch of one, there is no other sample whose targets could fit as well."""
    x = torch.randn(1500, 1, 8, 8)
    mask = (x + 0.7 * torch.randn_like(x) > 0).float()
    data = loaders(image=x, mask=mask, batch_size=1)
    return make_run(Task(nn.Conv2d(1, 1, 3, padding=1), segment, lr=1e-2), data, 1050)
