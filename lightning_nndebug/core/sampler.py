"""Builds the probes that the rules read, and runs them on the steps that are sampled."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from typing import TypeVar, cast

from lightning_nndebug.backends import private
from lightning_nndebug.core.cadence import OPENING_STEPS, TRACED_STEPS, is_due
from lightning_nndebug.core.check import Check
from lightning_nndebug.core.events import Batch, EvaluationBatch, Loss
from lightning_nndebug.core.facts import Fact
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.forward import ForwardPass
from lightning_nndebug.core.listeners import Listeners
from lightning_nndebug.core.probe import Interest, Probe, maker_of
from lightning_nndebug.core.sink import Sample
from lightning_nndebug.recording.custom_functions import CustomFunctions

P = TypeVar("P", bound=Probe)
Spacings = dict[Probe, set[int | None]]
_COMPILED = "compiled code hides layers of the model"


def probes_for(fit: Fit, checks: Sequence[Check]) -> Spacings:
    """One probe of each kind, after those that it reads, with the spacings of its samples.

    A check has those sampled and shown that it brings itself, or without which one of its rules
    cannot be checked. What a rule only consults is measured too, on the check's cadence unless
    another has given it one, so that no verdict depends on the other checks.
    """
    probes: dict[type[Probe], Probe] = {}
    spacings: Spacings = {}

    def making(kinds: Sequence[type[Fact]]) -> list[Probe]:
        return [probe for kind in kinds for probe in probes.values() if kind in probe.makes]

    def build(kinds: Sequence[type[Fact]]) -> list[Probe]:
        for kind in kinds:
            if not (kind.is_given or making([kind])):
                maker = maker_of(kind)
                probes[maker] = maker(fit)
        return [each for probe in making(kinds) for each in (*build(probe.reads), probe)]

    own = [[probes.setdefault(type(p), p) for p in check.probes(fit)] for check in checks]
    for check, brought in zip(checks, own, strict=True):
        needed = [kind for rule in check.rules_in(fit) for kind in rule.needs]
        for probe in (*brought, *build([*needed, *(k for p in brought for k in p.reads)])):
            probe.is_shown = True
            spacings.setdefault(probe, set()).add(check.every_n_steps)
    for check in () if fit.run.is_rehearsal else checks:  # That is short, and must be cheap.
        for probe in build([kind for rule in check.rules_in(fit) for kind in rule.reads]):
            if not probe.is_shown:
                spacings.setdefault(probe, set()).add(check.every_n_steps)
    before = {probe: making(probe.reads + probe.reuses) for probe in spacings}
    return {probe: spacings[probe] for probe in TopologicalSorter(before).static_order()}


class Sampler(Listeners[Probe]):
    """The probes of one fit.

    Attributes:
        is_sampling: Whether the current step is a sampled one.
        due: The probes that take part in it.
        shown: The due probes whose cadence, and not just the opening, asked for it.
        pending: Per optimizer, the probes that wait for its next step.
        forward: The forward pass that is being watched, if one is.
        forward_kind: What watches a real forward pass.
    """

    def __init__(
        self, fit: Fit, probes: Spacings, on_error: Callable[[Probe, Exception], None]
    ) -> None:
        super().__init__(probes)
        self._fit = fit
        self._on_error = on_error
        self._by_kind = {type(probe): probe for probe in probes}
        self._cadences: dict[int | None, set[Probe]] = {}
        for probe, spacings in probes.items():
            for spacing in spacings if probe.has_cadence else ():
                self._cadences.setdefault(spacing, set()).add(probe)
        self.spacings = tuple(self._cadences) or (None,)
        self.every_batch = [probe for probe in probes if probe.wants_every_batch]
        self.is_sampling = False
        self.due: list[Probe] = []
        self.shown: list[Probe] = []
        self.pending: dict[int, list[Probe]] = {}
        self.forward: ForwardPass | None = None
        self.forward_kind = ForwardPass
        self._evaluating: ForwardPass | None = None
        self._recorded_functions: CustomFunctions | None = None

    def probe(self, kind: type[P]) -> P:
        """The probe of this kind, also if it has been turned off."""
        return cast(P, self._by_kind[kind])

    def drop(self, member: Probe, error: Exception) -> None:
        super().drop(member, error)
        member.wants_every_batch = False
        with suppress(Exception):  # This may be within the user's forward pass.
            member.close()
        self._on_error(member, error)

    def on_batch(self, batch: Batch) -> None:
        self.among(self.every_batch, Probe.on_batch, batch)
        self.every_batch = [probe for probe in self.every_batch if probe.wants_every_batch]

    def begin(self, batch: Batch) -> None:
        """Start a sampled step."""
        fit, run = self._fit, self._fit.run
        asked = (group for n, group in self._cadences.items() if is_due(run.age, run.step, n))
        wanted = set().union(*asked)
        on_cadence = [probe for probe in self.members if probe in wanted]
        self.is_sampling, self.shown = True, [probe for probe in on_cadence if probe.is_shown]
        self.due = self.members if run.age < OPENING_STEPS else on_cadence
        # Walking a deep model costs more than sampling it.
        if run.age < OPENING_STEPS or run.age >= fit.walked_at + OPENING_STEPS:
            fit.refresh()
        # An optimizer that does not step in this batch is sampled when it does.
        self.pending = dict.fromkeys(range(len(fit.optimizers)), self.due)
        self.among(self.due, Probe.begin_sample, batch)
        interests = [(p, wish) for p in self.due if (wish := p.interest()) and p in self.members]
        if interests:
            self._watch(batch, interests)

    def _watch(self, batch: Batch, interests: list[tuple[Probe, Interest]]) -> None:
        if batch.data is None:
            kinds = (kind for probe, _ in interests for kind in probe.makes)
            unseen = dict.fromkeys(kinds, "the start of a forward pass was not seen")
            self._fit.facts.unmeasured.update(unseen)
            return
        forward = self.forward_kind(self._fit.names, batch.data, interests, self.drop)
        self._recorded_functions = forward.custom_functions
        self.forward = forward.__enter__()

    def on_loss(self, loss: Loss) -> None:
        """On a sampled step."""
        fit, forward = self._fit, self.forward
        with private.unobserved():
            self.among(self.due, Probe.on_loss, loss)
            if forward is None:
                return
            value, scale = fit.backend.local(loss.value).clone(), fit.backend.loss_scale()
            forward.losses.append(value if scale is None else value / scale)
        forward.loss_factor = fit.loss_factor
        if forward.recorder is not None and loss.original is not None:
            forward.recorder.note_loss(loss.original, None, is_divided=False)
        elif forward.recorder is not None:
            forward.recorder.note_loss(loss.value, scale, is_divided=not fit.several_passes)
            if fit.run.age == 0 and not fit.several_passes:
                forward.recorder.note_logged(fit.step_logs())
        if not fit.several_passes:
            self.end_forward()

    def pause(self) -> None:
        """Look away from the forward pass while an optimizer steps. Its recording ends here."""
        assert self.forward is not None
        self.forward.paused = True
        self._end_recording(self.forward)

    def resume(self) -> None:
        """After that step. An optimizer that has not had its turn gets a recording of its own."""
        if (forward := self.forward) is None:
            return
        if self.pending and forward.recorder is None:
            self._let_recording_go()
            forward.record_again()
            self._recorded_functions = forward.custom_functions
        forward.paused = False

    def _end_recording(self, forward: ForwardPass) -> None:
        if (recording := forward.end_recording()) is not None:
            self.among(forward.recorders, Probe.on_recording, recording)

    def end_forward(self) -> None:
        forward, self.forward = self.forward, None
        if forward is None:
            return
        self._end_recording(forward)
        forward.__exit__()
        self.among(forward.probes, Probe.end_forward, forward)
        if self._fit.run.age < TRACED_STEPS and forward.hides_layers:
            sees_loss = forward.lineage.criteria or forward.lineage.difference
            hidden = ("layers",) if sees_loss else ("layers", "loss")
            kinds = (k for probe in self.members for k in probe.makes if k.seen_in in hidden)
            self._fit.facts.incomplete.update(dict.fromkeys(kinds, _COMPILED))
        forward.lineage.criteria, forward.lineage.difference = [], None  # They hold the logits.

    def end(self) -> None:
        self.among(self.due, Probe.end_sample)
        self.is_sampling, self.due = False, []
        self._let_recording_go()

    def _let_recording_go(self) -> None:
        functions, self._recorded_functions = self._recorded_functions, None
        if functions is not None:
            functions.close()

    def begin_evaluation_batch(self, batch: EvaluationBatch) -> None:
        self._end_evaluation_forward()
        if batch.index == 0:
            self._fit.refresh()
        self.each(Probe.begin_evaluation_batch, batch)
        interests = [
            (probe, wish)
            for probe in list(self.listening(Probe.evaluation_interest).values())
            for wish in self.among([probe], Probe.evaluation_interest, batch)
            if wish is not None
        ]
        if interests:
            forward = ForwardPass(self._fit.names, batch.data, interests, self.drop)
            self._evaluating = forward.__enter__()

    def _end_evaluation_forward(self) -> ForwardPass | None:
        forward, self._evaluating = self._evaluating, None
        if forward is not None:
            functions = forward.custom_functions
            forward.__exit__()
            if functions is not None:
                functions.close()
        return forward

    def end_evaluation_batch(self, batch: EvaluationBatch) -> None:
        recording = None
        if self._evaluating is not None and self._evaluating.recorder is not None:
            self._evaluating.recorder.note_logged(batch.logged())
            recording = self._evaluating.end_recording()
        if (forward := self._end_evaluation_forward()) is not None:
            if recording is not None and recording.failure is None:
                self.among(forward.recorders, Probe.on_evaluation_recording, recording)
            self.among(forward.probes, Probe.end_evaluation_forward, forward, batch)
        self.each(Probe.end_evaluation_batch, batch)

    def show(self, step: int, probes: list[Probe]) -> Sample:
        sample = Sample(step)
        self.among(probes, Probe.settle)
        self.among(probes, Probe.show, sample)
        return sample

    def close(self) -> None:
        """Remove every hook. A probe that fails to does not keep the others from it."""
        with ExitStack() as stack:
            for probe in reversed(self.members):
                stack.callback(probe.close)
            stack.callback(self._let_recording_go)
            stack.callback(self._end_evaluation_forward)
            forward, self.forward = self.forward, None
            if forward is not None:
                forward.__exit__()
