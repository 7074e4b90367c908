"""Dotted module and parameter names, as the user wrote them."""

from collections.abc import Iterable
from itertools import takewhile

# Added by torch.compile, FSDP, activation checkpointing and Lightning's own wrappers.
_WRAPPERS = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
)


def clean_name(name: str) -> str:
    """Remove the components that wrappers put into a name, at any depth."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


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
