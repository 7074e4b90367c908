"""``watch`` under Fabric, Accelerate and DDP, and the examples of its docs page.

Accelerate and process groups are global to a process, so those cases run in children.
"""

import os
import re
import subprocess
import sys
from contextlib import nullcontext

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.fabric.plugins import MixedPrecision
from torch.nn.parallel import DistributedDataParallel

import lightning_nndebug as nnd
from tests.integrations.test_watch import (
    Unwatched,
    batches,
    loss_of,
    make,
    norm_of,
    state,
    steps_of,
    train,
)
from tests.support import ROOT, assert_identical, loader, mlp, rules, scalars, suite_in_full

PAGE = (ROOT / "docs" / "plain-loops.md").read_text()
*EXAMPLES, ACCELERATE_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def run_example(source, data):
    model, optimizer = make(net=mlp(False, 0))
    columns = map(torch.cat, zip(*data, strict=True))
    names = {"model": model, "optimizer": optimizer, "loader": loader(*columns)}
    names.update(torch=torch, F=F, nnd=nnd)
    exec(source, names)
    return state(model, optimizer), names["watcher"]


def in_children(function, count=1):
    code = f"from {__name__} import {function.__name__} as run; run()"
    children = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env={**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
            | ({"CHILD": str(rank)} if count > 1 else {}),
        )
        for rank in range(count)
    ]
    try:
        assert [child.wait(timeout=200) for child in children] == [0] * count
    finally:
        for child in children:
            child.kill()


@pytest.mark.parametrize("source", EXAMPLES, ids=["plain", "float16", "fabric"])
def test_the_examples_are_silent_when_healthy_and_skip_a_nan(source):
    assert rules(run_example(source, batches(40))[1]) == []

    final, watcher = run_example(source, batches(40, spoil=[30]))

    assert rules(watcher) == ["non-finite"]
    assert all(weight.isfinite().all() for weight in final[0].values())


@pytest.mark.parametrize("fused", [False, True])
def test_fabrics_scaler_is_found_and_its_wrappers_leave_no_trace_in_names(fused):
    def run(data, watched):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        fabric = L.Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", scaler))
        model, optimizer = fabric.setup(*make(net=mlp(dropout=0), fused=fused))
        watcher = (
            nnd.watch(model, optimizer, step=loss_of, callbacks=suite_in_full())
            if watched
            else Unwatched
        )
        norms = []
        for batch in watcher.batches(data):
            fabric.backward(watcher.loss(loss_of(model, batch)))
            norms.append(norm_of(model) / scaler.get_scale())
            optimizer.step()
            optimizer.zero_grad()
        return state(model, optimizer, scaler), norms, watcher

    data = batches(16, spoil=[12])
    found, norms, watcher = run(data, True)
    summary = watcher.close()

    assert_identical(found, run(data[:12] + data[13:], False)[0])
    assert steps_of(watcher)[0].outcome == "overflow"
    assert steps_of(watcher)[-1].norm == pytest.approx(norms[-1], rel=1e-5)
    assert "cannot-overfit" in summary.checked
    assert "nndebug_grad_norm/0.weight" in scalars(".")


def accelerate_cases():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    data = batches(101, spoil=[81], factor=-1e4)
    found, watcher = run_example(ACCELERATE_EXAMPLE, data)
    expected = make(net=mlp(False, 0))
    norms = train(*expected, data[:80] + data[82:], every=2, clip=1.0)
    assert_identical(found, state(*expected))
    applied = [step.norm for step in steps_of(watcher) if step.outcome == "applied"]
    assert applied == pytest.approx(norms, rel=1e-5)
    assert [step.step for step in steps_of(watcher) if step.outcome == "spike"] == [40]

    def mixed(data, watched):
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        # Accelerate makes a scaler only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu")
        model, optimizer = accelerator.prepare(*make(net=mlp(dropout=0)))
        watcher = nnd.watch(model, optimizer, step=loss_of) if watched else Unwatched
        for batch in watcher.batches(data):
            accelerator.backward(watcher.loss(loss_of(model, batch)))
            optimizer.step()
            optimizer.zero_grad()
        return state(model, optimizer, accelerator.scaler), watcher

    data = batches(12, spoil=[5])
    found, watcher = mixed(data, True)
    assert "batch-mixing" in watcher.close().checked
    assert rules(watcher) == ["non-finite"]
    assert_identical(found, mixed(data[:5] + data[6:], False)[0])


@pytest.mark.slow
def test_accelerate_discards_a_spiked_window_and_its_scaler_is_found():
    in_children(accelerate_cases)


def ddp_cases():
    rank = int(os.environ["CHILD"])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)

    def run(data, watched):
        model, optimizer = make(net=mlp(False, 0))
        wrapped = DistributedDataParallel(model)
        watcher = nnd.watch(wrapped, optimizer, step=loss_of) if watched else Unwatched
        for index, batch in enumerate(watcher.batches(data[rank::2])):
            with nullcontext() if index % 2 else wrapped.no_sync():
                (watcher.loss(loss_of(wrapped, batch)) / 2).backward()
            if index % 2:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return state(model, optimizer), watcher

    data = batches(60, spoil=[49])
    clean = data[:48] + data[52:]
    found, watcher = run(data, True)
    watcher.close()
    assert_identical(found, run(clean, False)[0])
    norms = train(*make(net=mlp(False, 0)), clean, every=4, clip=0.1)
    applied = [step.norm for step in steps_of(watcher) if step.outcome == "applied"]
    assert applied == pytest.approx(norms, rel=1e-5)
    assert rules(watcher) == ["non-finite"]
    assert watcher.findings[0].evidence["ranks"] == [1]
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_measure_the_averaged_gradient_and_skip_together(tmp_path):
    in_children(ddp_cases, count=2)

    assert len(list(tmp_path.rglob("events.out.*"))) == 1
    assert scalars(".")["nndebug/grad_norm_count"] == [(14, 15)]
    assert "nndebug_grad_norm/0.weight" in scalars(".")
