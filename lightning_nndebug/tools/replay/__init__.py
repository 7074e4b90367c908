"""Repeats a captured bad step."""

import copy
import os
from dataclasses import dataclass
from math import nan
from types import MethodType
from typing import Any

import torch

from lightning_nndebug.checks.non_finite.culprit import Culprit, update_culprit
from lightning_nndebug.checks.non_finite.rerun import EDITED, rerun, update_ruins
from lightning_nndebug.core.run import SPIKE
from lightning_nndebug.errors import InputError, NNDebugError, why_not
from lightning_nndebug.finding import Finding, Findings, Result
from lightning_nndebug.forensics import scene
from lightning_nndebug.forensics.capture import Capture
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from lightning_nndebug.integrations.lightning.fit import PROGRESS, TrainerFit
from lightning_nndebug.integrations.lightning.sandbox import TrainerSandbox, lightning_package
from lightning_nndebug.names import some
from lightning_nndebug.output.text import NOTEBOOK_WIDTH, wrapped
from lightning_nndebug.tools.blame import is_ours
from lightning_nndebug.tools.replay.model import build_model

_OPTIMIZERS = {
    kind.__name__: kind
    for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad)
}


@dataclass(frozen=True, repr=False)
class Replay(Result):
    """What a captured step did when it was run again.

    Attributes:
        repeated: Whether it was not finite again; for a spike, whether the gradient norm reached
            half of the captured one.
        culprit: Where the NaN or infinity began, if there was one.
        findings: The culprit as a finding.
        loss: The mean over the window's batches, up to the first that failed.
        grad_norm: Unclipped. NaN if a loss or a gradient was not finite.
        notes: How the replay differed from the run.
    """

    capture: Capture
    repeated: bool
    culprit: Culprit | None
    loss: float
    grad_norm: float
    notes: list[str]

    @property
    def headline(self) -> str:
        what = "gradient spike" if self.capture.kind == SPIKE else "non-finite step"
        outcome = "repeats" if self.repeated else "does not repeat"
        return f"The {what} of step {self.capture.step} {outcome}."

    def _remarks(self) -> list[str]:
        return [
            f"Loss: {self.loss:.6g} now, {self.capture.loss:.6g} then.",
            f"Gradient norm: {self.grad_norm:.6g} now, {self.capture.grad_norm:.6g} then.",
            *self.notes,
        ]

    def __repr__(self) -> str:
        """A notebook's plain text, which would break a long line in the middle of a word."""
        return "\n".join(
            wrapped(line, NOTEBOOK_WIDTH, "", "    ") for line in str(self).splitlines()
        )


def replay(
    capture: str | os.PathLike[str],
    model: Any = None,
    config: str | os.PathLike[str] | None = None,
) -> Replay:
    """Run a captured step again on a copy of the model, and trace where it goes wrong.

    Args:
        capture: The folder that the finding names.
        model: A LightningModule, or its class or a factory, or the import path of either. A class
            or a factory gets the captured hyperparameters that it takes.
        config: A LightningCLI file whose ``model`` section describes the module.

    Raises:
        InputError: If the capture cannot be read, or does not fit the model.

    Example:
        >>> print(replay("lightning_logs/version_0/nndebug/step-412", "project.models.Tagger"))
    """
    stored = Capture.load(capture)
    if "trainer" not in stored.settings:
        raise InputError(f"{capture} is not from a Trainer's fit; read it with Capture.load")
    module = _without_data_hooks(build_model(model, config, stored.hyperparameters))
    _supply_optimizer(module, stored)
    notes = [f"The capture lacks {part}." for part in stored.left_out]
    device = stored.settings["device"]
    if device != "cpu" and not (
        torch.accelerator.is_available()
        and device == getattr(torch.accelerator.current_accelerator(), "type", None)
    ):
        notes.append(f"Captured on {device} and replayed on the CPU, so random draws differ.")
        device = "cpu"
    if stored.settings["world_size"] > 1:
        notes.append(f"Only the batches of rank {stored.settings['rank']} were run.")

    def work(fit: TrainerFit, batch: Any) -> Replay:
        on_device = stored if device == "cpu" else Capture.load(capture, str(fit.device))
        return _run(on_device, fit, notes)

    try:
        # The loader only gives the schedulers a length to plan with.
        return on_first_batch(work, module, range(1000), **_trainer_options(stored, module, device))
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, NNDebugError):  # It says why no copy can be made.
            raise InputError(f"the step cannot be replayed: {error}") from error
        if is_ours(error):
            raise
        raise InputError(f"the step cannot be replayed: {why_not(error)}") from error


