"""Emulates on a CPU what Apple's MPS refuses: float64, and operators that it has no kernel for.

A tensor counts as on the device unless it came from ``.cpu()``, ``.to("cpu")``, a factory such as
``torch.zeros``, or only from such tensors. So build the model and the data before entering.
Limits inside a kernel, as on types, are not emulated.
"""

import re
import traceback
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.resources import files
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

# torch chooses these only because the tensors are really on a CPU.
_CHOSEN_FOR_A_CPU = re.compile("for_cpu|mkldnn|slow_conv|_transformer_encoder|_native_multi_head")


@cache
def operators_without_a_kernel():
    """By torch's own table: those with a kernel for the CPU, and none that MPS could use."""
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    keys, delegates = {}, {}
    for entry in re.sub("#.*", "", table).split("\n- func: ")[1:]:
        name = entry.partition("(")[0]
        lines = re.findall(r"^    ([\w, ]+):", entry.partition("  dispatch:")[2], re.MULTILINE)
        keys[name] = {key.strip() for line in lines for key in line.split(",")}
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            delegates[name] = delegate[1]
    for name, delegate in delegates.items():
        keys[name] |= keys[delegate]
    return {
        name
        for name, found in keys.items()
        if "CPU" in found and not any(key == "MPS" or "Composite" in key for key in found)
        if not _CHOSEN_FOR_A_CPU.search(name)
    }


class _Refusing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.on_host, self.refused = WeakIdKeyDictionary(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        made = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
        name = op.name().removeprefix("aten::")
        if name == "lift_fresh" or all(tensor in self.on_host for tensor in given):
            self.on_host.update(dict.fromkeys(made, True))
        elif name in operators_without_a_kernel():
            self._refuse(NotImplementedError, f"{name} has no MPS kernel")
        elif any(tensor.dtype in (torch.float64, torch.complex128) for tensor in made):
            self._refuse(TypeError, f"{name} gives float64, which MPS lacks")
        return result

    def _refuse(self, kind, reason):
        callers = [f for f in traceback.extract_stack()[:-2] if "site-packages" not in f.filename]
        self.refused.append(f"{reason}, at {callers[-1].filename}:{callers[-1].lineno}")
        raise kind(self.refused[-1])

    def to_host(self, tensor):
        copy = tensor.clone()
        self.on_host[copy] = True
        return copy


@contextmanager
def like_mps():
    """Gives the list of refusals, since the code under test may catch their errors."""
    mode, to = _Refusing(), Tensor.to

    def move(tensor, *args, **kwargs):
        leaves = "cpu" in [value for value in (*args, *kwargs.values()) if isinstance(value, str)]
        return to(mode.to_host(tensor) if leaves else tensor, *args, **kwargs)

    with (
        patch.object(Tensor, "cpu", lambda tensor: mode.to_host(tensor)),
        patch.object(Tensor, "to", move),
        # Our own operations hide from every dispatch mode, but not from a device.
        patch("lightning_nndebug.backends.private._disable_current_modes", nullcontext),
        mode,
    ):
        yield mode.refused
