"""Runs a recording again, with other weights, another batch or some calls changed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.backends.generators import seeded_states
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import memory_size
from lightning_nndebug.recording.patches import muted_warnings
from lightning_nndebug.recording.player import Edit, Observer, Player
from lightning_nndebug.recording.screen import Screen
from lightning_nndebug.recording.tape import Leaf, Recording, Slot, slots_in

# Relative, for kernels that add in another order. A call that is missing moves a loss by more.
_TOLERANCE = 1e-4
_TOLERANCE_IN_HALF_PRECISION = 1e-2


class Run(NamedTuple):
    """``stale`` is the line at which the step's Python would now have read something else."""

    losses: list[Tensor]
    stale: str | None


def require_current(stale: str | None) -> None:
    """The decisions that Python made on such values are fixed, so the replay proves nothing."""
    if stale is not None:
        raise Unavailable(f"the step reads values into Python that the test changes, at {stale}")


def stand_in(leaf: Leaf, copies: bool = False) -> Tensor:
    """A tensor object of the replay's own. It shares the user's values unless they are written."""
    value = leaf.value.clone() if copies or leaf.is_copy else leaf.value.detach()
    if isinstance(leaf.source, nn.Parameter):
        return nn.Parameter(value, leaf.requires_grad)
    return value.requires_grad_(leaf.requires_grad) if leaf.requires_grad else value


class Replay:
    """A recording that has given its real loss again. ``replaying`` makes one."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._differentiates = any(c.function is torch.autograd.grad for c in recording.calls())
        last_use = {s: n for n, event in enumerate(recording.events) for s in slots_in(event)}
        losses = {slot for slot, _ in recording.losses}
        used = last_use.keys() | losses
        self.leaves = {slot: leaf for slot, leaf in recording.leaves.items() if slot in used}
        shared = [leaf for leaf in self.leaves.values() if not leaf.is_copy]
        if any(memory_size(leaf.value) != leaf.size for leaf in shared):
            raise Unavailable("the step frees the memory of tensors that it has used")
        self._last_uses: dict[int, list[Slot]] = defaultdict(list)
        for slot in last_use.keys() - losses:
            self._last_uses[last_use[slot]].append(slot)

    def run(
        self,
        batch: Sequence[Tensor] | None = None,
        given: Mapping[int, Tensor] = {},
        edits: Sequence[Edit] = (),
        observer: Observer | None = None,
        share: Fraction = Fraction(1),
        for_backward: bool = False,
        seed: int | None = None,
    ) -> Run:
        """Run up to the losses. ``batch`` is from ``Recording.inputs``; ``given`` may be edited.

        Args:
            given: Tensors in place of the user's, by the ``id`` of those.
            share: The share of the recorded rows that ``batch`` has.
            seed: Draw noise from this, and not as the real step did.
        """
        recording, screen = self.recording, Screen(self.recording.memory)
        if seed is not None:
            screen.states = seeded_states(recording.devices, seed)
        values = dict(zip(recording.batch, batch, strict=True)) if batch is not None else {}
        for slot, leaf in self.leaves.items():
            if slot in values:
                values[slot].requires_grad_(leaf.requires_grad)
            else:
                own = given.get(id(leaf.source))
                values[slot] = stand_in(leaf) if own is None else own
        player = Player(recording, values, screen, edits, observer, share, seed is None)
        with ExitStack() as stack:
            if not (for_backward or self._differentiates):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(id, _not_kept))
            player.play(recording.events, self._last_uses)
        return Run([values[slot] for slot, _ in recording.losses], player.stale)

    def verify(self) -> None:
        recording = self.recording
        losses, casts = self.run().losses, recording.casts()
        for loss, (_, real) in zip(losses, recording.losses, strict=True):
            if not real.isfinite().all():
                raise Unavailable("the loss of that batch is not finite")
            is_half = bool(casts) or loss.element_size() < 4
            tolerance = _TOLERANCE_IN_HALF_PRECISION if is_half else _TOLERANCE
            if not torch.allclose(loss.detach().float(), real.float().to(loss.device), tolerance):
                raise Unavailable("a replay of the step does not give its real loss")


def _not_kept(packed: int) -> Tensor:
    raise Unavailable("the step runs backward in a way that cannot be recorded")


def _has_saving_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@contextmanager
def apart() -> Iterator[None]:
    """Keep replays from the user's modes and hooks, and their warnings from the user."""
    with ExitStack() as stack:
        for context in private.without_modes(), muted_warnings(), torch.inference_mode(False):
            stack.enter_context(context)
        stack.enter_context(torch.enable_grad())
        if _has_saving_hooks():
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            )
        yield


@contextmanager
def replaying(recording: Recording) -> Iterator[Replay]:
    """Raises ``Unavailable`` unless an unchanged replay gives the real loss."""
    if recording.failure is not None:
        raise Unavailable(recording.failure)
    with apart():
        replay = Replay(recording)
        replay.verify()
        yield replay
