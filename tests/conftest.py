import os

import pytest
import torch

# Child processes inherit both.
os.environ["NNDEBUG_RAISE_INTERNAL_ERRORS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("NNDEBUG", None)
torch.set_num_threads(1)

# One that replicates and one that shards. The others are left to `make test-all`.
QUICK_ENGINES = ("ddp", "fsdp2")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # On one worker, since each worker would start a pair of ranks of its own.
        if "on_both_ranks" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("ranks"))
            engine = getattr(item, "callspec", None) and item.callspec.params.get("engine")
            if engine not in (None, *QUICK_ENGINES):
                item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
