"""Step time, memory and pre-flight on one GPU, for GPT-2 small and ResNet-50 in bfloat16.

The arms run one after another: a turn's end would wait for the device, and so hide what a guard's
own wait costs. The arm "fused" is the default suite against a bare fit, both with a fused AdamW.
"""

import argparse
import contextlib
import copy
import gc
import io
import statistics
import tempfile
import time
from itertools import pairwise
from types import MethodType

import lightning as L
import torch

import lightning_nndebug as nnd
from benchmarks.arms import ARMS
from benchmarks.overhead import make_trainer
from benchmarks.turns import WARM_UP_STEPS
from benchmarks.workloads import GPU_WORKLOADS
from scorecard.fitting import quiet_lightning

FUSED = "fused"
DEFAULT_ARMS = ("floor", "default suite", FUSED, "without the guard", "bare again")
MIB = 2**20


class Marks(L.Callback):
    """Has the device note when each step begins, which the host need not wait for."""

    def __init__(self):
        self.events = []

    def on_train_batch_start(self, *args):
        self.events.append(torch.cuda.Event(enable_timing=True))
        self.events[-1].record()


def fused_adamw(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(trained, model.lr, fused=True)


def train(model, batches, callbacks, steps, fused=False):
    """The milliseconds of each step, and the most memory that the fit added."""
    model, marks = copy.deepcopy(model), Marks()
    if fused:
        model.configure_optimizers = MethodType(fused_adamw, model)
    gc.collect()
    torch.manual_seed(0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with (
        quiet_lightning(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        options = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed"}
        trainer = make_trainer([marks, *callbacks], folder, max_steps=steps + 1, **options)
        trainer.fit(model, batches())
    torch.cuda.synchronize()
    for finding in nnd.findings(trainer) if callbacks else ():
        print(f"  {finding.severity} {finding.rule}: {finding.message}")
    times = [start.elapsed_time(end) for start, end in pairwise(marks.events)]
    return times, (torch.cuda.max_memory_allocated() - before) / MIB


def compare(name, arms, steps):
    torch.manual_seed(0)
    model, batches = GPU_WORKLOADS[name]()
    train(model, batches, [], 3)  # The libraries load their kernels once.
    gc.freeze()
    bare, bare_memory = train(model, batches, [], WARM_UP_STEPS + steps)
    step = statistics.mean(bare[WARM_UP_STEPS:])
    print(f"\n| {name}, {step:.1f} ms | Added | Median step | First 100 steps | Peak memory |")
    print("|---|---:|---:|---:|---:|")
    for arm in arms:
        base, base_memory, fused = bare, bare_memory, arm == FUSED
        if fused:
            train(model, batches, [], 3, fused)
            base, base_memory = train(model, batches, [], WARM_UP_STEPS + steps, fused)
        callbacks = ARMS["default suite" if fused else arm]()
        times, memory = train(model, batches, callbacks, WARM_UP_STEPS + steps, fused)
        added = [
            reduce(times[part]) / reduce(base[part]) - 1
            for reduce, part in (
                (sum, slice(WARM_UP_STEPS, None)),
                (statistics.median, slice(WARM_UP_STEPS, None)),
                (sum, slice(WARM_UP_STEPS)),
            )
        ]
        cells = " | ".join(f"{share:.1%}" for share in added)
        print(f"| {arm} | {cells} | {memory - base_memory:+.0f} MiB |", flush=True)
    start = time.perf_counter()
    train(model, batches, [], 0)
    middle = time.perf_counter()
    _, memory = train(model, batches, [nnd.OverfitBatchSanity(on_failure="warn")], 0)
    seconds = time.perf_counter() - middle - (middle - start)
    print(f"Pre-flight: {seconds:.1f} s, {seconds * 1e3 / step:.0f} steps,", end=" ")
    print(f"peak {memory:.0f} MiB against {bare_memory:.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(GPU_WORKLOADS))
    parser.add_argument(
        "--arms", nargs="*", choices=[*ARMS, FUSED], default=DEFAULT_ARMS, metavar="ARM"
    )
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("No CUDA device, so nothing is timed on one.")
        return
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in args.workloads or GPU_WORKLOADS:
        compare(name, args.arms, args.steps)


if __name__ == "__main__":
    main()
