"""The loss of guessing under any loss: a replay in which the model's outputs change places."""

import random
from contextlib import suppress
from math import inf, isclose, isfinite
from typing import Any

import torch
from torch import Tensor

from lightning_nndebug.backends.batch import row_count
from lightning_nndebug.backends.private import unobserved
from lightning_nndebug.backends.values import is_dense
from lightning_nndebug.checks.loss.learning import RISE, Learning, patience
from lightning_nndebug.checks.loss.rules import Baseline, Exchange, Exchanges, Objective
from lightning_nndebug.checks.loss.sequential import BLOCKS
from lightning_nndebug.checks.steps.step import Step
from lightning_nndebug.checks.steps.terms import weighs_by_advantage
from lightning_nndebug.core.cadence import DEFAULT_SPACING, FIRST_EXCHANGE, exchanges
from lightning_nndebug.core.events import Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, ReplayingProbe
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.layers import LastLayers
from lightning_nndebug.recording.replay import replaying
from lightning_nndebug.recording.tape import Call, Recording

_ROUNDING = 1e-6
# A failure may be one odd batch. So many in a row are the step's nature.
_MOST_FAILURES = 3


class _OtherRows:
    """Gives each sample another's input to the last layers, in an order of its own for each.

    Attributes:
        differences: Whether the samples differed there. In a dead network they never do.
    """

    def __init__(self, recording: Recording, layers: LastLayers, seed: int) -> None:
        self._layers = layers.trained
        self._rows = row_count(recording.inputs())
        self._random = random.Random(seed)
        self.differences: set[bool] = set()

    def __call__(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
        given: Tensor | None = args[self._layers[call]] if call in self._layers else None
        if given is None or not is_dense(given) or not given.ndim:
            return
        leading = given.shape[:-1][:2]
        axis = leading.index(self._rows) if self._rows in leading else 0
        is_one_sample = given.ndim == 1 and given.is_floating_point()
        if is_one_sample or given.size(axis) < 2:
            return
        # One random cycle: no row keeps its place, and no regular pairing of views survives.
        cycle = torch.tensor(self._random.sample(range(given.size(axis)), given.size(axis)))
        order = cycle.roll(1)[cycle.argsort()]
        others = args[self._layers[call]] = given.index_select(axis, order.to(given.device))
        self.differences.add(not others.equal(given))


def _exchanged(recording: Recording, layers: LastLayers, seed: int) -> Exchange:
    """The recorded loss, and that with the outputs exchanged."""
    with replaying(recording) as replay:
        if len(recording.losses) != 1 or recording.losses[0][1].numel() != 1:
            raise Unavailable("the step has no single loss")
        # A value that Python read stays as it was, which at worst makes the outputs seem to fit.
        run = replay.run(edits=[exchange := _OtherRows(recording, layers, seed)])

    own, other = recording.losses[0][1].item(), run.losses[0].item()
    is_blind = isclose(own, other, rel_tol=_ROUNDING) and exchange.differences != {False}
    if is_blind or not isfinite(other):
        raise Unavailable("the loss does not tell one sample's output from another's")
    return Exchange(own, other)


class ExchangeProbe(ReplayingProbe):
    """Replays a few sampled steps before a verdict is due, unless the run is plainly learning."""

    makes = (Exchanges,)
    reads = Objective, Baseline

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        facts = self.facts
        self._learning = Learning(self.run, facts[Objective], facts[Baseline], facts[Exchanges])
        self._cadence = exchanges()
        self._failures: float = 0

    def _is_in_doubt(self) -> bool:
        loss = self._learning.progress
        if loss is None or loss.uses_its_input or not loss.should_fall:
            return False
        is_early = self.run.age < patience(self.run, is_over=True) - BLOCKS * DEFAULT_SPACING
        if is_early and loss.now < loss.risen(RISE):
            return False
        # With masks or sequences for targets, learning their average beats the best constant.
        return self._learning.objective.is_dense or not (loss.baseline and loss.is_learning)

    def interest(self) -> Interest | None:
        if self.run.age == 0 and not self.fit.cannot_replay():
            return Interest(recording=True)  # To see whether the model makes its own targets.
        if self.run.age < FIRST_EXCHANGE or self._failures >= _MOST_FAILURES:
            return None
        if not (self._cadence.admits(self.run.age) and self._is_in_doubt()):
            return None
        if reason := self.fit.cannot_replay():
            self.facts.unmeasured[Exchanges], self._failures = reason, inf
            return None
        return Interest(recording=True)

    def use(self, recording: Recording, update: Update) -> None:
        objective, exchanges = self._learning.objective, self._learning.exchanges
        layers = LastLayers(recording)
        exchanges.has_moving_targets |= layers.has_others and objective.criterion is None
        if self.run.age == 0:
            if objective.criterion is None and recording.failure is None:
                with suppress(Unavailable), unobserved():
                    step = Step(self.fit, recording, trains=True)
                    exchanges.is_policy_gradient = weighs_by_advantage(step)
            return
        try:
            exchanges.latest.append(_exchanged(recording, layers, self.run.age))
        except (Unavailable, torch.OutOfMemoryError) as error:
            why = str(error).partition("\n")[0]
            self.facts.unmeasured[Exchanges] = f"the loss of guessing is not known: {why}"
            self._failures += 1
        else:
            self.facts.touch(Exchanges)
            self._failures = 0

    def end_sample(self) -> None:
        super().end_sample()
        if Baseline in self.facts.measured and Exchanges not in self.facts.measured:
            self.facts.touch(Exchanges)  # The loss function itself tells what guessing gives.

    def finish(self) -> None:
        loss = self._learning.progress
        if loss is None or not loss.should_fall:
            self.facts.unmeasured[Exchanges] = "there is no single loss with fixed targets"
            self.facts.measured.discard(Exchanges)
        elif not (loss.is_learning or loss.is_stuck) and Exchanges not in self.facts.unmeasured:
            self.facts.incomplete[Exchanges] = "the fit was too short to tell whether it learns"
