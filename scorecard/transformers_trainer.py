"""Runs the scorecard's cases under transformers' Trainer, and compares with Lightning's findings.

Lightning's are those of ``snapshot.txt``, or of a new run where that disagrees. A case is left out
if it needs what transformers' Trainer lacks.
Usage: python -m scorecard.transformers_trainer [NAME_OR_RULE ...] [--mended]
"""

import argparse
import io
import re
import sys
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import lightning as L
import torch
import transformers
from lightning_utilities import apply_to_collection
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

import lightning_nndebug as nnd
from lightning_nndebug.output.report_file import ReportSink
from scorecard import GROUPS, scoring
from scorecard.__main__ import select
from scorecard.snapshot import describe

# Lightning's argument: the Trainer's, and what it is when left out.
ARGUMENTS = {
    "max_steps": ("max_steps", -1),
    "max_epochs": ("num_train_epochs", 1000),
    "accumulate_grad_batches": ("gradient_accumulation_steps", 1),
    "gradient_clip_val": ("max_grad_norm", 0),
}
ALSO_PORTABLE = {"val_check_interval", "check_val_every_n_epoch", "inference_mode", "precision"}
TYPES = {"32-true": torch.float32, "bf16-true": torch.bfloat16, "16-true": torch.float16}
# Its step leaves the model in eval mode, and the Trainer calls train() before every batch.
MENDED_BY_THE_TRAINER = {"training_accuracy_measured_in_eval_mode"}
PORTABLE_HOOKS = {"forward", "training_step", "validation_step", "configure_optimizers", "train"}
_HOOKS = {name for name in dir(L.LightningModule) if not name.startswith("_")} - PORTABLE_HOOKS


class NotPortable(Exception):
    """The case cannot be written for this Trainer. The message says why."""


class CaseTrainer(transformers.Trainer):
    """Takes its loaders from the run, and its losses from the module's steps."""

    def __init__(self, run, args, optimizers, callbacks):
        self.run, self.batches, self.logged = run, 0, {}
        vars(run.model)["log"] = lambda name, value, **_: self.logged.update({name: value})
        super().__init__(
            run.model,
            args,
            train_dataset=run.train.dataset,
            eval_dataset=run.val and run.val.dataset,
            optimizers=optimizers,
            callbacks=callbacks,
        )

    def _run_epoch(self, **arguments):
        self.batches = 0
        return super()._run_epoch(**arguments)

    def get_train_dataloader(self):
        return self.run.train

    def get_eval_dataloader(self, eval_dataset=None):
        return self.run.val

    def _get_num_items_in_batch(self, batch_samples, device):
        return None

    def _prepare_inputs(self, inputs):
        """The Trainer's own takes only dicts and lists."""
        if (precision := self.run.trainer_kwargs.get("precision")) is None:
            return inputs

        def cast(tensor):
            return tensor.to(TYPES[precision]) if tensor.is_floating_point() else tensor

        return apply_to_collection(inputs, torch.Tensor, cast)

    def floating_point_ops(self, inputs):
        return 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = model.training_step(inputs, self.batches)
        self.batches += 1
        if loss is None:
            raise NotPortable("a step returns no loss")
        return loss

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        with torch.no_grad():
            model.validation_step(self._prepare_inputs(inputs), 0)
        return torch.as_tensor(self.logged["val_loss"]).detach(), None, None


def _require_portable(run):
    model = run.model
    if not model.automatic_optimization:
        raise NotPortable("manual optimization")
    given = run.trainer_kwargs
    if set(given) - {*ARGUMENTS, *ALSO_PORTABLE} or given.get("precision", "32-true") not in TYPES:
        raise NotPortable("Lightning's callbacks or mixed precision")
    overridden = {name for kind in type(model).__mro__ if _is_ours(kind) for name in vars(kind)}
    if overridden & _HOOKS:
        raise NotPortable("Lightning's hooks")
    if not all(module.training for module in model.modules()):
        raise NotPortable("a mode that the Trainer's train() undoes")
    if any(getattr(module, "sparse", False) is True for module in model.modules()):
        raise NotPortable("sparse gradients, of which the Trainer cannot take the norm")
    if not isinstance(run.train, DataLoader):
        raise NotPortable("several loaders at once")


