import subprocess
import sys
from contextlib import ExitStack

import pytest

from lightning_nndebug.recording.patches import SharedPatch
from tests.support import ROOT


@pytest.mark.parametrize("own", [{}, {"value": "own"}])
def test_a_patch_stays_until_its_last_user_leaves_in_any_order(own):
    owner = type("Owner", (type("Base", (), {"value": "inherited"}),), own)
    before, patch = dict(vars(owner)), SharedPatch("patched")

    with ExitStack() as first, ExitStack() as second:
        first.enter_context(patch.held("first", owner, "value"))
        second.enter_context(patch.held("second", owner, "value"))
        first.close()
        assert (owner.value, patch.users) == ("patched", ["second"])

    assert dict(vars(owner)) == before


@pytest.mark.slow
def test_a_private_name_that_torch_lacks_costs_only_its_feature():
    code = """
import torch
del torch._C._autograd._get_sequence_nr
import lightning_nndebug as nnd
from tests.support import Classifier, loader
print(nnd.OverfitBatchSanity().run(Classifier(), loader()).headline)
"""

    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "not checked" in done.stdout
    assert "lacks torch._C:_autograd._get_sequence_nr" in done.stdout
