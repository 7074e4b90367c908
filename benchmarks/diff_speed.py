"""Time and peak memory of ``nndebug diff`` against the plain ``safe_open`` loop.

Every run is a fresh process on one thread, reading from a warm page cache. "Work" leaves out the
imports and "Process" includes them; both methods import torch. Both map the files, so the peak
resident size counts the pages read, which the kernel can drop. "Allocated" is what it cannot: the
peak growth of anonymous memory, sampled in a run of its own that is not timed. Linux only.

    python benchmarks/diff_speed.py [--megabytes 1024] [--dtypes float32 bfloat16] [--repeats 5]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TENSOR_COUNTS = (4096, 8)


def status_megabytes(field):
    # getrusage would report the parent's peak, which a child inherits.
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def load_plain_loop():
    import torch  # noqa: F401 - safe_open would import it while the clock runs.
    from safetensors import safe_open

    def run(before, after):
        with safe_open(before, "pt") as old, safe_open(after, "pt") as new:
            changes = [
                (old.get_tensor(name).float() - new.get_tensor(name).float()).abs().max().item()
                for name in old.keys()  # noqa: SIM118 - not a dict.
            ]
        return sum(change > 1e-8 for change in changes), max(changes)

    return run


def load_nndebug():
    from lightning_nndebug.tools.diff import diff

    def run(before, after):
        result = diff(before, after)
        return len(result.changed), result.largest.largest_change

    return run


METHODS = {"plain loop": load_plain_loop, "nndebug diff": load_nndebug}


def time_here(run, paths):
    start = time.perf_counter()
    answer = run(*paths)
    return {"answer": answer, "work": time.perf_counter() - start}


def memory_here(run, paths):
    """The kernel keeps no peak of anonymous memory."""
    start = peak = status_megabytes("RssAnon")
    running = ThreadPoolExecutor().submit(run, *paths)
    while not running.done():
        peak = max(peak, status_megabytes("RssAnon"))
        time.sleep(0.001)
    running.result()
    return {"resident": status_megabytes("VmHWM"), "allocated": peak - start}


MEASURES = {"time": time_here, "memory": memory_here}


def measure_in_new_process(measure, method, paths):
    command = [sys.executable, __file__, "--measure", measure, method, *paths]
    start = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return json.loads(output) | {"process": time.perf_counter() - start}


def write_pair(folder, megabytes, count, dtype_name):
    """Two files in which three tensors in four differ."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    dtype = getattr(torch, dtype_name)
    size = (megabytes << 20) // count // dtype.itemsize
    tensors = {f"layers.{i}.weight": (0.02 * torch.randn(size)).to(dtype) for i in range(count)}
    paths = [f"{folder}/before.safetensors", f"{folder}/after.safetensors"]
    save_file(tensors, paths[0])
    for i, tensor in enumerate(tensors.values()):
        if i % 4:
            tensor.mul_(1.01)
    save_file(tensors, paths[1])
    return paths


def print_rows(case, paths, repeats):
    rounds = [
        {method: measure_in_new_process("time", method, paths) for method in METHODS}
        for _ in range(repeats)
    ]
    answers = {tuple(run["answer"]) for runs in rounds for run in runs.values()}
    if len(answers) != 1:
        raise SystemExit(f"The methods disagree: {answers}")

    def median(method, key):
        return statistics.median(runs[method][key] for runs in rounds)

    for method in METHODS:
        times = [
            f"{median(method, key):.2f} s ({median('plain loop', key) / median(method, key):.1f}x)"
            for key in ("work", "process")
        ]
        peaks = measure_in_new_process("memory", method, paths)
        memory = [f"{peaks[key]:.0f} MB" for key in ("resident", "allocated")]
        print("|", " | ".join([case, method, *times, *memory]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=1024, help="size of each file")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure, method, *paths = args.measure
        print(json.dumps(MEASURES[measure](METHODS[method](), paths)))
        return
    print("| Tensors | Method | Work | Process | Resident | Allocated |\n|---|---|---|---|---|---|")
    for dtype in args.dtypes:
        for count in TENSOR_COUNTS:
            with tempfile.TemporaryDirectory() as folder:
                paths = write_pair(folder, args.megabytes, count, dtype)
                print_rows(f"{count} x {args.megabytes / count:g} MB {dtype}", paths, args.repeats)


if __name__ == "__main__":
    main()