def _is_ours(kind):
    return kind.__module__.startswith("scorecard")


def _optimizers(model):
    given = model.configure_optimizers()
    if isinstance(given, torch.optim.LBFGS):
        raise NotPortable("an optimizer that needs a closure")
    if isinstance(given, torch.optim.Optimizer):
        return given, LambdaLR(given, lambda step: 1.0)
    schedule = given.get("lr_scheduler") if isinstance(given, dict) else None
    if isinstance(schedule, dict) and schedule.get("interval") == "step":
        scheduler = schedule["scheduler"]
        if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
            return given["optimizer"], scheduler
    raise NotPortable("a scheduler that does not step with the optimizer")


def fit(run, folder):
    """Train the run under transformers' Trainer with the suite, and return that Trainer."""
    _require_portable(run)
    given, stream = run.trainer_kwargs, torch.get_rng_state()
    if "precision" in given:
        run.model.to(TYPES[given["precision"]])
    spacing = given.get("val_check_interval")
    if epochs := given.get("check_val_every_n_epoch"):
        spacing = epochs * len(run.train)
    args = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=run.train.batch_size or 1,
        per_device_eval_batch_size=(run.val and run.val.batch_size) or 1,
        eval_strategy="no" if run.val is None else "steps" if spacing else "epoch",
        eval_steps=spacing,
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        **{theirs: given.get(ours) or unset for ours, (theirs, unset) in ARGUMENTS.items()},
    )
    try:
        trainer = CaseTrainer(run, args, _optimizers(run.model), [nnd.transformers_callback()])
        torch.set_rng_state(stream)  # The Trainer has seeded it anew.
        with suppress(nnd.NNDebugError):
            trainer.train()
    except RuntimeError as error:
        if "not attached to a `Trainer`" in str(error):
            raise NotPortable("the module reads Lightning's Trainer") from error
        raise
    return trainer


def diagnose(case, mended=False):
    """Its findings as a line of the snapshot has them."""
    if case.name in MENDED_BY_THE_TRAINER:
        raise NotPortable("a mode that the Trainer's train() undoes")
    console, no_report = io.StringIO(), patch.object(ReportSink, "finish")
    with TemporaryDirectory() as folder, no_report, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with redirect_stdout(console), redirect_stderr(console):
            findings = nnd.findings(fit(case.build(0, mended), folder))
    return as_line(findings)


def as_line(findings):
    return ", ".join(map(describe, findings)) or "-"


def under_lightning():
    lines = Path(__file__).with_name("snapshot.txt").read_text().splitlines()
    return dict(line.split(": ", 1) for line in lines)


def alarms(line):
    """The severity, rule and place of each warning and error that is no symptom."""
    return re.findall(r"((?:warning|error) \S+) \d+", re.sub(r" \(.*?\)", "", line))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases, rules, 'healthy' or 'essential'")
    parser.add_argument("--mended", action="store_true", help="also the faults with their fixes")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    expected, verdicts, left_out = under_lightning(), Counter(), Counter()
    for case in select(GROUPS, args.only):
        for mended in (False, True) if case.fault and args.mended else (False,):
            name = case.name + ", mended" * mended
            try:
                found = diagnose(case, mended)
            except NotPortable as reason:
                left_out[str(reason)] += 1
                continue
            except Exception as error:  # A result like any other, and the rest go on.
                found = f"error CRASH 0 {type(error).__name__}: {str(error)[:200]}"
            if alarms(found) != alarms(expected[name]):
                expected[name] = as_line(scoring.diagnose(case, 0, mended).findings)
            verdict = "same" if alarms(found) == alarms(expected[name]) else "OTHER"
            verdicts[verdict] += 1
            contrast = "" if found == expected[name] else f" | under Lightning: {expected[name]}"
            print(f"{verdict:6}{name}: {found}{contrast}", flush=True)
    print(f"\n{verdicts['same']} of {verdicts.total()} runs get the same warnings and errors.")
    for reason, count in left_out.most_common():
        print(f"Left out: {count}, for {reason}.")
    return int(bool(verdicts["OTHER"]))


if __name__ == "__main__":
    sys.exit(main())
