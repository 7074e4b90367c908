"""Runs the probes on the steps that are sampled."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

from torch import Tensor

from lightning_nndebug.backends import private
from lightning_nndebug.core.cadence import OPENING_STEPS, is_due
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.model import Names
from lightning_nndebug.core.probe import Interest, Probe, Sample
from lightning_nndebug.recording.custom_functions import CustomFunctions

P = TypeVar("P", bound=Probe)

_COMPILED = "compiled code hides layers of the model"
_SEEN_IN_LAYERS = ("activations", "rectifiers", "squashings", "graph", "inputs")
_SEEN_IN_THE_LOSS = ("objective", "baseline", "targets")


class Sampler:
    """One probe of each kind that the checks ask for, each on the cadences of those checks.

    Attributes:
        due: The probes that take part in the current step. Empty on an ordinary one.
        forward: The forward pass that is being watched, if one is.
        owed: Per optimizer, the probes that wait for its next step.
        shown: The due probes whose cadence, and not just the opening, asked for this step.
        forward_kind: What watches a real forward pass.
    """

    def __init__(
        self, fit: Fit, checks: Sequence[Check], on_error: Callable[[Probe, Exception], None]
    ) -> None:
        self._fit = fit
        self._on_error = on_error
        wanted = [(check, probe) for check in checks for probe in check.probes(fit)]
        by_type: dict[type[Probe], Probe] = {}
        for _, probe in wanted:
            if type(probe) not in by_type or by_type[type(probe)].is_fallback:
                by_type[type(probe)] = probe
        self._cadences: dict[int | None, set[Probe]] = {}
        for check, probe in wanted:
            if probe.has_cadence:
                self._cadences.setdefault(check.every_n_steps, set()).add(by_type[type(probe)])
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
        self._recorded_functions: CustomFunctions | None = None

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
        with suppress(Exception):  # This may be within the user's forward pass.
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
        if batch is None:
            self._leave_unmeasured(interests, "the start of a forward pass was not seen")
            return
        if self._names is None or self._names[0] != fit.layout:
            self._names = fit.layout, Names(fit.model)
            self._names[1].of_parameter.update(fit.parameter_names)
        forward = self.forward_kind(self._names[1], batch, interests, self._drop)
        self._recorded_functions = forward.custom_functions
        self.forward = forward.__enter__()

    def _leave_unmeasured(self, interests: list[tuple[Probe, Interest]], reason: str) -> None:
        for probe, _ in interests:
            self._fit.history.unmeasured.update(dict.fromkeys(probe.topics, reason))

    def note_loss(self, loss: Tensor, original: Tensor | None) -> None:
        """While a forward pass is watched: what backward is about to get."""
        fit, forward = self._fit, self.forward
        assert forward is not None
        scale = fit.backend.loss_scale()
        with private.unobserved():
            value = fit.backend.local(loss).clone()
            forward.losses.append(value if scale is None else value / scale)
        forward.loss_factor = fit.loss_factor
        if forward.recorder is not None and original is not None:
            forward.recorder.note_loss(original, None, is_divided=False)
        elif forward.recorder is not None:
            forward.recorder.note_loss(loss, scale, is_divided=not fit.several_passes)
        if not fit.several_passes:
            self.end_forward()

    def pause(self) -> None:
        """Look away from the forward pass while an optimizer steps. Its recording ends here."""
        assert self.forward is not None
        self.forward.paused = True
        self._end_recording(self.forward)

    def _end_recording(self, forward: ForwardPass) -> None:
        if (recording := forward.end_recording()) is not None:
            self.call(forward.probes, "on_recording", recording)

    def end_forward(self) -> None:
        forward, self.forward = self.forward, None
        if forward is None:
            return
        self._end_recording(forward)
        forward.__exit__()
        self.call(forward.probes, "end_forward", forward)
        if self._fit.history.age < OPENING_STEPS and forward.hides_layers:
            sees_loss = forward.lineage.criteria or forward.lineage.difference
            topics = _SEEN_IN_LAYERS + (() if sees_loss else _SEEN_IN_THE_LOSS)
            self._fit.history.incomplete.update(dict.fromkeys(topics, _COMPILED))

    def end(self) -> None:
        self.call(self.due, "end_sample")
        self.due = []
        self._let_recording_go()

    def _let_recording_go(self) -> None:
        functions, self._recorded_functions = self._recorded_functions, None
        if functions is not None:
            functions.close()

    def show(self, step: int, probes: list[Probe]) -> Sample:
        sample = Sample(step)
        self.call(probes, "settle")
        self.call(probes, "show", sample)
        return sample

    def close(self) -> None:
        if self.forward is not None:
            self.forward.__exit__()
            self.forward = None
        self._let_recording_go()
        for probe in self.probes:
            probe.close()
