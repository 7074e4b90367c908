"""Wraps ``load_state_dict`` and ``from_pretrained``, to tell the ledger what they did."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from lightning_nndebug.checks.loading.rules import Loads
from lightning_nndebug.errors import describe, raise_if_asked

if TYPE_CHECKING:
    from lightning_nndebug.checks.loading.ledger import Ledger

_INSTALLED = {"site-packages", "dist-packages"}


def _users_line() -> str:
    """The innermost caller that is no installed package's: libraries load on the user's behalf."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        file = frame.f_code.co_filename
        is_ours = frame.f_globals.get("__name__", "").startswith("lightning_nndebug.")
        if not (is_ours or file.startswith("<") or _INSTALLED.intersection(file.split(os.sep))):
            return f" ({os.path.basename(file)}:{frame.f_lineno})"
    return ""


def _note(work: Callable[..., None], *args: Any) -> None:
    # Not at the top: the import of torch, which brings us here, may be one of the ledger's own.
    from lightning_nndebug.checks.loading.ledger import LEDGER

    if LEDGER.running_fits:
        return
    try:
        work(LEDGER, *args)
    except Exception as error:  # The load itself has worked, and the script must go on.
        raise_if_asked(error)
        LEDGER.failure = f"a load could not be followed ({describe(error)})"


def _note_state_dict(
    ledger: "Ledger", module: nn.Module, checkpoint: Mapping[str, Any], result: Any
) -> None:
    if not checkpoint and dist.is_available() and dist.is_initialized():
        return  # One rank often loads for all.
    missing = set(result.missing_keys)
    named = module.named_parameters(remove_duplicate=False)
    loaded = {id(parameter) for name, parameter in named if name not in missing}
    # Under a wrapper that renames keys, the missing ones go by other names than the parameters.
    if missing and len(result.unexpected_keys) >= len(checkpoint):
        loaded = set()
    call = f"load_state_dict{_users_line()}"
    ledger.note(call, module, loaded, result.unexpected_keys, checkpoint)


def _note_pretrained(ledger: "Ledger", model: nn.Module, info: Mapping[str, Any]) -> None:
    absent = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    named = list(model.named_parameters(remove_duplicate=False))
    # Of a tied weight's names, only one need be listed.
    loaded = {id(p) for _, p in named} - {id(p) for name, p in named if name in absent}
    if loaded or info["unexpected_keys"]:
        ledger.note(f"from_pretrained{_users_line()}", model, loaded, info["unexpected_keys"])


def follow_load_state_dict() -> None:
    load = nn.Module.load_state_dict

    @wraps(load)
    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(self, state_dict, *args, **kwargs)
        _note(_note_state_dict, self, state_dict, result)
        return result

    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign]
    Loads.are_followed = True


def follow_from_pretrained(base: Any) -> None:
    """``base`` is transformers' ``PreTrainedModel``, which fills its weights by itself."""
    load = base.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        is_asked_for = kwargs.pop("output_loading_info", False)
        model, info = load(cls, *args, output_loading_info=True, **kwargs)
        _note(_note_pretrained, model, info)
        return (model, info) if is_asked_for else model

    base.from_pretrained = classmethod(from_pretrained)
