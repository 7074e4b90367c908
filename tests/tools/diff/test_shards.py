"""``diff`` reads what torch reads, and refuses where it would see only part of the weights."""

import warnings
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from lightning_nndebug.errors import InputError
from lightning_nndebug.tools.diff import diff

SCORE = {"callbacks": {"ModelCheckpoint": {"kth_value": torch.tensor(0.5)}}}


def save(content, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)


def save_sharded(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That there is no process group.
        dcp.save({"weight": torch.ones(3)}, checkpoint_id=folder)


@pytest.mark.parametrize("name", ["", "meta.pt", "__0_0.distcp", ".metadata"])
def test_a_distributed_checkpoint_and_each_of_its_files_is_refused(name):
    save_sharded("last.ckpt")
    save({"pytorch-lightning_version": "2.5.2", **SCORE}, "last.ckpt/meta.pt")

    with pytest.raises(InputError, match="consolidate_checkpoint"):
        diff(Path("last.ckpt", name), Path("last.ckpt", name))


def test_shards_in_a_subfolder_are_refused_unless_the_whole_model_lies_beside_them():
    save_sharded("run/pytorch_model_fsdp_0")
    save(SCORE, "run/extra.pt")

    with pytest.raises(InputError, match="dcp_to_torch"):
        diff("run", "run")
    save({"weight": torch.ones(3)}, "run/pytorch_model.bin")
    assert diff("run", {"weight": torch.ones(3)}).same


@pytest.mark.parametrize(
    ("file", "content", "opened", "message"),
    [
        ("checkpoint/mp_rank_00_model_states.pt", SCORE, "", "zero_to_fp32"),
        ("model_world_size_2_rank_0.pt", SCORE, "", "a file for each rank"),
        ("stage.pt", {"module": None, "ds_version": "0.16", **SCORE}, "stage.pt", "zero_to_fp32"),
        ("zero3.pt", {"module": {"a.weight": torch.ones(0), **SCORE}}, "zero3.pt", "is empty"),
        ("optimizer.pt", SCORE, "", "no safetensors file"),
        ("rng_state_0.pth", SCORE, "", "no safetensors file"),
    ],
)
def test_bookkeeping_is_not_taken_for_the_weights(file, content, opened, message):
    save(content, Path("run", file))

    with pytest.raises(InputError, match=message):
        diff(Path("run", opened), Path("run", opened))


def test_the_weights_are_found_among_bookkeeping():
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        save(SCORE, f"run/{name}")
    save({"weight": torch.ones(3)}, "run/ranker.pt")

    assert diff("run", {"weight": torch.ones(3)}).same


def test_modules_inside_a_dict_are_compared():
    before, after = ({"net": nn.Linear(2, 2), "step": torch.tensor(1)} for _ in range(2))

    assert [tensor.name for tensor in diff(before, after).changed] == ["net.weight", "net.bias"]


def without_checksums(content, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(content, path)
    finally:
        torch.serialization.set_crc32_options(True)


def compressed(content, path):
    torch.save(content, "plain")
    with zipfile.ZipFile("plain") as plain, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
        for name in plain.namelist():
            out.writestr(name, plain.read(name))


@pytest.mark.parametrize("write", [without_checksums, compressed])
@pytest.mark.parametrize("pack", [lambda t: {"w": t}, lambda t: [t], lambda t: t])
def test_what_torch_loads_is_read(write, pack):
    write(pack(torch.tensor([1.0, 2.0])), "before")
    write(pack(torch.tensor([1.0, 2.5])), "after")

    assert diff("before", "after").largest.largest_change == 0.5
    assert diff("after", torch.load("after", weights_only=True)).same
