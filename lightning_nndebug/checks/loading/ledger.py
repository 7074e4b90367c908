"""What has been loaded into which module. It keeps a few values of each matrix, and no tensor."""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_nndebug.backends.batch import fingerprint
from lightning_nndebug.backends.private import own_parameters
from lightning_nndebug.backends.values import is_dense

# With the fewest, chance alone gives a correlation with a standard deviation of 1/8.
_FEWEST_VALUES, _MOST_VALUES = 64, 256
_TENSORS_HASHED = 4  # At each end of a checkpoint, to know it again under other keys.
_CHECKPOINTS_KEPT = 64
_KEYS_COMPARED = 2000


@dataclass(eq=False)
class Hit:
    """A load that matched something."""

    call: str


@dataclass(eq=False)
class Miss:
    """A load that matched nothing. The attributes are those of ``EmptyLoad``.

    Attributes:
        checkpoint: A hash of what was offered, if that is known.
        is_mended: Whether something was loaded into the same module afterwards.
    """

    call: str
    offered: int
    example: tuple[str, str] | None
    resembles: bool
    checkpoint: str | None
    is_mended: bool = False


@dataclass
class Values:
    """A sample of a matrix as it was loaded."""

    hit: Hit
    shape: torch.Size
    sample: Tensor


def sample_of(tensor: Tensor | None) -> Tensor | None:
    """The same places of a matrix in any layout, or None if it is packed, sharded or too small."""
    if type(tensor) is not nn.Parameter or not is_dense(tensor) or tensor.is_meta:
        return None
    count = tensor.numel()
    if tensor.ndim < 2 or count < _FEWEST_VALUES or not tensor.is_floating_point():
        return None
    stride = -(-count // _MOST_VALUES)
    while gcd(stride, count) != 1:  # Or it would visit only some of the columns.
        stride += 1
    places = torch.arange(0, count, stride, device=tensor.device)
    return tensor.detach()[torch.unravel_index(places, tensor.shape)].to("cpu", torch.float32)


def _example(offered: Iterable[str], wanted: list[str]) -> tuple[tuple[str, str] | None, bool]:
    """A key of each side: two that show the change of prefix under which most would match."""
    theirs = sorted(map(str, offered))[:_KEYS_COMPARED]
    if not theirs:
        return None, False
    by_ending = {ending: (key, prefix) for key in wanted for prefix, ending in _splits(key)}
    votes: Counter[tuple[str, str]] = Counter()
    examples = {}
    for key in theirs:
        for prefix, ending in _splits(key):
            if ending in by_ending:
                ours, own_prefix = by_ending[ending]
                votes[prefix, own_prefix] += 1
                examples[prefix, own_prefix] = key, ours
                break
    for change, count in votes.most_common(1):
        if 2 * count > min(len(theirs), len(wanted)):
            return examples[change], True
    return (theirs[0], wanted[0]), False


def _splits(key: str) -> list[tuple[str, str]]:
    """Each way to part it at a dot, the longest ending first."""
    starts = [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
    return [(key[:start], key[start:]) for start in starts]


def _hash(checkpoint: Mapping[str, Any] | None) -> str | None:
    values = [v for v in (checkpoint or {}).values() if type(v) is Tensor and not v.is_meta]
    return fingerprint(values[:_TENSORS_HASHED] + values[-_TENSORS_HASHED:])


class Ledger:
    """Goes by the modules that own the parameters, since those outlast wrapping and casting.

    Attributes:
        running_fits: While there are any it takes no note, since a step may load a target network.
        failure: Why a load went unnoted, if one did.
    """

    def __init__(self) -> None:
        self.running_fits = 0
        self.failure: str | None = None
        self._values: Any = WeakIdKeyDictionary()
        self._misses: Any = WeakIdKeyDictionary()
        self._matched: deque[str] = deque(maxlen=_CHECKPOINTS_KEPT)

    def note(
        self,
        call: str,
        root: nn.Module,
        loaded: Collection[int],
        unused: Collection[str],
        checkpoint: Mapping[str, Any] | None = None,
    ) -> None:
        """After a load into ``root``.

        Args:
            loaded: The ``id`` of each parameter that it filled.
            unused: The checkpoint's keys that matched nothing.
        """
        owners = [module for module in root.modules() if own_parameters(module)]
        if loaded or len(unused) < len(checkpoint or ()):
            self._note_hit(Hit(call), owners, loaded)
            self._matched.extend(filter(None, [_hash(checkpoint)]))
        elif wanted := [name for name, _ in root.named_parameters()]:
            miss = Miss(call, len(unused), *_example(unused, wanted), _hash(checkpoint))
            self._misses.update(dict.fromkeys(owners, miss))

    def _note_hit(self, hit: Hit, owners: list[nn.Module], loaded: Collection[int]) -> None:
        for owner in owners:
            for name, parameter in own_parameters(owner).items():
                if id(parameter) not in loaded:
                    continue
                if owner in self._misses:
                    self._misses[owner].is_mended = True
                if (sample := sample_of(parameter)) is not None:
                    values = Values(hit, parameter.shape, sample)
                    self._values.setdefault(owner, {})[name] = values

    def miss_of(self, owner: nn.Module) -> Miss | None:
        miss = self._misses.get(owner)
        return None if miss is None or miss.is_mended or miss.checkpoint in self._matched else miss

    def values_of(self, owner: nn.Module) -> dict[str, Values]:
        return self._values.get(owner, {})

    def forget(self, owner: nn.Module) -> None:
        """Once it trains, after which its weights may rightly be anything."""
        self._values.pop(owner, None)
        self._misses.pop(owner, None)


LEDGER = Ledger()
