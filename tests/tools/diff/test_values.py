import json
import math
import sys

import pytest
import torch
from safetensors.torch import save_file

from lightning_nndebug.errors import InputError
from lightning_nndebug.tools.diff import diff

NAN, INF = math.nan, math.inf


@pytest.fixture(params=["safetensors", "torch", "memory"])
def compare(request, tmp_path):
    def store(tensor, name):
        if request.param == "memory":
            return {"w": tensor}
        save = save_file if request.param == "safetensors" else torch.save
        save({"w": tensor}, tmp_path / name)
        return tmp_path / name

    return lambda old, new, **options: diff(store(old, "old"), store(new, "new"), **options)


@pytest.mark.parametrize(
    ("dtype", "old", "new", "changed", "largest"),
    [
        (torch.float32, [1, 2], [1.25, 1.5], True, 0.5),
        (torch.float32, 1, 3, True, 2),
        (torch.float32, [], [], False, 0),
        (torch.float32, [0.0], [-0.0], False, 0),
        (torch.float32, [NAN, INF, -INF], [NAN, INF, -INF], False, 0),
        (torch.float32, [NAN, 1], [NAN, 3], True, 2),
        (torch.float32, [NAN, 1], [1, NAN], True, 0),
        (torch.float32, [INF], [-INF], True, 0),
        (torch.float32, [INF], [NAN], True, 0),
        (torch.float32, [-(2.0**127)], [2.0**127], True, 2.0**128),
        (torch.float32, [0], [2.0**-149], True, 2.0**-149),
        (torch.float64, [1], [1 + 2.0**-52], True, 2.0**-52),
        (torch.float64, [-1e308], [1e308], True, sys.float_info.max),
        (torch.float16, [-65504], [65504], True, 131008),
        (torch.float16, [INF, 1], [INF, 1.5], True, 0.5),
        (torch.bfloat16, [1, -2], [1, -2.015625], True, 2.0**-6),
        (torch.float8_e4m3fn, [1, NAN], [-448, NAN], True, 449),
        (torch.float8_e5m2, [1, INF], [1.25, INF], True, 0.25),
        (torch.int64, [2**62], [2**62 + 1], True, 1),
        (torch.int64, [-(2**63)], [2**63 - 1], True, 2**64 - 1),
        (torch.int8, [127], [-128], True, 255),
        (torch.uint8, [1], [0], True, 1),
        (torch.uint16, [65535], [0], True, 65535),
        (torch.uint32, [0], [2**32 - 1], True, 2**32 - 1),
        (torch.uint64, [2**64 - 1], [2**64 - 2], True, 1),
        (torch.bool, [True, False], [False, False], True, 1),
        (torch.bool, [True, False], [True, False], False, 0),
        (torch.complex64, [1 + 1j], [4 + 5j], True, 5),
        (torch.complex64, [complex(NAN, 1)], [complex(NAN, 2)], True, 0),
    ],
)
def test_verdict_and_largest_change_are_exact(compare, dtype, old, new, changed, largest):
    result = compare(torch.tensor(old, dtype=dtype), torch.tensor(new, dtype=dtype), tolerance=0)

    (tensor,) = json.loads(result.to_json(), parse_constant=pytest.fail)["tensors"]
    assert (tensor["changed"], tensor["largest_change"]) == (changed, largest)
    assert result.same is not changed


@pytest.mark.parametrize("flush_denormals", [False, True])
def test_every_finite_float16_is_read_exactly(flush_denormals):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    values = values[values.isfinite()]
    exact = values.double()

    torch.set_flush_denormal(flush_denormals)
    try:
        result = diff({"w": values}, {"w": exact}, tolerance=0)
    finally:
        torch.set_flush_denormal(False)

    assert result.changed == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("position", [0, 65535, 65536, 131_071, 131_072, 200_002])
def test_one_element_is_found_anywhere_in_a_long_tensor(compare, dtype, position):
    old = torch.ones(200_003, dtype=dtype)
    old[[7, 100_000]] = NAN
    new = old.clone()
    new[position] = -2

    (tensor,) = compare(old, new).changed

    assert (tensor.largest_change, tensor.non_finite_before, tensor.non_finite_after) == (3, 2, 2)


def test_tolerance_defaults_to_1e_8(compare):
    zero = torch.zeros(1)

    assert compare(zero, zero + 2e-8).updated
    assert compare(zero, zero + 5e-9).same
    assert "within the tolerance of 1e-08: 1" in str(compare(zero, zero + 5e-9))
    assert compare(zero, zero + 0.5, tolerance=0.5).same


@pytest.mark.parametrize("tolerance", [-1, NAN, INF])
def test_a_tolerance_that_would_decide_every_verdict_is_refused(tolerance):
    with pytest.raises(InputError, match="tolerance"):
        diff({"w": torch.ones(1)}, {"w": torch.ones(1)}, tolerance=tolerance)


def test_a_large_integer_is_not_rounded_to_match_a_float(compare):
    result = compare(torch.tensor([2**53 + 1]), torch.tensor([2.0**53], dtype=torch.float64))

    assert result.largest.largest_change == 1


def test_a_cast_is_not_an_update(compare):
    old = torch.tensor([0.1, 0.2])

    cast, trained = compare(old, old.bfloat16()), compare(old, (old + 0.01).bfloat16())

    assert [t.name for t in cast.retyped] == ["w"]
    assert (cast.same, cast.updated, trained.updated) == (False, False, True)


def test_a_new_nan_is_not_an_update_but_an_old_mask_does_no_harm(compare):
    old = torch.tensor([1, 1, -INF])

    assert not compare(old, torch.tensor([2, NAN, -INF])).updated
    assert compare(old, torch.tensor([2, 1, -INF])).updated


def test_a_quantized_tensor_is_compared_by_the_values_that_it_stands_for(tmp_path):
    old, new = (
        torch.quantize_per_tensor(torch.tensor([1.0, last]), scale, 0, torch.qint8)
        for last, scale in ((2.0, 0.5), (2.25, 0.25))
    )
    torch.save({"w": old}, tmp_path / "old.pt")

    assert diff(tmp_path / "old.pt", {"w": new}).largest.largest_change == 0.25
    assert diff(tmp_path / "old.pt", {"w": torch.tensor([1.0, 2.0])}).same


def test_views_and_other_layouts_are_compared_by_value(tmp_path):
    base = torch.randn(2, 300, 400, generator=torch.Generator().manual_seed(0))
    views = {
        "permuted": base.permute(0, 2, 1),
        "offset": base[1, 5:],
        "stepped": base.view(-1)[3::2],
        "expanded": base[0, :1].expand(300, 400),
        "bfloat16": base[0].bfloat16().T,
        "conjugate": torch.complex(base[0], base[1]).conj(),
        "sparse": torch.eye(3).to_sparse(),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(base[0].clone()),
    }
    dense = {name: t.detach().to_dense().resolve_conj().contiguous() for name, t in views.items()}
    torch.save(views, tmp_path / "views.pt")

    assert diff(views, dense, tolerance=0).same
    assert diff(tmp_path / "views.pt", dense, tolerance=0).same
