"""Changes the type of a copy's weights, as far as they have another."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.values import holds_codes


def is_quantized_layer(module: nn.Module) -> bool:
    """torch's own keep their codes where no parameter or buffer shows them."""
    package = type(module).__module__
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    is_torchs = package.startswith("torch.ao.nn.") and ".quantized." in package
    return is_torchs or any(not is_lazy(tensor) and holds_codes(tensor) for tensor in own)


def convert_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Like ``model.double()``, which would also convert codes that lie in a float tensor."""
    for module in model.modules():
        if not is_quantized_layer(module):
            module._apply(lambda t: t.to(dtype) if t.is_floating_point() else t, recurse=False)
