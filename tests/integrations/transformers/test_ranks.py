"""transformers' Trainer in two processes, under torchrun."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]


def with_checkout():
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def torchrun(*command, folder=None, processes=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        *address,
    ]
    options = {"capture_output": True, "text": True, "timeout": 280, "env": with_checkout()}
    return subprocess.run([*launcher, *command], cwd=folder, check=False, **options)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = torchrun("-m", "tests.integrations.transformers.ranks", folder=folder)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("fit", ["healthy", "resumed"])
def test_a_lora_fit_is_bit_identical_and_silent(ranks, fit):
    for rank in ranks:
        assert rank[fit]["state"] == rank["unwatched"]
        assert rank[fit]["alarms"] == []
    assert {"lost-state", "rank-divergence"} <= set(ranks[0][fit]["checked"])


def test_the_norm_is_that_of_the_averaged_gradients(ranks):
    ours, theirs = ranks[0]["norms"]

    assert len(ours) == 6 and ours == pytest.approx(theirs, 1e-5)


def test_both_ranks_skip_a_nan_of_one(ranks):
    first, second = (rank["weights"] for rank in ranks)

    assert first == second
    assert first[1] == first[2] != first[3]
    ((rule, step, message),) = ranks[0]["nan"]["alarms"]
    assert (rule, step) == ("non-finite", 2) and "rank 1" in message


def test_deepspeed_is_followed(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    done = torchrun("-m", "tests.integrations.transformers.with_deepspeed", processes=1)

    assert done.returncode == 0, done.stderr
