import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, blobs, fit, loader, rules, scalars, whole_summary


@pytest.mark.parametrize("fused", [False, True])
def test_ratio_scale_and_largest_change_match_a_full_copy(fused):
    model = Classifier(optimizer=lambda p, lr: torch.optim.SGD(p, lr, fused=fused), lr=0.1)
    before = copy.deepcopy(model).state_dict()

    fit(model, None, [nnd.WeightDeltaCheck()], logger=TensorBoardLogger("logs"), max_steps=1)

    logged = {tag: points[0][1] for tag, points in scalars("logs").items()}
    changes = {name: p.detach() - before[name] for name, p in model.named_parameters()}
    weight = model.net[0].weight.detach()
    assert logged["nndebug_weight_scale/net.0.weight"] == pytest.approx(
        weight.square().mean().sqrt().item()
    )
    ratio = changes["net.0.weight"].norm() / weight.norm()
    assert logged["nndebug_update_ratio/net.0.weight"] == pytest.approx(ratio.item(), rel=1e-4)
    largest = max(change.abs().max().item() for change in changes.values())
    assert logged["nndebug_weights/largest_sampled_change"] == pytest.approx(largest)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_scales_are_exact_and_updates_are_seen_for_large_and_small_tensors_in_any_layout(layout):
    convolutions = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 64, 3, padding=1)
    net = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), *convolutions, nn.Flatten(), nn.Linear(256, 3))
    model = Classifier(net.to(memory_format=layout), lr=1e-3)
    check, logger = nnd.WeightDeltaCheck(every_n_steps=1), TensorBoardLogger("logs")

    fit(model, None, [check], logger=logger, max_steps=5, log_every_n_steps=1)

    logged = {tag: points[-1][1] for tag, points in scalars("logs").items()}
    for name, parameter in model.named_parameters():
        scale = parameter.double().square().mean().sqrt().item()
        assert logged[f"nndebug_weight_scale/{name}"] == pytest.approx(scale, rel=1e-5)
        assert logged[f"nndebug_update_ratio/{name}"] > 0


def test_one_changed_row_of_a_large_table_counts_as_changed():
    x, y = blobs(64)
    net = nn.Sequential(nn.EmbeddingBag(200_000, 2), nn.Linear(2, 3))
    net.unused = nn.Parameter(torch.ones(100_000))
    tokens = torch.full(x.shape, 77_777)

    trainer = fit(
        Classifier(net, torch.optim.SGD), loader(tokens, y), [nnd.WeightDeltaCheck()], max_steps=12
    )

    assert "3 of 4 tensors changed" in whole_summary(trainer)
    assert rules(trainer) == []


def test_a_group_with_a_rate_of_zero_is_named():
    class Groups(Classifier):
        def configure_optimizers(self):
            groups = [
                {"params": self.net[0].parameters(), "lr": 0.0},
                {"params": self.net[1:].parameters()},
            ]
            return torch.optim.Adam(groups)

    class Listen(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 10:
                self.early = nnd.findings(trainer)

    listen = Listen()
    (finding,) = alarms(fit(Groups(), None, [nnd.WeightDeltaCheck(), listen]))

    assert [(each.severity, each.where) for each in listen.early] == [("info", "net.0")]
    assert (finding.rule, finding.where) == ("weights-frozen", "net.0")


def test_an_optimizer_step_hook_that_never_steps_is_named():
    class Forgetful(Classifier):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer_closure()

    (finding,) = alarms(fit(Forgetful(), None, [nnd.WeightDeltaCheck()]))

    assert finding.rule == "weights-frozen"
    assert "never stepped" in finding.message


def test_updates_that_stop_in_mid_run_are_found():
    class Stops(Classifier):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step > 30:
                optimizer.zero_grad()

    (finding,) = alarms(fit(Stops(), None, [nnd.WeightDeltaCheck()], max_steps=100))

    assert (finding.rule, 30 < finding.step < 80) == ("weights-frozen", True)


def test_saved_weights_show_in_the_diff(tmp_path):
    model = Classifier()
    model.net[1].requires_grad_(False)
    before = copy.deepcopy(model).state_dict()

    fit(model, None, [nnd.WeightDeltaCheck(save_weights=True)])

    folder = tmp_path / "nndebug" / "weights-0001"
    result = nnd.diff(folder / "start.safetensors", folder / "end.safetensors")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert {tensor.name for tensor in result.changed} == set(trained)
    assert nnd.diff({name: before[name] for name in trained}, folder / "start.safetensors").same


@pytest.mark.parametrize("step", [1, -1])
def test_its_limit_holds_whichever_callback_comes_first(step):
    check = nnd.WeightDeltaCheck(nnd.Thresholds(min_weight_change=10.0))

    trainer = fit(Classifier(), None, [nnd.OptimizerCheck(), check][::step], max_steps=3)

    assert "0 of 6 tensors changed" in whole_summary(trainer)
