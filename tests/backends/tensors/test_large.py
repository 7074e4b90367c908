"""No probe makes a second copy of a large tensor, in any type."""

import pytest
import torch
import xxhash
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_nndebug.backends.batch import digest, thin
from lightning_nndebug.backends.norms import norms_of
from tests.backends.tensors.watching import Model, watched
from tests.support import blobs, loader

ROWS = 2**21


class Allocations(TorchDispatchMode):
    """The most elements in a new tensor, or in one that a kernel converts before it reduces."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = [t for t in tree_leaves(args) if isinstance(t, Tensor)]
        known = {t.untyped_storage().data_ptr() for t in given}
        for made in (t for t in tree_leaves(result) if isinstance(t, Tensor)):
            if made.untyped_storage().data_ptr() not in known:
                converted = [t.numel() for t in given if t.dtype != made.dtype and made.ndim < 2]
                self.largest = max(self.largest, made.numel(), *converted)
        return result


class Table(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return x + self.weight[:16].float()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_weight_is_never_copied(dtype):
    x, y = blobs()
    table = Table(torch.zeros(8, ROWS, dtype=dtype).T)
    table.weight[-1] = -torch.inf
    model = Model(nn.Sequential(table, nn.Linear(8, 3)))

    with Allocations() as seen:
        _, alarms = watched(model, loader(x, y))

    assert alarms == []
    assert seen.largest <= table.weight.numel() / 4


def test_a_strided_tensor_is_sampled_hashed_and_summed_in_pieces():
    whole = torch.arange(16 * ROWS // 2).remainder(251).bfloat16().view(-1, 16)[:, 1:]
    flat = whole.flatten()

    with Allocations() as seen:
        sample, hashed, (norm,) = thin(whole, 100), digest(whole), norms_of([whole])

    assert seen.largest <= whole.numel() / 3
    assert sample.equal(thin(flat, 100))
    assert hashed == xxhash.xxh3_64_intdigest(flat.view(torch.uint8).numpy())
    assert norm == pytest.approx(flat.double().norm().item(), rel=1e-4)
