"""Notes the order of backward, clipping and updates in the opening steps."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_nndebug.backends.private import gradient_hook, unobserved
from lightning_nndebug.backends.source import calling_line, clipping_limit
from lightning_nndebug.backends.values import is_zero
from lightning_nndebug.checks.order.rules import BACKWARD, CLIP, EMPTY_CLIP, UPDATE, Sequence
from lightning_nndebug.core.events import Batch, Loss, Update
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.probe import Interest, Probe

# What torch's clipping calls. It makes a tensor of zero if there are no gradients.
_IN_CLIPPING = "tensor", "stack", "clamp_", "_foreach_clamp_min_"
_ONLY_MEASURES = 1e6
_MOST_EVENTS = 1000


class SequenceProbe(Probe):
    makes = (Sequence,)
    has_cadence = False

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self._seen = self.facts[Sequence]
        self._hooks = ExitStack()
        self._reached: set[int] = set()
        self._updated: set[int] = set()
        self._is_over = False
        # By optimizer, the other that has stepped on a gradient which it still holds.
        self._holds: dict[int, int] = {}
        self._adds_to: dict[int, int] = {}

    def _note(self, event: str) -> None:
        # An optimizer's further steps on one batch, as PPO takes them, are not shown to a probe.
        self._is_over |= event == BACKWARD and len(self._updated) == len(self.fit.optimizers)
        if not self._is_over:
            self._seen.events = (self._seen.events + event)[:_MOST_EVENTS]

    def begin_sample(self, batch: Batch) -> None:
        self.close()
        self._updated, self._is_over = set(), False
        groups = [[p for p in group if p.requires_grad] for group in self.fit.optimized]
        for index, group in enumerate(groups if groups[1:] else ()):
            shared = {id(p) for other in groups if other is not group for p in other}
            own = [p for p in group if id(p) not in shared and len(self.fit.shape(p)) > 1]
            for witness in own[-1:]:
                hook = partial(self._receive, index, witness)
                self._hooks.enter_context(gradient_hook(witness, hook))

    def _receive(self, index: int, witness: nn.Parameter, gradient: Tensor | None) -> None:
        with unobserved():
            self._reached.add(index)
            if witness.grad is None or is_zero(witness.grad):
                self._holds.pop(index, None)
                self._adds_to.pop(index, None)
            elif index in self._holds:
                self._adds_to[index] = self._holds[index]

    def interest(self) -> Interest | None:
        return Interest(functions=_IN_CLIPPING) if self.traces(self._seen.clip_line) else None

    def on_function(
        self, forward: ForwardPass, name: str, args: Any, kwargs: Any, result: Any
    ) -> None:
        if (limit := clipping_limit()) is not None and limit < _ONLY_MEASURES:
            self._seen.clip_line = self._seen.clip_line or calling_line()
            event = EMPTY_CLIP if name == "tensor" else CLIP
            self._note("" if self._seen.events.endswith(event) else event)

    def on_loss(self, loss: Loss) -> None:
        self._note(BACKWARD)
        self._reached = set()

    def before_update(self, update: Update) -> None:
        index = update.optimizer
        self._note(UPDATE)
        self._updated.add(index)
        self._holds.pop(index, None)
        if (other := self._adds_to.pop(index, None)) is not None:
            self._seen.borrowed[index, other] += 1
        if index in self._reached:
            self._reached.discard(index)
            self._holds |= dict.fromkeys(self._reached, index)
        self.facts.touch(Sequence)

    def end_sample(self) -> None:
        self.close()

    def close(self) -> None:
        self._hooks.close()
