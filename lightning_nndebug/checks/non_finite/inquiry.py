"""What a guard asks about a step. The user's code runs again only for one that was skipped.

The methods that say so are collectives: call them only on a decision that all ranks share.
"""

from math import inf, isfinite
from typing import Any, NamedTuple

import torch

from lightning_nndebug.backends.buffers import set_buffers
from lightning_nndebug.checks.non_finite.culprit import Culprit, bad_inputs, is_mask
from lightning_nndebug.checks.non_finite.rerun import EDITED, Rerun, rerun, update_ruins
from lightning_nndebug.checks.non_finite.rules import BadStep
from lightning_nndebug.core.meter import Reading
from lightning_nndebug.core.monitor import Monitor
from lightning_nndebug.errors import Unavailable, describe, why_not
from lightning_nndebug.forensics import scene
from lightning_nndebug.sandbox.run import isolated


class Saved(NamedTuple):
    """A capture's folder, or why there is none. Neither, if none was wanted."""

    path: str | None = None
    failure: str | None = None


class _Verdict(NamedTuple):
    """One rank's view of the step. ``note`` says what kept it from naming a culprit."""

    at_fault: bool
    loss: float
    culprit: Culprit | None = None
    note: str | None = None


class Inquiry:
    """One step, while the weights are those from before it."""

    def __init__(self, monitor: Monitor, reading: Reading, capture: bool) -> None:
        assert monitor.window is not None
        self._fit, self._window = monitor.fit, monitor.window
        self._reading, self._capture = reading, capture

    def explain(self, bad: BadStep) -> Saved:
        """Fill in where the skipped step went wrong, and save it. A collective."""
        backend = self._fit.backend
        verdicts = dict(enumerate(backend.all_gather(self._verdict())))
        at_fault = [rank for rank, verdict in verdicts.items() if verdict.at_fault]
        rank = max(verdicts, key=lambda r: (verdicts[r].culprit is not None, verdicts[r].at_fault))
        _, loss, culprit, note = verdicts[rank]
        if backend.world_size > 1:
            bad.ranks = at_fault
        if bad.loss is not None:
            bad.loss = loss
        if culprit is not None:
            culprit.describe(bad)
        bad.origin = " ".join(str(part) for part in (culprit, note) if part)
        return self.save("non-finite", rank)

    def _verdict(self) -> _Verdict:
        loss, loss_is_bad = self._reading.step.loss, self._reading.loss_is_bad
        try:
            result = self._rerun()
        except Unavailable as error:
            culprit = self._bad_input()
            lead = "That is a guess, since the" if culprit else "Its origin is unknown, since the"
            note = f"{lead} step could not be run again: {error}."
            return _Verdict(loss_is_bad or culprit is not None, loss, culprit, note)
        if result.failed:
            return _Verdict(True, loss, result.culprit, EDITED if result.edits_batch else None)
        suspects = (
            "randomness outside torch, a step that edits its batch, code that edits the gradients, "
            "another process or the hardware"
            if self._window.is_whole
            else "the window's first batches, which were too large to keep"
        )
        if self._reading.is_late:  # The copy has seen the loop's count of steps as it is now.
            suspects = f"code that depends on the step's number, {suspects}"
        note = f"It did not repeat when the step was run again. Suspect {suspects}."
        return _Verdict(loss_is_bad, loss, None, note)

    def _bad_input(self) -> Culprit | None:
        found = (pair for batch, at, _ in self._window.batches for pair in bad_inputs(batch, at))
        return next((culprit for tensor, culprit in found if not is_mask(tensor)), None)

    def _rerun(self) -> Rerun:
        """Once, on a copy.

        Raises:
            Unavailable: If there can be no copy, or the user's step raises on it.
        """
        fit, window = self._fit, self._window
        with isolated(fit.device):
            sandbox = fit.sandbox(share_weights=True)
            sandbox.loss_factor = fit.loss_factor
            set_buffers(sandbox.model, window.buffers.by_name())
            run = sandbox.run

            def run_users_step(*args: Any, **kwargs: Any) -> Any:
                try:
                    return run(*args, **kwargs)
                except Exception as error:
                    raise Unavailable(why_not(error)) from error

            vars(sandbox)["run"] = run_users_step
            try:
                return rerun(sandbox, window.batches, self._reading.index, fit.device)
            except torch.OutOfMemoryError as error:
                raise Unavailable("there was not enough memory") from error
            finally:
                sandbox.release()

    def update_would_ruin(self) -> list[str]:
        """The parameters that this step's update would leave not finite. A collective."""
        fit = self._fit
        try:
            with isolated(fit.device):
                ruined = update_ruins(fit.optimizers[self._reading.index])
        except Exception:  # Then the weights are checked after the update, as usual.
            ruined = []
        names = [fit.names.of_parameter.get(id(parameter), "") for parameter in ruined]
        return max(fit.backend.all_gather(names), key=len)

    def rank_with_highest_loss(self) -> int:
        """A collective."""
        losses = self._fit.backend.all_gather(self._reading.step.loss)
        return max(range(len(losses)), key=lambda r: losses[r] if isfinite(losses[r]) else inf)

    def save(self, kind: str, rank: int = 0) -> Saved:
        """Have one rank write its view of the step. A collective."""
        fit, reading, saved = self._fit, self._reading, Saved()
        if self._capture and fit.folder is not None and fit.backend.rank == rank:
            try:
                capture = scene.take(kind, fit, self._window, reading.index, reading.step)
                saved = Saved(path=str(capture.save(fit.folder)))
            except Exception as error:
                is_ours = isinstance(error, Unavailable)
                saved = Saved(failure=str(error) if is_ours else describe(error))
        return fit.backend.all_gather(saved)[rank]
