"""Whether the copies of weights, gradients and buffers are bit-identical on all ranks."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from math import isfinite
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.batch import digest
from lightning_nndebug.backends.buffers import named_buffers
from lightning_nndebug.backends.distributed import Distributed, Part
from lightning_nndebug.core.cadence import Thinning
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.core.probe import Probe
from lightning_nndebug.core.run import Step
from lightning_nndebug.facts.ranks import Copies, Difference
from lightning_nndebug.names import owner

Held = dict[str, tuple[Part, Tensor]]


def find_difference(
    step: int, hashes: list[dict[str, tuple[Hashable, int]]]
) -> tuple[int, Difference | None]:
    """From each rank's part and hash per name: how many tensors have copies, and which differ."""
    holders: dict[tuple[str, Hashable], dict[int, int]] = defaultdict(dict)
    for rank, found in enumerate(hashes):
        for name, (part, hashed) in found.items():
            holders[name, part][rank] = hashed
    copied = {name for (name, _), by_rank in holders.items() if len(by_rank) > 1}
    names: dict[str, None] = {}
    ranks, references = set(), []
    for (name, _), by_rank in holders.items():
        usual = Counter(by_rank.values()).most_common(1)[0][0]
        if odd := [rank for rank, hashed in by_rank.items() if hashed != usual]:
            names[name] = None
            ranks.update(odd)
            references.append(next(rank for rank in by_rank if rank not in odd))
    if not names:
        return len(copied), None
    return len(copied), Difference(step, list(names), sorted(ranks), references[0], len(copied))


class RankProbe(Probe):
    """A probe that needs several ranks."""

    def __init__(self, fit: Fit, backend: Distributed) -> None:
        super().__init__(fit)
        self.backend = backend
        self.ranks = fit.history.ranks

    def compare(self, held: Held) -> tuple[int, Difference | None]:
        """A collective, in which only hashes travel."""
        hashes = {
            name: (part.key, digest(value))
            for name, (part, value) in held.items()
            if part.copies > 1 and not self.history.ignores(name)
        }
        return find_difference(self.history.step, self.backend.all_gather(hashes))

    def weights(self) -> Held:
        parameters = self.fit.parameters.items()
        return {name: self.backend.working_copy(p) for name, p in parameters if not is_lazy(p)}

    def buffers(self) -> Held:
        held = {}
        for name, buffer in named_buffers(self.fit.modules):
            held[name] = self.backend.working_copy(buffer)
            if hasattr(self.fit.modules[owner(name)], "running_mean"):
                self.ranks.statistics.add(name)
        return held


class CopiesProbe(RankProbe):
    """Hashes every element, so its spacing widens with the run unless the user chose one."""

    topics = ("rank_copies",)

    def __init__(self, fit: Fit, backend: Distributed, thins: bool) -> None:
        super().__init__(fit, backend)
        self._spacing = Thinning(0.25 if thins else 0.0, most=500)
        self._is_due = False
        self.ranks.broadcasts_buffers = backend.broadcasts_buffers

    def begin_sample(self, batch: Any) -> None:
        self._is_due = self._spacing.admits(self.history.age)
        if self.history.age == 0:
            # An earlier fit of this model may have left each rank its own statistics.
            fixed = {
                n: held for n, held in self.buffers().items() if n not in self.ranks.statistics
            }
            self.ranks.first_buffers = self.compare(fixed)[1]

    def before_update(self, index: int, step: Step, norms: dict[str, float | None]) -> None:
        if not self._is_due:
            return
        backend, gradients = self.backend, {}
        for name in norms:
            parameter = self.fit.parameters[name]
            if backend.is_left_out(parameter):
                self.ranks.left_out.add(name)
            part = backend.gradient_part(parameter)
            if part.copies > 1 and (gradient := backend.local_gradient(parameter)) is not None:
                gradients[name] = part, gradient
        # The bits of a NaN may differ.
        if isfinite(step.norm):
            self._note(self.ranks.gradients, gradients)
        self.finish()

    def finish(self) -> None:
        self._note(self.ranks.weights, self.weights())
        self.ranks.buffers = self.compare(self.buffers())[1] or self.ranks.buffers
        self.history.touch("rank_copies")

    def _note(self, copies: Copies, held: Held) -> None:
        if copies.difference is None:
            count, copies.difference = self.compare(held)
            copies.count = max(copies.count, count)
            if copies.difference is None:
                copies.equal_at = self.history.step
