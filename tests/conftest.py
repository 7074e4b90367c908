import os
import re

import pytest
import torch

from lightning_nndebug.output.report import plots

# Child processes inherit both.
os.environ["NNDEBUG_RAISE_INTERNAL_ERRORS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("NNDEBUG", None)
torch.set_num_threads(1)

# One that replicates and one that shards. The others are left to `make test-all`.
QUICK_ENGINES = ("ddp", "fsdp2")
# The tests that really draw. The others get blank pictures.
DRAWING = re.compile(
    r"tests/output/(?!test_(loggers|trackers|console))|test_(demo|sweep|examine_docs|stored_formats)\.py|test_lifecycle\.py.*together"
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spare_drawing(patch):
    """Blank pictures in the report and in TensorBoard. Drawing takes longer than most fits here."""
    for name in ("lines_svg", "heat_map_svg"):
        patch.setattr(plots, name, lambda *args, **options: "")
    for name in ("depth_png", "heat_map_png"):
        patch.setattr(plots, name, lambda grid, measure: b"")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Unlike a fixture, this also covers the fits of a module's own fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        if not DRAWING.search(item.nodeid):
            spare_drawing(patch)
        return (yield)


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
