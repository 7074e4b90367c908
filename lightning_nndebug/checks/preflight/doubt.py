"""Puts the overfit test off until there is doubt whether the run learns."""

from collections.abc import Callable

from lightning_nndebug.checks.loss.learning import LEAST_GAIN, PLAIN_GAIN, RISE, Learning, patience
from lightning_nndebug.checks.loss.rules import Baseline, Exchanges, Objective
from lightning_nndebug.checks.preflight.rules import Overfit
from lightning_nndebug.core.events import Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Interest, ReplayingProbe
from lightning_nndebug.core.run import NON_FINITE
from lightning_nndebug.recording.memory import copy_size
from lightning_nndebug.recording.tape import Recording

# Of the first trainable weights. A larger model is tested as it is when the doubt comes.
_MOST_KEPT_BYTES = 2**26
_LONGEST_WAIT = 0.8  # Of the steps to the first verdict, which needs the test's result.
_STEPS_FOR_A_LEVEL = 20  # Before that, the loss's level is one or two batches'.


def _with_own_weights(recording: Recording) -> Recording | None:
    """So that it can still be replayed after updates."""
    shared = [leaf for leaf in recording.leaves.values() if leaf.requires_grad and not leaf.is_copy]
    if sum(copy_size(leaf.value) for leaf in shared) > _MOST_KEPT_BYTES:
        return None
    for leaf in shared:
        leaf.value, leaf.is_copy = leaf.value.clone(), True
    return recording


class DoubtProbe(ReplayingProbe):
    """Runs the test halfway to the first verdict on the run, or at once if that goes wrong."""

    reads = Objective, Baseline, Exchanges

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        facts = self.facts
        self._learning = Learning(self.run, facts[Objective], facts[Baseline], facts[Exchanges])
        self._test: Callable[[Recording], None] | None = None
        self._first: Recording | None = None

    def put_off(self, recording: Recording, test: Callable[[Recording], None]) -> None:
        """Before the first update."""
        self._test, self._first = test, _with_own_weights(recording)
        self.facts.unmeasured[Overfit] = "the fit ended before there was doubt whether it learns"

    def _is_in_doubt(self) -> bool:
        loss, run = self._learning.progress, self.run
        if any(track.outcomes[NON_FINITE] > 1 for track in run.tracks):
            return True
        is_due = 2 * run.age >= patience(run, is_over=False)
        if loss is None:
            return self._settle("there is no single loss that should fall") if is_due else False
        # Without the loss of guessing, a fall may be no more than learning the average.
        is_plain = loss.fall > PLAIN_GAIN and (loss.baseline or loss.uses_its_input)
        # A fine-tune beats guessing even if it cannot move.
        has_moved = is_due and loss.fall > LEAST_GAIN and not loss.began_trained
        is_learning = loss.is_learning or not loss.should_fall
        if (has_moved or (is_plain and run.age >= _STEPS_FOR_A_LEVEL)) and is_learning:
            return self._settle("the run was learning, so it was not needed")
        # The next few replays may yet show that the outputs fit their own samples.
        gains = [exchange.gain for exchange in loss.exchanges.latest]
        has_time = run.age < _LONGEST_WAIT * patience(run, is_over=False)
        is_promising = has_moved and has_time and min(gains, default=0) > 0
        return (is_due and not is_promising) or loss.now > loss.risen(RISE)

    def _settle(self, reason: str) -> bool:
        self.facts.unmeasured[Overfit] = reason
        self.close()
        return False

    def interest(self) -> Interest | None:
        if self._test is None or not self._is_in_doubt():
            return None
        self._recording = self._first
        return None if self._first else Interest(recording=True)

    def use(self, recording: Recording, update: Update) -> None:
        test = self._test
        self.close()
        if test is not None:
            test(recording)

    def close(self) -> None:
        super().close()
        self._test = self._first = None
