"""A model's buffers by the user's own names."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nndebug.backends.private import own_buffers
from lightning_nndebug.names import clean_name, joined


def named_buffers(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Those that have values. Unlike torch's method, it lists a shared one under each name."""
    for path, module in modules.items():
        for key, buffer in own_buffers(module).items():
            if buffer is not None and not is_lazy(buffer):
                yield joined(path, key), buffer


def set_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Put copies of these values in place of the buffers that they name."""
    for path, module in model.named_modules():
        table = own_buffers(module)
        for key in dict(table.items()):
            value = values.get(clean_name(joined(path, key)))
            if value is not None:
                table[key] = value.clone()
