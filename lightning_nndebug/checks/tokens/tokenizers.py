"""Finds the tokenizer that a fit has at hand."""

from typing import Any

from lightning_nndebug.backends.select import is_named
from lightning_nndebug.core.fit import Fit

_OTHER_ROLES = "pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "mask_token_id"


def tokenizers_of(fit: Fit) -> list[Any]:
    """Those that the model, its Trainer or data module, the loader or its data set holds."""
    loader, trainer = fit.loader(), getattr(fit, "trainer", None)
    parts = (getattr(loader, name, None) for name in ("collate_fn", "dataset"))
    holders = fit.model, getattr(trainer, "datamodule", None), *parts, trainer
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return [value for value in values if "tokenizer" in type(value).__name__.lower()]


def _id_of(tokenizer: Any, role: str) -> object:
    """Only transformers' own are asked. A property of the user's is not run."""
    if is_named(tokenizer, "PreTrainedTokenizerBase"):
        return getattr(tokenizer, role, None)
    return getattr(tokenizer, "__dict__", {}).get(role)


def unknown_id(fit: Fit) -> int | None:
    """None unless all tokenizers agree on it, and it has no other meaning within a text."""
    tokenizers = tokenizers_of(fit)
    ids = [_id_of(each, "unk_token_id") for each in tokenizers]
    if not ids or not isinstance(unknown := ids[0], int) or ids.count(unknown) < len(ids):
        return None
    is_shared = any(_id_of(tokenizers[0], role) == unknown for role in _OTHER_ROLES)
    return None if is_shared else unknown
