"""Time and peak memory of ``nndebug diff`` against the plain ``safe_open`` loop.

Every run is a fresh process reading from a warm page cache. "Work" leaves out the imports and
"Process" includes them. Memory is the peak resident size, mapped pages included; "Added" is its
growth after the imports. Linux only.

    python benchmarks/diff_speed.py [--megabytes 1024] [--dtypes float32 bfloat16] [--repeats 5]
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TENSOR_COUNTS = (4096, 8)


def peak_megabytes():
    # getrusage would report the parent's peak, which a child inherits.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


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


def measure_here(method, before, after):
    run = METHODS[method]()
    imported, start = peak_megabytes(), time.perf_counter()
    answer = run(before, after)
    work, peak = time.perf_counter() - start, peak_megabytes()
    print(json.dumps({"answer": answer, "work": work, "peak": peak, "added": peak - imported}))


def measure_in_new_process(method, paths):
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, __file__, "--measure", method, *paths])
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
        {method: measure_in_new_process(method, paths) for method in METHODS}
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
        memory = [f"{median(method, key):.0f} MB" for key in ("peak", "added")]
        print("|", " | ".join([case, method, *times, *memory]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=1024, help="size of each file")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure_here(*args.measure)
        return
    print("| Tensors | Method | Work | Process | Peak memory | Added |\n|---|---|---|---|---|---|")
    for dtype in args.dtypes:
        for count in TENSOR_COUNTS:
            with tempfile.TemporaryDirectory() as folder:
                paths = write_pair(folder, args.megabytes, count, dtype)
                print_rows(f"{count} x {args.megabytes / count:g} MB {dtype}", paths, args.repeats)


if __name__ == "__main__":
    main()
