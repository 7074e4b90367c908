"""What the default suite adds to a short fit and its validation when one size grows tenfold."""

import contextlib
import gc
import io
import resource
import sys
import tempfile
import time

import torch
from torch import nn

import lightning_nndebug as nnd
from benchmarks.fixed_costs import Stack, fresh
from benchmarks.overhead import as_loader, make_trainer
from benchmarks.workloads import Scored, gpt2, labelled, tokens
from scorecard.fitting import quiet_lightning

STEPS = 12


def vocabulary(size):
    batches = tokens(4, 64, size, STEPS + 4)
    return gpt2(32, 2, vocab_size=size), batches[:STEPS], batches[STEPS:]


def sequence(length):
    batches = tokens(1, length, batches=STEPS + 4)
    return gpt2(32, 2, n_positions=length, attn_pdrop=0), batches[:STEPS], batches[STEPS:]


def validation_rows(rows):
    batches = labelled(100, 256, batches=STEPS + rows // 100)
    net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10))
    return net, batches[:STEPS], batches[STEPS:]


def tensors(count):
    model, batches = Stack(count // 4)()
    return model.net, batches[:STEPS], batches[STEPS : STEPS + 4]


SIZES = {vocabulary: 150_000, sequence: 4096, validation_rows: 100_000, tensors: 2000}


def short_fit(build, size, is_watched):
    """Its CPU seconds with the report, and the largest size of the process in MiB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net, training, validation = build(size)
    gc.freeze()
    with quiet_lightning(), tempfile.TemporaryDirectory() as folder:
        callbacks = nnd.default_callbacks() if is_watched else []
        trainer = make_trainer(callbacks, folder, max_epochs=1)
        began = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(Scored(net), as_loader(training), as_loader(validation))
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    print("| Size | Bare fit | Added | Bare peak | Added |\n|---|---:|---:|---:|---:|")
    for build, largest in SIZES.items():
        if build.__name__ not in (sys.argv[1:] or [build.__name__]):
            continue
        for size in (largest // 10, largest):
            bare, watched = (fresh(build, size, on, function=short_fit) for on in (False, True))
            seconds, memory = (ours - own for ours, own in zip(watched, bare, strict=True))
            cells = f"{bare[0]:.2f} s | {seconds:.2f} s | {bare[1]:.0f} MiB | {memory:.0f} MiB"
            print(f"| {build.__name__.replace('_', ' ')} {size:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
