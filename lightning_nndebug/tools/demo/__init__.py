"""``nndebug demo``: one healthy run and six broken ones, under the default callbacks."""

import logging
import shlex
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rich import get_console

from lightning_nndebug.errors import InputError
from lightning_nndebug.output.table import Table

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule
    from torch.utils.data import DataLoader

FOLDER = Path("nndebug_demo")
_EPOCHS = 6


def run_demo() -> None:
    """Train on scikit-learn's digits, and write the logs under ``nndebug_demo``."""
    if find_spec("sklearn") is None:
        raise InputError("the demo needs the demo extra: pip install scikit-learn")
    try:
        FOLDER.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {FOLDER.absolute()}: {error.strerror}") from error

    # Imported late, so that the errors above do not wait for torch.
    from lightning.pytorch import seed_everything

    from lightning_nndebug.tools.demo import digits

    # Lightning's tips and its own deprecations would bury the findings.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning\\.")
    runs = {
        "healthy": (digits.DigitClassifier, "Nothing is wrong."),
        "detached_layer": (digits.DetachedEncoder, "The encoder's output is detached."),
        "forgotten_layer": (digits.ForgottenLayer, "One layer is left out of the optimizer."),
        "dead_relus": (digits.NegativeBiases, "The biases of one layer start far below zero."),
        "nan_batch": (digits.DigitClassifier, "One pixel of one training image is NaN."),
        "wrong_accuracy": (digits.ComparesAllPairs, "Each prediction meets every label."),
        "lost_snapshot": (digits.KeepsLiveWeights, "The best weights are kept without a copy."),
    }
    console, rows = get_console(), []
    for name, (model_class, story) in runs.items():
        console.print(f"\n[bold reverse] {name} [/] {story}", highlight=False)
        seed_everything(0, verbose=False)
        loaders = digits.digit_loaders(missing_pixel=name == "nan_batch")
        rows.append((name, *_train(name, model_class(), loaders)))
    table = Table("", ("Run", "Accuracy", "Finding", "Where"), rows)
    print(f"\n{table.as_text(console.width)}\n")
    print(
        f"See the curves and findings:  tensorboard --logdir {shlex.quote(str(FOLDER.absolute()))}"
    )
    print("Read up on a finding:         nndebug explain no-gradient")


def _train(
    name: str, model: "LightningModule", loaders: tuple["DataLoader", "DataLoader"]
) -> tuple[str, str, str]:
    """The validation accuracy, the rules that fired and their places."""
    from lightning.pytorch import Trainer
    from lightning.pytorch.loggers import TensorBoardLogger

    from lightning_nndebug.callbacks.base import findings
    from lightning_nndebug.callbacks.suite import default_callbacks

    trainer = Trainer(
        callbacks=[*default_callbacks()],
        logger=TensorBoardLogger(FOLDER, name, default_hp_metric=False),
        accelerator="cpu",
        max_epochs=_EPOCHS,
        log_every_n_steps=5,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, *loaders)
    alarms = [finding for finding in findings(trainer) if finding.is_alarm]
    return (
        f"{float(trainer.callback_metrics['val_accuracy']):.1%}",
        "\n".join(alarm.rule for alarm in alarms) or "none",
        "\n".join(alarm.where or "" for alarm in alarms),
    )
