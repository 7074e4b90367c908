"""A recording as a graph of values: what each was made from, and what it goes into."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice
from math import isclose
from typing import Any

import torch
from torch import nn

from lightning_nndebug.recording import effects
from lightning_nndebug.recording.memory import shape_of
from lightning_nndebug.recording.tape import (
    Call,
    Custom,
    Enter,
    Leaf,
    Leave,
    Recording,
    Slot,
    innermost,
    map_arguments,
)
from lightning_nndebug.recording.trimming import is_a_result

_ALIASES = {
    "add": ("radd", "iadd"), "sub": ("rsub", "isub", "subtract"), "neg": ("negative",),
    "mul": ("rmul", "imul", "multiply"), "pow": ("ipow",), "clamp": ("clip",),
    "div": ("truediv", "rtruediv", "itruediv", "idiv", "rdiv", "true_divide", "divide"),
    "matmul": ("bmm", "mm"), "cat": ("concat", "concatenate"), "detach": ("data",),
    "transpose": ("swapaxes", "swapdims"), "reshape": ("view", "view_as", "reshape_as"),
    "to": ("float", "double", "half", "bfloat16", "long", "int", "type", "type_as", "cpu", "cuda"),
}  # fmt: skip
_USUAL_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
COPYING = frozenset({"to", "clone", "contiguous", "detach"})
RESHAPING = frozenset({"reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})
REORDERING = frozenset({"transpose", "permute", "movedim", "t", "T", "mT"})
_VIEWING = RESHAPING | REORDERING | {"getitem", "select", "narrow", "detach", "chunk", "split"}
_LATEST_READS = 8
_DRAWING = frozenset(
    {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"}
    | {"uniform", "bernoulli", "multinomial", "poisson", "exponential", "random", "gumbel_softmax"}
    | {
        "sample_dirichlet",
        "standard_gamma",
        "rrelu",
        "cauchy",
        "log_normal",
        "geometric",
        "binomial",
    }
)


@cache
def _usual_name(name: str) -> str:
    return _USUAL_NAMES.get(name.strip("_"), name.strip("_"))


@dataclass(eq=False, slots=True)
class Node:
    """One tensor, between two writes to it.

    Attributes:
        name: Of the function that made it: ``add`` also for ``add_`` and ``__radd__``. Empty for a
            tensor from outside the step.
        event: The position among the recording's events of what made it.
        inputs: Those whose values went into it, also by way of a Python number.
        batch: The positions of the batch's tensors that went into it.
        is_weighted: Whether any parameter went into it, and ``is_trained`` a trainable one.
        is_noisy: Whether a random draw other than dropout went into it.
        base: What it is a view of.
    """

    name: str
    slot: Slot
    shape: torch.Size | None
    dtype: torch.dtype | None
    is_attached: bool
    event: int = -1
    call: Call | None = None
    leaf: Leaf | None = None
    module: nn.Module | None = None
    inputs: list["Node"] = field(default_factory=list, repr=False)
    batch: frozenset[int] = frozenset()
    is_weighted: bool = False
    is_trained: bool = False
    is_noisy: bool = False
    base: Slot | None = None

    @property
    def line(self) -> str:
        return self.call.line if self.call else "an unknown line"

    @property
    def size(self) -> int:
        return 0 if self.shape is None else self.shape.numel()

    @property
    def is_data(self) -> bool:
        return bool(self.batch) and not self.is_weighted

    @property
    def is_output(self) -> bool:
        return bool(self.batch) and self.is_weighted

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        args, kwargs = (self.call.args, self.call.kwargs) if self.call else ((), {})
        return args[position] if position < len(args) else kwargs.get(name, default)

    def through(self, names: Collection[str]) -> "Node":
        """What it was before calls of these names, along their first operands."""
        node = self
        while node.name in names and node.inputs:
            node = node.inputs[0]
        return node


def ancestors(ends: Iterable[Node], enters: Callable[[Node], bool] = bool) -> Iterator[Node]:
    """These and all that went into them, as far as ``enters`` allows."""
    waiting, seen = list(ends), set()
    while waiting:
        if (node := waiting.pop()) not in seen and enters(node):
            seen.add(node)
            yield node
            waiting += node.inputs


class Flow:
    """The graph of one recording, to which it keeps no reference.

    Attributes:
        nodes: In the order in which they were made.
        ends: The losses, or what an evaluation logged.
        latest: What each slot holds in the end.
        outputs: What each module returned last.
        reads: The values that Python got as numbers, by those.
    """

    def __init__(self, recording: Recording) -> None:
        self.nodes: list[Node] = []
        self.outputs: dict[nn.Module, Node] = {}
        self.reads: dict[float, Node] = {}
        self.latest: dict[Slot, Node] = {}
        for slot, leaf in recording.leaves.items():
            self._add_leaf(slot, leaf, recording.batch)
        running: list[nn.Module | None] = [None]
        for position, event in enumerate(recording.events):
            if isinstance(event, Enter):
                running.append(event.module)
            elif isinstance(event, Leave):
                del running[max(len(running) - 1, 1) :]
                self._leave(event, position, recording)
            elif isinstance(event, Custom):
                inputs = self._known(event.forward.inputs)
                for slot, is_attached in zip(event.results, event.differentiable, strict=False):
                    self._add(Node(event.name, slot, None, None, is_attached, position), inputs)
            elif isinstance(event, Call):
                self._add_call(event, position, running[-1])
        self.ends = self._known(slot for slot, _ in recording.losses)

    def _known(self, slots: Iterable[Slot | None]) -> list[Node]:
        return [self.latest[slot] for slot in slots if slot is not None and slot in self.latest]

    def _add_leaf(self, slot: Slot, leaf: Leaf, batch: list[Slot]) -> None:
        node = Node("", slot, shape_of(leaf.value), leaf.value.dtype, leaf.requires_grad, leaf=leaf)
        node.batch = frozenset(n for n, own in enumerate(batch) if own == slot)
        node.is_weighted = isinstance(leaf.source, nn.Parameter)
        if leaf.source.grad_fn is not None and not node.batch:  # Made before an earlier update.
            node.is_weighted, node.batch = True, frozenset({-1})
        node.is_trained = node.is_weighted and leaf.requires_grad
        self._add(node, [])

    def _leave(self, event: Leave, position: int, recording: Recording) -> None:
        for output in self._known([event.output]):
            if (
                output.leaf
                and output.slot in recording.constants
                and event.inputs
                and not output.batch
            ):
                # A fused or compiled layer, whose calls were not seen.
                output = Node("hidden", output.slot, output.shape, output.dtype, False, position)
                output.is_weighted = True
                self._add(output, self._known(event.inputs))
            self.outputs[event.module] = output

    def _add(self, node: Node, inputs: list[Node]) -> None:
        node.inputs = inputs
        for given in inputs:
            node.batch |= given.batch
            node.is_weighted |= given.is_weighted
            node.is_trained |= given.is_trained
            node.is_noisy |= given.is_noisy
        self.nodes.append(node)
        self.latest[node.slot] = node

    def _source_of(self, number: float, is_a_term: bool) -> Node | None:
        """What Python read this number from. A term may have got a typed weight since."""
        if number in self.reads or not (is_a_term and is_a_result(number)):
            return self.reads.get(number)
        for read in islice(reversed(self.reads), _LATEST_READS):
            if number and isclose(weight := number / read, float(f"{weight:.3g}"), rel_tol=1e-12):
                return self.reads[read]
        return None

    def _add_call(self, call: Call, position: int, module: nn.Module | None) -> None:
        name, inputs = _usual_name(call.name), self._known(effects.valued(call.name, call.operands))
        if call.read is not None:
            self.reads |= {n: inputs[0] for n in call.numbers if inputs and is_a_result(n)}
            return
        if self.reads:
            numbers = (n for n in innermost((call.args, call.kwargs)) if type(n) is float)
            inputs += filter(None, (self._source_of(n, name in ("add", "sub")) for n in numbers))

        def add(slot: Slot, like: tuple[Any, Any, bool], base: Slot | None, *more: Node) -> None:
            node = Node(name, slot, *like, position, call, None, module, base=base)
            node.is_noisy = name in _DRAWING
            self._add(node, [*inputs, *more])

        first = inputs[0] if inputs else None
        is_view = first is not None and (name in _VIEWING or first.slot in call.written)
        base = (first.slot if first.base is None else first.base) if first and is_view else None
        for slot, shape, kind in zip(call.results, call.shapes, call.kinds, strict=False):
            add(slot, (shape, *kind), base)
        is_attached = call.context.grad and any(given.is_attached for given in inputs)
        written = call.operands[:1] if name == "data=" else call.written
        for old in self._known(written) if name != "batch_norm" else ():
            for each in dict.fromkeys([old, *self._known([old.base])]):
                kept = () if each in inputs else (each,)
                add(each.slot, (each.shape, each.dtype, is_attached), each.base, *kept)

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for given in node.inputs:
                found[given].append(node)
        return found

    @cached_property
    def feeding(self) -> dict[Node, None]:
        """What went into the ends, in order."""
        wanted = set(ancestors(self.ends))
        return dict.fromkeys(node for node in self.nodes if node in wanted)

    def named(self, *names: str) -> list[Node]:
        """Of those that went into the ends."""
        return [node for node in self.feeding if node.name in names]

    def onward(self, node: Node, names: Collection[str]) -> Iterator[Node]:
        """The first users that feed the ends, past those of these names."""
        waiting, seen = self.users[node][::-1], set()
        while waiting:
            if (user := waiting.pop()) in self.feeding and user not in seen:
                seen.add(user)
                if user.name in names:
                    waiting += reversed(self.users[user])
                else:
                    yield user


def flow_of(recording: Recording) -> Flow:
    """Built once, however many ask."""
    if recording.flow is None:
        recording.flow = Flow(recording)
    return recording.flow


def _options(call: Call) -> str:
    return repr(map_arguments((call.args, call.kwargs), lambda v: Slot if type(v) is Slot else v))


def _are_equal_leaves(one: Node, other: Node) -> bool:
    if not (one.leaf and other.leaf and one.batch and other.batch and one.dtype == other.dtype):
        return False
    first, second = one.leaf.value, other.leaf.value
    is_plain = first.layout is second.layout is torch.strided and first.device == second.device
    return is_plain and one.size > 1 and first.equal(second) and bool(first.ne(0).any())


def _uncopied(node: Node) -> Node:
    """A cast may round."""
    while node.name in COPYING and node.inputs and node.inputs[0].dtype in (node.dtype, None):
        node = node.inputs[0]
    return node


def are_same(one: Node, other: Node, reruns: bool = True) -> bool:
    """Whether two values are equal for any weights: one tensor, or one computation made twice.

    Args:
        reruns: Whether that computation may run a layer twice.
    """
    waiting, seen = [(one, other)], set()
    while waiting:
        a, b = pair = tuple(map(_uncopied, waiting.pop()))
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a.shape != b.shape or a.name != b.name or a.is_noisy != b.is_noisy:
            return False
        if a.call is None or b.call is None:
            if not _are_equal_leaves(a, b):
                return False
            continue
        is_chance = a.name in _DRAWING or "empty" in a.name or effects.drops_out(a.call)
        is_chance |= not reruns and any(given.leaf and given.is_weighted for given in a.inputs)
        places = ([*c.results, n.slot].index(n.slot) for n, c in ((a, a.call), (b, b.call)))
        if is_chance or len(set(places)) > 1 or _options(a.call) != _options(b.call):
            return False
        if len(a.inputs) != len(b.inputs) or a.call.name != b.call.name:
            return False
        waiting += zip(a.inputs, b.inputs, strict=True)
    return True
