"""Our state in a checkpoint's folder, and which of the model's tensors that folder holds."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightning_nndebug.backends.batch import digest
from lightning_nndebug.core.fit import Fit
from lightning_nndebug.names import clean_name
from lightning_nndebug.storage import json_text
from lightning_nndebug.storage.drafts import write_whole

_STATE_FILE = "nndebug.json"


def write_state(folder: Path, state: Mapping[str, Any]) -> None:
    """Not among the Trainer's own state, from which it would build our callback anew."""
    text = json_text.dumps(state)
    write_whole(folder / _STATE_FILE, lambda path: path.write_bytes(text), folder)


def read_state(folder: Path) -> dict[str, Any]:
    """Empty if the fit that wrote the checkpoint was not watched.

    Raises:
        ValueError: If the file is damaged.
    """
    try:
        state = json_text.loads((folder / _STATE_FILE).read_bytes())
    except FileNotFoundError:
        return {}
    if not isinstance(state, dict) or "version" not in state:
        raise ValueError("it has no version")
    return state


def stored_tensors(folder: Path, fit: Fit) -> dict[str, Tensor] | None:
    """The model's tensors that are in the checkpoint, or None if that cannot be told."""
    if any(map(fit.backend.is_sharded, fit.parameters.values())):
        return None
    named = *fit.model.named_parameters(remove_duplicate=False), *fit.model.named_buffers()
    own = {clean_name(name): t.detach() for name, t in named if type(t.data) is Tensor}
    # An upload may be moving the files.
    with suppress(OSError, SafetensorError), ExitStack() as stack:
        held = []
        for path in folder.rglob("*.safetensors"):
            file = stack.enter_context(safe_open(path, "pt"))
            keys = file.keys()
            held += [(clean_name(key), file.get_slice(key)) for key in keys]
        return _matched(held, own)
    return None


def _matched(held: list[tuple[str, Any]], own: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """By name or else by values, since PEFT stores under other names.

    None if the files hold anything more: transformers may have split or joined what it saved.
    """
    unnamed: dict[tuple[int, ...], list[str]] = {}
    for name in own.keys() - {key for key, _ in held}:
        unnamed.setdefault(tuple(own[name].shape), []).append(name)
    # Hashed, since a large model has hundreds of adapters of one shape.
    with_shape = cache(lambda shape: _by_first_row(unnamed.get(shape, []), own))
    found: dict[str, Tensor] = {}
    for key, stored in held:
        names = [key] if key in own else with_shape(tuple(stored.get_shape()))[_first_row(stored)]
        if not names:
            return None
        found |= {name: own[name] for name in names}
    return found or None


def _by_first_row(names: list[str], own: dict[str, Tensor]) -> defaultdict[int, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[_first_row(own[name])].append(name)
    return found


def _first_row(source: Any) -> int:
    """Its hash, for a tensor or for one in a file, of which no more than that is read."""
    shape = source.shape if isinstance(source, Tensor) else source.get_shape()
    return digest((source[:1] if len(shape) > 1 else source[...]).to("cpu", torch.float32))