def _without_data_hooks(module: Any) -> Any:
    """The captured batches have been through these hooks already."""
    module = copy.copy(module)
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    vars(module).update(dict.fromkeys(hooks, lambda batch, *args, **kwargs: batch))
    vars(module)["prepare_data"] = lambda: None
    return module


def _supply_optimizer(module: Any, capture: Capture) -> None:
    """Under LightningCLI a class may have none of its own. The capture brings the settings."""
    inherited = lightning_package(module).LightningModule.configure_optimizers
    if getattr(module.configure_optimizers, "__func__", None) is inherited:
        kind = _OPTIMIZERS.get(capture.settings["optimizers"][0], torch.optim.SGD)
        module.configure_optimizers = MethodType(lambda self: kind(self.parameters()), module)


def _trainer_options(capture: Capture, module: Any, device: str) -> dict[str, Any]:
    settings = capture.settings["trainer"]
    options = {
        "accelerator": device,
        "accumulate_grad_batches": settings["accumulate_grad_batches"],
    }
    options |= {name: settings[name] for name in ("max_steps", "max_epochs")}
    if settings["precision"] != "16-mixed":
        return {**options, "precision": settings["precision"]}
    # Asked for by name, this precision would become bfloat16 on a CPU.
    mixed = lightning_package(module).plugins.MixedPrecision
    return {**options, "plugins": [mixed("16-mixed", device, torch.amp.GradScaler(device))]}


def _run(capture: Capture, fit: TrainerFit, notes: list[str]) -> Replay:
    scene.restore(capture, fit)
    unlike = scene.unlike_the_run(capture, fit)
    sandbox = TrainerSandbox(fit.trainer, fit.optimizers, None, share_weights=False)
    sandbox.loss_factor = capture.settings["loss_factor"]
    sandbox.pretend(**{name: capture.settings["trainer"][name] for name in PROGRESS})
    result = rerun(sandbox, capture.batches, capture.optimizer, fit.device)
    culprit, failed = result.culprit, result.failed
    optimizer = sandbox.optimizers[capture.optimizer]
    # Finite gradients in the run mean that its update was at fault.
    if capture.kind != SPIKE and not failed and capture.grad_norm + abs(capture.loss) < torch.inf:
        failed = bool(update_ruins(optimizer))
        culprit = update_culprit(optimizer) if failed else None
    repeated = result.grad_norm >= capture.grad_norm / 2 if capture.kind == SPIKE else failed
    if unlike:
        note = f"the model's {some(unlike)} differ from the run's, and were too large to capture"
        if not repeated:  # Which would read as proof of a fix.
            raise InputError(f"the values of {note}; pass a model that has loaded them")
        notes = [*notes, f"The values of {note}."]
    loss = sum(result.losses) / len(result.losses) if result.losses else nan
    notes = [*notes, EDITED] if result.edits_batch else notes
    findings = Findings([] if culprit is None else [_finding(culprit, capture.step)])
    return Replay(capture, repeated, culprit, loss, result.grad_norm, notes, findings=findings)


def _finding(culprit: Culprit, step: int) -> Finding:
    return Finding(
        rule="non-finite", step=step, where=culprit.where, message=str(culprit), fix=culprit.fix
    )
