"""``lightning.pytorch`` and ``pytorch_lightning``, imported before or after this package.

What was imported first is fixed for a process, so each order gets a child of its own.
"""

import subprocess
import sys

import pytest

SCRIPT = """
import importlib, math, sys
import torch

if sys.argv[1] == "ours first":
    import lightning_nndebug as nnd
    nnd.NonFiniteGuard, nnd.default_callbacks
packages = [importlib.import_module(name) for name in ("pytorch_lightning", "lightning.pytorch")]
import lightning_nndebug as nnd

torch.manual_seed(0)
x = torch.randn(96, 8)
y = (x[:, 0] > 0).long()
x[70] = math.nan

for package in packages:

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 2)

        def training_step(self, batch, index):
            loss = torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 16)
    for callbacks in (nnd.NonFiniteGuard(), [nnd.NonFiniteGuard()], nnd.default_callbacks()):
        model = Model()
        trainer = package.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=callbacks, logger=False
        )
        trainer.fit(model, loader)
        alarms = [finding.rule for finding in nnd.findings(trainer) if finding.is_alarm]
        assert alarms == ["non-finite"], alarms
        assert model.layer.weight.isfinite().all()
    result = nnd.OverfitBatchSanity(on_failure="warn").run(Model(), loader)
    assert result.curve[-1] < result.curve[0], result
"""


@pytest.mark.parametrize("order", ["ours first", "theirs first"])
@pytest.mark.slow
def test_both_trainers_take_our_callbacks_bare_and_in_a_list(order):
    child = subprocess.run([sys.executable, "-c", SCRIPT, order], capture_output=True, text=True)

    assert child.returncode == 0, child.stderr
