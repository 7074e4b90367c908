"""Runs a recording again, with other weights, another batch or some calls changed."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_nndebug.backends import private
from lightning_nndebug.backends.generators import (
    generator_states,
    seeded_states,
    set_generator_states,
)
from lightning_nndebug.errors import Unavailable
from lightning_nndebug.recording.memory import memory_size
from lightning_nndebug.recording.player import Edit, Observer, Player
from lightning_nndebug.recording.screen import Screen
from lightning_nndebug.recording.tape import (
    Custom,
    Leaf,
    Noise,
    Recording,
    Slot,
    flattened,
    slots_in,
)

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
        # A custom backward is not screened, so it may draw.
        self.draws_noise = any(isinstance(event, Custom) for event in flattened(recording.events))
        self._noise: Noise | None = None
        self._seed: int | None = None
        self._differentiates = any(c.function is torch.autograd.grad for c in recording.calls())
        last_use = {s: n for n, event in enumerate(recording.events) for s in slots_in(event)}
        losses = {slot for slot, _ in recording.losses}
        used = last_use.keys() | losses
        self.leaves = {slot: leaf for slot, leaf in recording.leaves.items() if slot in used}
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
        """Run up to the losses. The tensors of ``batch`` and ``given`` may be written to.

        Args:
            given: Tensors in place of the user's, by the ``id`` of those.
            share: The share of the recorded rows that ``batch`` has.
            seed: Draw noise from this, and not as the real step did.
        """
        recording, self._seed = self.recording, seed
        values = dict(zip(recording.batch, batch, strict=True)) if batch is not None else {}
        for slot, leaf in self.leaves.items():
            if slot in values:
                values[slot].requires_grad_(leaf.requires_grad)
            else:
                own = given.get(id(leaf.source))
                values[slot] = stand_in(leaf) if own is None else own
        player = Player(recording, values, self._set_noise, edits, observer, share)
        with ExitStack() as stack:
            if not (for_backward or self._differentiates):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(id, _not_kept))
            player.play(recording.events, self._last_uses)
        return Run([values[slot] for slot, _ in recording.losses], player.stale)

    def _set_noise(self, noise: Noise) -> None:
        self._noise = noise
        if self.draws_noise:
            seed, devices = self._seed, self.recording.devices
            set_generator_states(noise.states if seed is None else seeded_states(devices, seed))

    def _before_noise(self, devices: set[torch.device]) -> None:
        """Threads share the global generators, so only a step that draws may set them."""
        known = self.recording.devices
        if not all(
            any(d.type == k.type and d.index in (None, k.index) for k in known) for d in devices
        ):
            raise Unavailable("the step draws noise on a device that holds none of the weights")
        if not self.draws_noise and self._noise is not None:
            self.draws_noise = True
            self._set_noise(self._noise)

    def verify(self) -> None:
        recording = self.recording
        shared = [leaf for leaf in self.leaves.values() if not leaf.is_copy]
        if any(memory_size(leaf.value) != leaf.size for leaf in shared):
            raise Unavailable("the step frees the memory of tensors that it has used")
        with Screen(recording.memory, self._before_noise):
            losses = self.run().losses
        casts = any(kind for call in recording.calls() for _, kind in call.context.autocast)
        for loss, (_, real) in zip(losses, recording.losses, strict=True):
            if not real.isfinite().all():
                raise Unavailable("the loss of that batch is not finite")
            is_half = casts or loss.element_size() < 4
            tolerance = _TOLERANCE_IN_HALF_PRECISION if is_half else _TOLERANCE
            if not torch.allclose(loss.detach().float(), real.float().to(loss.device), tolerance):
                raise Unavailable("a replay of the step does not give its real loss")


def _not_kept(packed: int) -> Tensor:
    raise Unavailable("the step runs backward in a way that cannot be recorded")


@contextmanager
def replaying(recording: Recording) -> Iterator[Replay]:
    """Keep the replays from the user's modes, warnings and random streams.

    Raises:
        Unavailable: Unless an unchanged replay gives the real loss.
    """
    if recording.failure is not None:
        raise Unavailable(recording.failure)
    with private.without_modes(), warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        replay, states = Replay(recording), generator_states(recording.devices)
        try:
            replay.verify()
            yield replay
        finally:
            if replay.draws_noise:
                set_generator_states(states)
