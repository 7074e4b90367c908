"""Pairs the tensor names of two checkpoints that were saved through different wrappers."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import product
from typing import NamedTuple

from lightning_nndebug.errors import InputError
from lightning_nndebug.names import clean_name

_WRAPPER_CHAIN = re.compile(r"(?:(?:module|model|base_model|net|network)\.)*")
_ADAPTER_NAME = re.compile(r"\.(?:lora_\w+|ia3_l|modules_to_save)\.(?!weight$|bias$)([^.]+)")
_CHOOSE = "choose with --before-prefix and --after-prefix"


class Naming(NamedTuple):
    """One side's names: the name to compare by, mapped to the name as stored."""

    stored: dict[str, str]
    prefix: str = ""
    unprefixed: frozenset[str] = frozenset()


def match_names(
    before: Collection[str],
    after: Collection[str],
    before_prefix: str | None = None,
    after_prefix: str | None = None,
) -> tuple[Naming, Naming]:
    """Rename each side as a whole, so that the most names agree. Never one name at a time."""
    old, new = _select(before, before_prefix, "BEFORE"), _select(after, after_prefix, "AFTER")
    if old.stored.keys() == new.stored.keys():
        return old, new
    spellings = [(old, new), (_as_peft_saves(old), _as_peft_saves(new))]
    options = [
        pair
        for old_names, new_names in spellings
        for pair in product(_unwrapped(old_names), _unwrapped(new_names))
    ]
    if not any(_fit(pair)[0] for pair in options):
        options = [(a, inner) for a, b in spellings for inner in _submodules_like(b, a)]
        options += [(inner, b) for a, b in spellings for inner in _submodules_like(a, b)]
    if not options:
        raise InputError(
            f"no tensor name in common: BEFORE has names like {min(old.stored.values())!r}, "
            f"AFTER like {min(new.stored.values())!r}; if they are one model, {_CHOOSE}"
        )
    best_fit = max(map(_fit, options))
    best, *rivals = sorted(
        (pair for pair in options if _fit(pair) == best_fit),
        key=lambda pair: len(pair[0].prefix) + len(pair[1].prefix),
    )
    # Names that agree as they stand need no defence against a rival.
    if (best[0].prefix, best[1].prefix) != (old.prefix, new.prefix):
        for rival in rivals:
            if _pairing(rival) != _pairing(best):
                raise InputError(
                    f"the names match in more than one way, {_spell(best)} or {_spell(rival)}; "
                    + _CHOOSE
                )
    return best


def is_adapter_tensor(name: str) -> bool:
    """Whether a full checkpoint's name belongs to a PEFT adapter and not to the base model."""
    return _ADAPTER_NAME.search(f".{name}") is not None


def _fit(pair: tuple[Naming, Naming]) -> tuple[int, int]:
    """How many names agree, and then how many of them the prefixes account for."""
    shared = pair[0].stored.keys() & pair[1].stored.keys()
    return len(shared), len(shared - pair[0].unprefixed - pair[1].unprefixed)


def _pairing(pair: tuple[Naming, Naming]) -> set[tuple[str, str]]:
    old, new = pair[0].stored, pair[1].stored
    return {(old[name], new[name]) for name in old.keys() & new.keys()}


def _spell(pair: tuple[Naming, Naming]) -> str:
    return f"'{pair[0].prefix}*' against '{pair[1].prefix}*'"


def _select(names: Collection[str], prefix: str | None, side: str) -> Naming:
    naming = _respell(Naming({name: name for name in names}), clean_name)
    start = clean_name((prefix or "").strip("."))
    if not start:
        return naming
    start += "."
    inside = {n.removeprefix(start): s for n, s in naming.stored.items() if n.startswith(start)}
    if not inside:
        raise InputError(f"{side} has no tensor under {prefix!r}; it has names like {min(names)!r}")
    return Naming(inside, start)


def _respell(naming: Naming, spell: Callable[[str], str]) -> Naming:
    """Rename every tensor, except those that would end up sharing a name."""
    spelled = {name: spell(name) for name in naming.stored}
    uses = Counter(spelled.values())
    renamed = {(new if uses[new] == 1 else old): naming.stored[old] for old, new in spelled.items()}
    return Naming(renamed, naming.prefix) if len(renamed) == len(spelled) else naming


def _as_peft_saves(naming: Naming) -> Naming:
    """Drop what PEFT adds to the names in a live model: the adapter's name and ``base_layer``."""
    adapters = {found[1] for name in naming.stored if (found := _ADAPTER_NAME.search(f".{name}"))}
    if not adapters and not any("base_model." in name for name in naming.stored):
        return naming
    adapter = re.escape(adapters.pop() if len(adapters) == 1 else "default")
    added = re.compile(
        rf"(?<=\.lora_magnitude_vector)\.{adapter}\.weight$"
        rf"|\.(?:base_layer|modules_to_save\.{adapter})(?=\.)"
        rf"|\.{adapter}(?=(?:\.weight|\.bias)?$)"
    )
    return _respell(naming, lambda name: added.sub("", name))


def _without_each(naming: Naming, prefixes: Iterable[str]) -> Iterator[Naming]:
    """The names without each prefix in turn, unless two tensors would then share a name."""
    for prefix in sorted(prefixes):
        stored = {name.removeprefix(prefix): stored for name, stored in naming.stored.items()}
        if len(stored) == len(naming.stored):
            unprefixed = frozenset(name for name in naming.stored if not name.startswith(prefix))
            yield Naming(stored, naming.prefix + prefix, unprefixed)


def _prefixes(name: str) -> list[str]:
    return [name[: dot.end()] for dot in re.finditer(r"\.", name)]


def _unwrapped(naming: Naming) -> list[Naming]:
    """The names as they are, and without each run of wrapper names that some start with."""
    chains = {found[0] for name in naming.stored if (found := _WRAPPER_CHAIN.match(name))}
    prefixes = {prefix for chain in chains for prefix in _prefixes(chain)}
    return [naming, *_without_each(naming, prefixes)]


def _submodules_like(outer: Naming, inner: Naming) -> list[Naming]:
    """``outer`` without each prefix, of any name, under which it holds all of ``inner``."""
    sample = min(inner.stored)
    prefixes = [name.removesuffix(sample) for name in outer.stored if name.endswith(f".{sample}")]
    complete = (p for p in prefixes if all(p + name in outer.stored for name in inner.stored))
    return list(_without_each(outer, complete))
