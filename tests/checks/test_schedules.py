"""Each fault of each scheduler is told, and a rate of zero at once."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping
from torch.optim import lr_scheduler

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, blobs, fit, loader


class Scheduled(Classifier):
    def __init__(self, *schedulers):
        super().__init__()
        self.builders = schedulers

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [build(optimizer) for build in self.builders]


def test_a_rate_of_zero_is_told_in_the_opening_steps_also_under_early_stopping():
    model = Scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 100, 1.0)))
    callbacks = [*nnd.default_callbacks(), EarlyStopping("loss")]

    (finding,) = alarms(fit(model, loader(batch_size=4), callbacks, max_epochs=1))

    assert (finding.rule, finding.step < 10) == ("lr-schedule", True)
    assert '"interval": "step"' in finding.fix


@pytest.mark.parametrize(("batch_size", "is_told"), [(2, True), (16, False)])
def test_a_first_epoch_at_zero_is_told_at_once_if_it_is_long(batch_size, is_told):
    class ByHand(Classifier):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = self.lr * self.current_epoch

    callbacks = [nnd.WeightDeltaCheck()]

    trainer = fit(ByHand(), loader(batch_size=batch_size), callbacks, max_epochs=2)

    assert [(f.rule, f.step < 10) for f in alarms(trainer)] == [("weights-frozen", True)] * is_told


def test_two_schedulers_with_a_fault_each_give_two_findings():
    def cosine(optimizer):
        return {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, 4), "interval": "step"}

    def plateau(optimizer):
        return {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, "max"), "monitor": "loss"}

    found = alarms(fit(Scheduled(cosine, plateau), None, [nnd.OptimizerCheck()], max_epochs=4))

    assert [(f.rule, f.message.split()[0]) for f in found] == [
        ("lr-schedule", "CosineAnnealingLR"),
        ("lr-schedule", "ReduceLROnPlateau"),
    ]


def test_one_scheduler_with_two_faults_gives_two_findings():
    def tiny_and_gone(optimizer):
        factor = lr_scheduler.LambdaLR(optimizer, lambda step: 1e-3 * 0.5**step)
        return {"scheduler": factor, "interval": "step"}

    found = alarms(fit(Scheduled(tiny_and_gone), None, [nnd.OptimizerCheck()], max_epochs=4))

    assert [(f.rule, f.evidence["aspect"]) for f in found] == [
        ("lr-schedule", "pace"),
        ("lr-schedule", "decay"),
    ]


@pytest.mark.parametrize(("per_epoch", "found"), [(250, ["lr-schedule"]), (16, []), (100, [])])
def test_a_cycle_that_counts_samples_is_no_short_trial(per_epoch, found):
    def cycle(optimizer):
        one = lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=2, steps_per_epoch=per_epoch)
        return {"scheduler": one, "interval": "step"}

    trainer = fit(Scheduled(cycle), loader(*blobs(250)), [nnd.OptimizerCheck()], max_epochs=2)

    assert [finding.rule for finding in alarms(trainer)] == found
