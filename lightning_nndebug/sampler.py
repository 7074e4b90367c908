"""Runs the probes on the steps that are sampled."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.backends.sandbox import isolated
from lightning_nndebug.cadence import OPENING_STEPS, is_due
from lightning_nndebug.check import Check
from lightning_nndebug.errors import why_not
from lightning_nndebug.fit import Fit
from lightning_nndebug.measure.batch import map_tensors
from lightning_nndebug.measure.forward import ForwardPass, Names
from lightning_nndebug.measure.probe import Interest, Probe, Sample

P = TypeVar("P", bound=Probe)


class Sampler:
    """One probe of each kind that the checks ask for, each on the cadences of those checks.

    Attributes:
        due: The probes that take part in the current step. Empty on an ordinary one.
        forward: The forward pass that is being watched, if one is.
        owed: Per optimizer, the probes that wait for its next step.
        shown: The due probes whose cadence, and not just the opening, asked for this step.
        forward_kind: What watches a real forward pass.
        on_the_side: Whether forward passes are watched on a copy. None until that is decided.
    """

    def __init__(
        self, fit: Fit, checks: Sequence[Check], on_error: Callable[[Probe, Exception], None]
    ) -> None:
        self._fit = fit
        self._on_error = on_error
        by_type: dict[type[Probe], Probe] = {}
        self._cadences: dict[int | None, set[Probe]] = {}
        for check in checks:
            for probe in check.probes(fit):
                probe = by_type.setdefault(type(probe), probe)
                self._cadences.setdefault(check.every_n_steps, set()).add(probe)
        self._by_type = by_type
        # The weights are measured first, so that other probes can reuse their norms.
        self.probes = sorted(by_type.values(), key=lambda probe: "weights" not in probe.topics)
        self.every_batch = [probe for probe in self.probes if probe.wants_every_batch]
        self.due: list[Probe] = []
        self.shown: list[Probe] = []
        self.forward: ForwardPass | None = None
        self.spacings = tuple(self._cadences) or (None,)
        self.owed: dict[int, list[Probe]] = {}
        self._names: tuple[int, Names] | None = None
        self._listening: dict[str, set[Probe]] = {}
        self.forward_kind = ForwardPass
        self.on_the_side: bool | None = None

    def probe(self, kind: type[P]) -> P:
        """The probe of this kind, also if it has been turned off."""
        return cast(P, self._by_type[kind])

    def call(self, probes: Iterable[Probe], method: str, *args: Any) -> None:
        listening = self._listening.get(method)
        if listening is None:
            base = getattr(Probe, method)
            listening = {probe for probe in self.probes if getattr(type(probe), method) is not base}
            self._listening[method] = listening
        for probe in probes:
            if probe in listening:
                try:
                    getattr(probe, method)(*args)
                except Exception as error:
                    self._drop(probe, error)

    def _drop(self, probe: Probe, error: Exception) -> None:
        self.probes = [other for other in self.probes if other is not probe]
        for listening in self._listening.values():
            listening.discard(probe)
        probe.close()
        self._on_error(probe, error)

    def each_batch(self, batch: Any) -> None:
        self.call(self.every_batch, "each_batch", batch)
        self.every_batch = [p for p in self.every_batch if p.wants_every_batch and p in self.probes]

    def begin(self, batch: Any) -> None:
        """Start a sampled step."""
        history = self._fit.history
        asked = [
            group for n, group in self._cadences.items() if is_due(history.age, history.step, n)
        ]
        wanted = set().union(*asked)
        self.shown = [probe for probe in self.probes if probe in wanted]
        self.due = self.probes if history.age < OPENING_STEPS else self.shown
        # Walking a deep model costs more than sampling it.
        if history.age < OPENING_STEPS or history.age >= self._fit.walked_at + OPENING_STEPS:
            self._fit.refresh()
        # An optimizer that does not step in this batch owes its sample until it does.
        self.owed = dict.fromkeys(range(len(self._fit.optimizers)), self.due)
        self.call(self.due, "begin_sample", batch)
        interests = [(p, wish) for p in self.due if (wish := p.interest()) and p in self.probes]
        if interests:
            self._watch(batch, interests)

    def _watch(self, batch: Any, interests: list[tuple[Probe, Interest]]) -> None:
        fit = self._fit
        if self.on_the_side is None:
            self.on_the_side = private.uses_compile(list(fit.model.modules()))
        if self.on_the_side:
            self._watch_on_the_side(batch, interests)
        elif batch is None:
            self._leave_unmeasured(interests, "the start of a forward pass was not seen")
        else:
            if self._names is None or self._names[0] != fit.layout:
                self._names = fit.layout, Names(fit.model)
            forward = self.forward_kind(self._names[1], batch, interests, self._drop)
            self.forward = forward.__enter__()

    def _watch_on_the_side(self, batch: Any, interests: list[tuple[Probe, Interest]]) -> None:
        """Hooks never fire in compiled code, and eager kernels would change the real update."""
        fit = self._fit
        try:
            fit.require_rewindable()
            with isolated(fit.device):
                sandbox, batch = fit.sandbox(share_weights=True), map_tensors(batch)
                with ForwardPass(Names(sandbox.model), batch, interests, self._drop) as forward:
                    forward.losses = [loss.detach() for loss in sandbox.run(batch)]
        except Exception as error:
            reason = f"compiled code hides its layers, and {why_not(error)}"
            self._leave_unmeasured(interests, reason)
            return
        self.call(forward.probes, "end_forward", forward)

    def _leave_unmeasured(self, interests: list[tuple[Probe, Interest]], reason: str) -> None:
        for probe, _ in interests:
            self._fit.history.unmeasured.update(dict.fromkeys(probe.topics, reason))

    def note_loss(self, loss: Tensor, original: Tensor | None) -> None:
        """While a forward pass is watched: what backward is about to get."""
        assert self.forward is not None
        scale = self._fit.backend.loss_scale()
        self.forward.losses.append(loss.detach() / (1.0 if scale is None else scale))
        self.forward.loss_factor = self._fit.loss_factor
        if not self._fit.several_passes:
            self.end_forward()

    def pause(self) -> None:
        """Look away from the forward pass while an optimizer steps."""
        assert self.forward is not None
        self.forward.paused = True

    def end_forward(self) -> None:
        forward, self.forward = self.forward, None
        if forward is not None:
            forward.__exit__()
            self.call(forward.probes, "end_forward", forward)

    def end(self) -> None:
        self.call(self.due, "end_sample")
        self.due = []

    def show(self, step: int, probes: list[Probe]) -> Sample:
        sample = Sample(step)
        self.call(probes, "settle")
        self.call(probes, "show", sample)
        return sample

    def close(self) -> None:
        if self.forward is not None:
            self.forward.__exit__()
            self.forward = None
        for probe in self.probes:
            probe.close()
