"""What does not depend on the step count: import, pre-flight, end of fit, memory, and growth."""

import contextlib
import gc
import io
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import lightning as L
import psutil
import torch
from torch import nn

import lightning_nndebug as nnd
from benchmarks.arms import ARMS
from benchmarks.overhead import as_loader, make_trainer, train
from benchmarks.turns import seconds_per_step
from benchmarks.workloads import WORKLOADS, Timed, labelled
from scorecard.fitting import quiet_lightning

MIB = 2**20


class Stopwatch(L.Callback):
    """Goes first in the list, so that its marks come before our work in each hook."""

    def __init__(self):
        self.starts, self.memory = [], {}

    def on_train_batch_start(self, trainer, *args):
        self.starts.append(time.process_time())
        if trainer.global_step % 10_000 == 9_999:
            self.memory[trainer.global_step + 1] = psutil.Process().memory_info().rss / MIB

    def on_train_end(self, *args):
        self.ending = time.process_time()


def run(build, steps, suite=None, folder=None):
    """One fit. Returns its stopwatch, with the time that the end of the fit took."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, batches = build()
    gc.freeze()  # A full collection takes longer than some of what is measured.
    watch = Stopwatch()
    callbacks = [watch, *([] if suite is None else nnd.default_callbacks(**suite))]
    with (
        quiet_lightning(),
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        make_trainer(callbacks, folder or scratch, max_steps=steps).fit(model, as_loader(batches))
        watch.ending = time.process_time() - watch.ending
    return watch


def peak_tensor_memory(*args):
    """What a device would hold during ``run``, in MiB. The process's size adds imported code."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        run(*args)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))) / MIB


def fresh(*args, function=run):
    """A call in a process of its own, so that first imports count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


class Workload(str):
    def __call__(self):
        return WORKLOADS[self][0]()


class Stack(int):
    """A model with this many small layers."""

    def __call__(self):
        layers = [m for _ in range(self) for m in (nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU())]
        return Timed(nn.Sequential(*layers, nn.Linear(16, 10))), labelled(8, 16)


def hundred_million():
    layers = [m for _ in range(24) for m in (nn.Linear(2048, 2048), nn.LayerNorm(2048), nn.ReLU())]
    return Timed(nn.Sequential(*layers, nn.Linear(2048, 10)), 1e-4), labelled(8, 2048)


def frozen_base():
    base = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(30))).requires_grad_(False)
    for layer in base:
        nn.init.normal_(layer.weight, std=1 / 64)
    return Timed(nn.Sequential(base, nn.Linear(4096, 10))), labelled(8, 4096)


def peak_host_memory(*args):
    """The largest size of the process during ``run``, in MiB."""
    run(*args)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def layer_growth():
    """A ratio of two differences is too noisy unless all four fits take turns."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        arms = {
            (layers, arm): partial(train, *Stack(layers)(), ARMS[arm], folder)
            for layers in (30, 300)
            for arm in ("bare", "suite, every step")
        }
        seconds = seconds_per_step(arms, 200)
    few, many = (seconds[n, "suite, every step"] - seconds[n, "bare"] for n in (30, 300))
    return many / few


def best_of_five(*command):
    def once():
        start = time.perf_counter()
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return time.perf_counter() - start, printed

    return [once() for _ in range(5)]


def main():
    def row(what, result):
        print(f"| {what} | {result} |", flush=True)

    print("| What | Result |\n|---|---|")
    code = (
        "import time, lightning; start = time.perf_counter(); import lightning_nndebug as nnd;"
        "nnd.default_callbacks(); print(time.perf_counter() - start)"
    )
    seconds = min(float(printed) for _, printed in best_of_five(sys.executable, "-c", code))
    row("Import and `default_callbacks()`, after Lightning", f"{seconds * 1e3:.0f} ms")
    seconds, _ = min(best_of_five(sys.executable, "-m", "lightning_nndebug", "--help"))
    row("`nndebug --help`", f"{seconds:.2f} s")

    for name in ("mlp", "resnet", "gpt", "lora"):
        bare, *watched = (
            fresh(Workload(name), 101, suite) for suite in (None, {"preflight": False}, {})
        )
        step = (bare.starts[100] - bare.starts[50]) / 50
        own, without, whole = ((w.starts[100] - w.starts[0]) / step for w in (bare, *watched))
        row(
            f"{name}: added to the first 100 steps; without the pre-flight; end of fit",
            f"{whole - own:.0f} steps; {without - own:.0f} steps; {watched[1].ending:.2f} s",
        )

    bare, watched = (
        fresh(hundred_million, 12, suite, function=peak_tensor_memory)
        for suite in (None, {"preflight": False})
    )
    row(
        "Peak tensor memory for 100M parameters (385 MiB): bare; added",
        f"{bare:.0f} MiB; {watched - bare:.1f} MiB",
    )

    bare, watched = (
        fresh(frozen_base, 12, suite, function=peak_host_memory) for suite in (None, {})
    )
    row(
        "Peak host memory with a frozen base of 500M parameters: bare; with the whole suite",
        f"{bare:.0f} MiB; {watched:.0f} MiB",
    )

    row("Added time for 300 layers over that for 30", f"{fresh(function=layer_growth):.1f} times")

    with tempfile.TemporaryDirectory() as folder:
        long = fresh(Stack(1), 100_000, {}, folder)
        record = next(Path(folder).rglob("record-*.jsonl"))
        ratio = (long.starts[-1] - long.starts[1]) / (long.starts[10_000] - long.starts[1])
        row("Time for 100,000 steps over that for 10,000", f"{ratio:.1f} times")
        row(
            "Host memory at step 10,000 and 100,000",
            f"{long.memory[10_000]:.0f} and {long.memory[100_000]:.0f} MiB",
        )
        row("Record of those 100,000 steps", f"{record.stat().st_size / MIB:.1f} MiB")
        seconds, _ = min(
            best_of_five(sys.executable, "-m", "lightning_nndebug", "compare", record, record)
        )
        row("`nndebug compare` on two of them", f"{seconds:.2f} s")


if __name__ == "__main__":
    main()
