"""Run as a script: fits in processes that Lightning starts, and prints what their parent sees."""

import json
from math import nan

from lightning.pytorch.loggers import CSVLogger
from torch.multiprocessing import ProcessRaisedException

import lightning_nndebug as nnd
from tests.backends.distributed.fitting import Net, local_state
from tests.support import blobs, loader, make_trainer


class Planted(Net):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.states = fault, []

    def forward(self, x):
        return super().forward(x).softmax(1) if self.fault == "crash" else super().forward(x)

    def training_step(self, batch, batch_idx):
        is_hit = self.global_rank == 1 and batch_idx >= 6
        if is_hit and self.fault == "crash":
            raise KeyError("the user's own")
        factor = {"lasting": nan, "once": {6: nan, 15: 1e4}.get(batch_idx, 1)}.get(self.fault, 1)
        return self.loss(*batch) * (factor if is_hit else 1)

    def on_train_batch_end(self, *args):
        self.states.append(local_state(self.trainer))

    def on_train_end(self):
        unchanged = [i for i in range(1, len(self.states)) if self.states[i] == self.states[i - 1]]
        assert unchanged == ([6, 15] if self.fault == "once" else [])


def fit(callbacks, strategy, fault, **options):
    trainer = make_trainer(callbacks, strategy=strategy, devices=2, max_epochs=1, **options)
    error = ""
    try:
        trainer.fit(Planted(fault), loader(*blobs(640)))
    except ProcessRaisedException as raised:
        error = str(raised)
    return trainer, error


def alarms(trainer):
    return {f.rule: f.evidence.get("ranks") for f in nnd.findings(trainer) if f.is_alarm}


def main():
    # One list and one folder for all the fits.
    suite = [*nnd.default_callbacks(preflight=False), nnd.GradSpikeGuard(max_norm=100)]
    fits = {
        "lasting": fit(suite, "ddp_spawn", "lasting"),
        "once": fit(suite, "ddp_spawn", "once", logger=CSVLogger("logs"), log_every_n_steps=1),
        "crash": fit(suite, "ddp_fork", "crash"),
        "forked": fit(suite, "ddp_fork", "once"),
        "healthy": fit(suite, "ddp_fork", None),
    }
    report = {name: {"alarms": alarms(t), "error": error} for name, (t, error) in fits.items()}
    fits["forked"][0].validate(Planted(), loader(), verbose=False)
    for name, (trainer, _) in fits.items():
        report[name]["asked_again"] = alarms(trainer)
    with open("report.json", "w") as file:
        json.dump(report, file)


if __name__ == "__main__":
    main()
