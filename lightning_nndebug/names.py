"""Dotted module and parameter names as the user wrote them, and as a message lists them."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

# Added by torch.compile, FSDP, activation checkpointing and Lightning's own wrappers.
_WRAPPERS = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
)


def clean_name(name: str) -> str:
    """Remove the components that wrappers put into a name, at any depth."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def joined(path: str, name: str) -> str:
    """The name of a module's member. The model itself has the empty path."""
    return f"{path}.{name}".lstrip(".")


def owner(name: str) -> str:
    """The path of the module that holds a parameter: ``""`` for the root module."""
    return name.rpartition(".")[0]


def common_prefix(names: Iterable[str]) -> str | None:
    """The longest run of whole components that all names start with, or ``None``."""
    columns = zip(*(name.split(".") for name in names), strict=False)
    shared = takewhile(lambda column: len(set(column)) == 1, columns)
    return ".".join(column[0] for column in shared) or None


def is_within(name: str, prefix: str) -> bool:
    """Whether ``name`` is ``prefix`` or lies under it. The root, ``""``, holds everything."""
    return not prefix or name == prefix or name.startswith(prefix + ".")


def layer_of(site: str) -> str:
    """The module behind a call site such as ``block.relu#2``."""
    return site.partition("#")[0]


def spread_evenly(names: list[str], most: int) -> list[str]:
    """At most ``most`` of the names, evenly spaced, with the first and the last."""
    if len(names) <= most:
        return names
    return [names[round(i * (len(names) - 1) / max(most - 1, 1))] for i in range(most)]


def optimizer_prefix(index: int) -> str:
    """The group under which an optimizer's headline scalars are logged."""
    return f"nndebug_optimizer{index}" if index else "nndebug"


def place(parameters: Sequence[str]) -> str | None:
    """The smallest module that holds all these parameters, or else the first one's."""
    if len(parameters) == 1:
        return parameters[0]
    return common_prefix(map(owner, parameters)) or owner(parameters[0]) or parameters[0]


def some(names: Sequence[str], most: int = 3) -> str:
    """``a, b, c and 37 more``."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
