"""What one callable's Trainers find. Patches Lightning for good, so it belongs in a fork."""

import hashlib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


@dataclass
class Alarm:
    """A warning or an error, as it first stood. ``under`` is the rule that it was folded under."""

    rule: str
    severity: str
    step: int
    where: str | None
    message: str
    fix: str
    under: str | None
    withdrawn: bool = False


@dataclass
class Outcome:
    """Of all the fits of a callable.

    Attributes:
        alarms: Each one that ever stood.
        first: The rule that heads the findings of the earliest fit that ends with an alarm.
        checked: The rules that any fit checked.
        losses: Per batch, what each of its backward passes got.
        logged: The numbers that the last fit had logged at its end.
        weights: A hash per fit.
        seconds: Of CPU time.
    """

    alarms: list[Alarm] = field(default_factory=list)
    first: str | None = None
    checked: set[str] = field(default_factory=set)
    not_checked: dict[str, str] = field(default_factory=dict)
    losses: list[list[float]] = field(default_factory=list)
    logged: dict[str, float] = field(default_factory=dict)
    weights: list[str] = field(default_factory=list)
    crash: str | None = None
    traceback: str = ""
    seconds: float = 0.0


def _alarms(findings: Iterable[Any], under: str | None = None) -> Iterator[Alarm]:
    for f in findings:
        if f.severity != "info":
            yield Alarm(f.rule, f.severity, f.step, f.where, f.message, f.fix, under)
        yield from _alarms(f.symptoms, f.rule)


def _hash(module: Any) -> str:
    import torch

    digest = hashlib.sha256()
    for value in module.state_dict().values():
        if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value):
            flat = value.detach().cpu().to_dense().flatten().contiguous()
            digest.update(flat.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


class _Observer:
    """Listens at the strategy: a callback would show in what libraries pickle and inspect."""

    def __init__(self, is_watched: bool) -> None:
        self.outcome = Outcome()
        self._is_watched = is_watched
        self._known: dict[tuple[str, str | None, str], Alarm] = {}

    def install(self, lightning: Any) -> None:
        strategy, trainer = lightning.strategies.Strategy, lightning.Trainer
        _around(strategy, "on_train_batch_start", before=self._begin_batch)
        _around(strategy, "on_validation_start", before=self._look_from)
        _around(trainer, "fit", before=lambda *_: self._known.clear(), after=self._end_fit)
        _around(trainer, "validate", after=self._look)
        _around(trainer, "test", after=self._look)
        if not self._is_watched:  # Reading a loss is a torch call, which a recording would hold.
            _around(strategy, "backward", before=self._note_loss)

    def _begin_batch(self, strategy: Any, *_: Any) -> None:
        self.outcome.losses.append([])
        self._look_from(strategy)

    def _note_loss(self, _strategy: Any, loss: Any, *_: Any) -> None:
        if self.outcome.losses:
            self.outcome.losses[-1].append(float(loss.detach().mean()))

    def _look_from(self, strategy: Any) -> None:
        self._look(strategy.lightning_module.trainer)

    def _look(self, trainer: Any) -> list[Alarm]:
        if not self._is_watched:
            return []
        if any(type(each).__name__ == "_LRCallback" for each in trainer.callbacks):
            return []  # Lightning's search for a learning rate sets the other callbacks aside.
        standing = list(_alarms(importlib.import_module("lightning_nndebug").findings(trainer)))
        for alarm in standing:
            if self._known.setdefault((alarm.rule, alarm.where, alarm.severity), alarm) is alarm:
                self.outcome.alarms.append(alarm)
        return standing

    def _end_fit(self, trainer: Any) -> None:
        outcome, standing = self.outcome, self._look(trainer)
        if standing and outcome.first is None:
            outcome.first = standing[0].rule
        if error := sys.exc_info()[1]:  # Some libraries swallow it, and return a checkpoint.
            outcome.crash, outcome.traceback = describe(error), traceback.format_exc()
        for alarm in self._known.values():
            alarm.withdrawn = all(alarm.rule != other.rule for other in standing)
        for callback in trainer.callbacks:
            if callback.state_key == "lightning_nndebug" and callback.summary:
                outcome.checked.update(callback.summary.checked)
                outcome.not_checked.update(callback.summary.not_checked)
        logged = trainer.callback_metrics.items()
        outcome.logged = {name: value.item() for name, value in logged if value.numel() == 1}
        if trainer.lightning_module is not None:
            outcome.weights.append(_hash(trainer.lightning_module))


def _around(
    owner: type,
    name: str,
    before: Callable[..., object] | None = None,
    after: Callable[[Any], object] | None = None,
) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if before:
            before(self, *args)
        try:
            return method(self, *args, **kwargs)
        finally:
            if after:
                after(self)

    setattr(owner, name, wrapper)


def observe(train: Callable[[], object], is_watched: bool) -> Outcome:
    os.environ["NNDEBUG"] = "1" if is_watched else "0"
    observer = _Observer(is_watched)
    for name in LIGHTNINGS:
        observer.install(importlib.import_module(name))
    outcome, began = observer.outcome, time.process_time()
    try:
        train()
    except (Exception, SystemExit) as error:
        outcome.crash, outcome.traceback = describe(error), traceback.format_exc()
    if not outcome.losses and not outcome.crash:
        outcome.crash = "no Trainer ran a training batch"
    outcome.seconds = time.process_time() - began
    return outcome


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
