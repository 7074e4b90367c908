import argparse
import json
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_nndebug.cli import main
from lightning_nndebug.errors import InputError
from lightning_nndebug.tools.diff import diff

WEIGHTS = {"a.weight": torch.arange(600.0), "b.weight": torch.ones(2, 3)}


@pytest.fixture(autouse=True)
def _in_folder_with_good_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(WEIGHTS, "good")


def write_shards(folder, save=save_file, suffix="safetensors"):
    folder.mkdir()
    shard_of = {name: f"model-{i}-of-2.{suffix}" for i, name in enumerate(WEIGHTS, 1)}
    for name, shard in shard_of.items():
        save({name: WEIGHTS[name]}, folder / shard)
    index = folder / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": shard_of}))
    return index


def error_line(capsys, *arguments):
    assert main(["diff", *map(str, arguments)]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    (line,) = printed.err.splitlines()
    return line


class Options:
    pass


class HalfFrozen(L.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters()
        self.model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))

    def training_step(self, batch):
        return self.model(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def test_a_lightning_checkpoint_against_the_initial_safetensors(capsys):
    module = HalfFrozen({"data": Path("data"), "more": argparse.Namespace(width=3)})
    save_file(module.model.state_dict(), "start.safetensors")
    trainer = L.Trainer(max_steps=1, accelerator="cpu", barebones=True)
    trainer.fit(module, DataLoader(torch.ones(2, 3)))
    trainer.save_checkpoint("last.ckpt")
    capsys.readouterr()

    assert main(["diff", "start.safetensors", "last.ckpt", "--json"]) == 1

    result = json.loads(capsys.readouterr().out)
    assert (result["changed"], result["compared"], result["added"]) == (2, 4, [])
    assert [(row["name"], row["changed"]) for row in result["layers"]] == [("0", 0), ("1", 2)]
    # Adam's first step moves every weight by the learning rate.
    assert result["largest_change"] == pytest.approx(0.1, rel=1e-3)
    assert diff("last.ckpt", module).same


@pytest.mark.parametrize(("save", "suffix"), [(save_file, "safetensors"), (torch.save, "bin")])
def test_a_sharded_folder_against_one_file(tmp_path, save, suffix):
    index = write_shards(tmp_path / "shards", save, suffix)
    torch.save({"state": torch.ones(1)}, "shards/optimizer.pt")

    assert diff("shards", "good").same
    assert diff("good", index).same


def test_weights_are_told_from_optimizer_state():
    torch.save({"optimizer": {"state": {0: torch.ones(9)}}, "model": WEIGHTS, "epoch": 3}, "saved")

    assert diff("saved", "good").same


def test_the_older_format_is_read_wherever_torch_loads_it_safely():
    saved = {"optimizer": {"state": {0: torch.ones(9)}}, "model": WEIGHTS, "epoch": 3}
    torch.save(saved, "saved", _use_new_zipfile_serialization=False)

    try:
        torch.load("saved", weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(InputError, match="not in torch's zip format"):
            diff("saved", "good")
    else:
        assert diff("saved", "good").same


def test_the_report_keeps_each_kind_of_difference_apart(capsys):
    one = torch.ones(2)
    before = {"h.2.a.w": one, "h.2.b.w": one, "h.10.w": one, "gone": one, "wide": one, "half": one}
    after = before | {"h.2.a.w": one * 3, "h.10.w": torch.tensor([1.5, math.nan])}
    after |= {"new\x1b[2J\n": one, "wide": torch.ones(1, 2), "half": one.half()}
    del after["gone"]
    for file, tensors in ("before", before), ("after", after):
        torch.save({name: tensor.clone() for name, tensor in tensors.items()}, file)

    assert main(["diff", "before", "after"]) == 1

    assert capsys.readouterr().out == (
        "2/4 tensors changed\n"
        "Largest change: 2 in h.2.a.w\n\n"
        "Layer  Changed  Largest change\n"
        "h.2        1/2               2\n"
        "h.10       1/1             0.5\n"
        "half       0/1               0\n\n"
        "Non-finite (1):\n  h.10.w  NaN or Inf elements: 0 -> 1\n\n"
        "Added (1):\n  new\\x1b[2J\\n  float32 (2,)\n\n"
        "Missing (1):\n  gone  float32 (2,)\n\n"
        "Reshaped (1):\n  wide  (2,) -> (1, 2)\n\n"
        "Retyped (1):\n  half  float32 -> float16\n"
    )
    assert diff(before, after).layers(depth=1)[0] == ("h", 2, 3, 2.0)


@pytest.mark.parametrize(
    ("edit", "statuses"),
    [
        pytest.param({}, [0, 1], id="same"),
        pytest.param({"b.weight": torch.zeros(2, 3)}, [1, 0], id="trained"),
        pytest.param({"b.weight": torch.full((2, 3), math.nan)}, [1, 1], id="diverged"),
        pytest.param({"c.weight": torch.ones(1)}, [1, 1], id="only-added"),
    ],
)
def test_exit_status(edit, statuses):
    save_file(WEIGHTS | edit, "after")

    command = ["diff", "good", "after"]
    assert [main(command), main([*command, "--expect", "changed"])] == statuses


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("length", [12, 100, 1500, -1])
def test_a_truncated_file_is_a_one_line_error(capsys, save, length):
    save(WEIGHTS, "cut")
    Path("cut").write_bytes(Path("cut").read_bytes()[:length])

    assert "cut: truncated" in error_line(capsys, "good", "cut")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.pt", b"", "the file is empty"),
        ("page.safetensors", b"<!DOCTYPE html>", "neither a safetensors file nor"),
        ("lfs.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("config.json", b'{"layers": 2}', "no 'weight_map'"),
        ("cut.json", b'{"weight_map": {', "not JSON"),
        ("up.json", b'{"weight_map": {"a": "../good"}}', "not the name of a file in its folder"),
        ("stale.json", b'{"weight_map": {"c": "good"}}', "places 'c' in good"),
        ("none.json", b'{"weight_map": {}}', "holds no tensors"),
    ],
)
def test_a_foreign_file_is_a_one_line_error(capsys, name, content, message):
    Path(name).write_bytes(content)

    line = error_line(capsys, name, "good")

    assert name in line
    assert message in line


@pytest.mark.parametrize(("dtype", "n_bytes"), [("F4", 2), ("F6_E2M3", 3)])
def test_a_type_narrower_than_a_byte_is_refused(capsys, dtype, n_bytes):
    if dtype == "F4" and not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this torch has no float4")
    entry = {"dtype": dtype, "shape": [4], "data_offsets": [0, n_bytes]}
    header = json.dumps({"w": entry}).encode()
    Path("narrow").write_bytes(len(header).to_bytes(8, "little") + header + bytes(n_bytes))

    assert "narrow: cannot compare" in error_line(capsys, "narrow", "narrow")


def test_missing_files_and_bad_arguments_are_one_line_errors(tmp_path, capsys):
    index = write_shards(tmp_path / "shards")
    os.remove("shards/model-2-of-2.safetensors")
    assert "model-2-of-2.safetensors: No such file" in error_line(capsys, "good", "shards")
    index.unlink()
    assert "holds shards, but not" in error_line(capsys, "good", "shards")
    assert "holds no safetensors file" in error_line(capsys, "good", ".")
    torch.save(WEIGHTS, "1.ckpt")
    torch.save(WEIGHTS, "2.ckpt")
    assert "holds 2 checkpoints" in error_line(capsys, "good", ".")
    assert "No such file" in error_line(capsys, "good", "two\nlines")
    assert "required: AFTER" in error_line(capsys, "good")
    assert "depth must be" in error_line(capsys, "good", "good", "--depth", 0)


def test_code_in_a_checkpoint_is_not_run(capsys):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": WEIGHTS, "extra": MakesFolder()}, "code.ckpt")

    assert "mkdir that torch.load(weights_only=True)" in error_line(capsys, "good", "code.ckpt")
    assert not Path("ran").exists()


def test_a_class_that_is_refused_by_name_can_be_allowed():
    torch.save({"state_dict": WEIGHTS, "hyper_parameters": Options()}, "last.ckpt")

    with pytest.raises(InputError, match=r"holds \S+\.Options that"):
        diff("last.ckpt", "good")
    with torch.serialization.safe_globals([Options]):
        assert diff("last.ckpt", "good").same


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.Linear(2, 2, device="meta"), "no values yet"),
        (nn.LazyLinear(2), "no values yet"),
        (nn.ReLU(), "holds no tensors"),
        (3.5, "expected named tensors"),
    ],
)
def test_objects_without_named_values_are_refused(source, message):
    with pytest.raises(InputError, match=f"AFTER: .*{message}"):
        diff("good", source)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"torch", "lightning"}),
        (["diff", "--help"], {"torch", "lightning"}),
        (["diff", "good", "good"], {"lightning"}),
    ],
)
def test_help_needs_no_torch_and_a_diff_no_lightning(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "lightning_nndebug", *arguments]

    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "lightning_nndebug.cli" in imported
    assert not imported & unwanted


# The kernel keeps no peak of anonymous memory, so a thread samples it.
PEAK_GROWTH = """
import re, time
from concurrent.futures import ThreadPoolExecutor
from lightning_nndebug.tools.diff import diff
def held(): return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
start = peak = held()
result = ThreadPoolExecutor().submit(diff, "big.pt", "big.safetensors")
while not result.done():
    peak = max(peak, held())
    time.sleep(0.001)
assert result.result().same
print((peak - start) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_does_not_grow_with_the_files():
    tensors = {str(i): torch.full((1 << 18,), float(i)) for i in range(96)}
    tensors["large"] = torch.ones(96, 1 << 18)
    torch.save(tensors | {"large": tensors["large"].T.contiguous().T}, "big.pt")
    save_file(tensors, "big.safetensors")

    megabytes = int(subprocess.check_output([sys.executable, "-c", PEAK_GROWTH]))

    os.remove("big.pt")
    os.remove("big.safetensors")
    assert megabytes < 48  # Of 384 in the two files.
