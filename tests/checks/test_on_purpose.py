"""What well-known recipes do on purpose is no fault, and the same thing by mistake still is."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from tests.support import Classifier, blobs, fit, loader, mlp, rules


def ever_alarmed(model, data=None, callbacks=(), **options):
    trainer = fit(model, data, [*nnd.default_callbacks(), *callbacks], **options)
    return [f.rule for f in nnd.findings(trainer) if f.is_alarm or "Withdrawn" in f.message]


def test_fine_tuning_may_leave_batch_norm_out_of_the_optimizer():
    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[:2], train_bn=False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[:2], optimizer, train_bn=False)

    def trainable(parameters, lr):
        return torch.optim.Adam([p for p in parameters if p.requires_grad], lr)

    assert ever_alarmed(Classifier(optimizer=trainable), None, [Thaw()], max_epochs=5) == []


def test_an_inner_loop_may_adapt_a_copy():
    class FirstOrderMaml(Classifier):
        def training_step(self, batch, batch_idx):
            (x, y), fast = batch, copy.deepcopy(self.net)
            inner = torch.optim.SGD(fast.parameters(), 0.01)
            F.cross_entropy(fast(x[:8]), y[:8]).backward()
            inner.step()
            inner.zero_grad()
            self.manual_backward(F.cross_entropy(fast(x[8:]), y[8:]))
            for slow, adapted in zip(self.net.parameters(), fast.parameters(), strict=True):
                slow.grad = adapted.grad
            self.optimizers().step()
            self.optimizers().zero_grad()

    model = FirstOrderMaml(mlp(norm=False))
    model.automatic_optimization = False

    assert ever_alarmed(model, max_epochs=4) == []


def test_a_check_of_a_distributions_arguments_is_no_cut():
    class SpareHead(Classifier):
        def training_step(self, batch, batch_idx):
            torch.distributions.Normal(self.spare(batch[0]), 1.0, validate_args=True)
            return super().training_step(batch, batch_idx)

    model = SpareHead()
    model.spare = nn.Linear(8, 1)

    assert ever_alarmed(model) == []


def test_a_last_layer_may_sit_out_the_first_epoch():
    class Dino(Classifier):
        def on_after_backward(self):
            if self.current_epoch == 0:
                self.net[-1].zero_grad()

    assert ever_alarmed(Dino(), max_epochs=4) == []


@pytest.mark.parametrize(("trains", "found"), [("net", []), ("twin", ["not-in-optimizer"])])
def test_a_copy_outside_the_optimizer_is_excused_only_while_the_original_trains(trains, found):
    class Twins(Classifier):
        def training_step(self, batch, batch_idx):
            x, y = batch
            loss = F.cross_entropy(getattr(self, trains)(x), y)
            return loss + 0.1 * F.mse_loss(getattr(self, trains)(x), self.twin(x))

        def configure_optimizers(self):
            return torch.optim.Adam(self.net.parameters(), self.lr)

    model = Twins(mlp(norm=False))
    model.twin = copy.deepcopy(model.net)

    assert rules(fit(model, None, [nnd.WeightDeltaCheck()], max_steps=12)) == found


def test_a_table_of_equal_priors_is_not_a_symmetric_layer():
    class Priors(Classifier):
        def training_step(self, batch, batch_idx):
            pull = (self.priors * torch.arange(1.0, 9).view(4, 2)).sum()
            return super().training_step(batch, batch_idx) + 0.01 * pull

    model = Priors()
    model.priors = nn.Parameter(torch.full((4, 2), 3.0))

    assert rules(fit(model, None, [nnd.ModelCheck()], max_steps=12)) == []


def test_a_queue_of_negatives_may_raise_the_loss_as_it_fills():
    class Moco(Classifier):
        def training_step(self, batch, batch_idx):
            views = (batch[0] + 0.3 * torch.randn_like(batch[0]) for _ in range(2))
            query, key = (F.normalize(self(view), dim=1) for view in views)
            key = key.detach()
            scores = torch.cat([(query * key).sum(1, keepdim=True), query @ self.queue.T], 1)
            self.queue = torch.cat([self.queue[len(key) :], key])
            return F.cross_entropy(scores / 0.5, torch.zeros(len(key), dtype=torch.long))

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 24))
    model = Moco(net, torch.optim.SGD, lr=0.06)
    model.register_buffer("queue", F.normalize(torch.randn(128, 24), dim=1))

    assert ever_alarmed(model, loader(*blobs(1024)), max_steps=150) == []


@pytest.mark.parametrize(("picks", "found"), [(True, []), (False, ["eval-mode"])])
def test_dropout_that_was_picked_out_for_validation_is_monte_carlo(picks, found):
    class Sampled(Classifier):
        def validation_step(self, batch, batch_idx):
            (self.net[3] if picks else self.net).train()
            self(batch[0].repeat(4, 1))

    assert rules(fit(Sampled(mlp(norm=False)), None, [nnd.ModelCheck()], loader())) == found


@pytest.mark.parametrize(("gain", "found"), [(1, []), (10, ["activation-scale"])])
def test_a_trained_model_may_start_sure_and_wrong(gain, found):
    x, y = blobs(1024)
    model = Classifier(mlp(norm=False))
    fit(model, loader(x, y), max_epochs=1)
    model.net[-1].weight.data *= gain

    trainer = fit(model, loader(x, (y + 1) % 3), [nnd.ActivationStats()], max_epochs=2)

    assert rules(trainer) == found


def test_ready_made_batches_of_two_columns_do_not_break_the_preflight():
    class Points(Classifier):
        def training_step(self, batch, batch_idx):
            return (self(batch) - batch.sum(1, keepdim=True)).square().mean()

    data = DataLoader([torch.randn(50, 2)], batch_size=None)

    assert ever_alarmed(Points(nn.Linear(2, 1)), data, max_epochs=12) == []


@pytest.mark.parametrize(("share", "found"), [(3e-4, []), (0.3, ["batch-mixing"])])
def test_samples_may_meet_within_a_solvers_tolerance(share, found):
    class Solved(Classifier):
        def forward(self, x):
            hidden = self.net[0](x)
            return self.net[1:](hidden * (1 + share * hidden.amax(0)))

    trainer = fit(Solved(mlp(norm=False)), None, [nnd.OverfitBatchSanity(on_failure="warn")])

    assert rules(trainer) == found


def test_an_adapter_at_zero_is_not_blamed_for_a_gradient_that_something_else_stops():
    class Gated(Classifier):
        def forward(self, x):
            return self.net["head"](x + 0 * self.net["up"](self.net["down"](x)))

    layers = {"down": nn.Linear(8, 2), "up": nn.Linear(2, 8, bias=False), "head": nn.Linear(8, 3)}
    nn.init.zeros_(layers["up"].weight)

    assert rules(fit(Gated(nn.ModuleDict(layers)), None, [nnd.ModelCheck()], max_steps=12)) == []
