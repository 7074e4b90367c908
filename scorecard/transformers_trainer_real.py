"""A LoRA fine-tune of distilgpt2 under transformers' Trainer, healthy and with planted faults.

Each runs with ``transformers_callback()``, and as an unchanged script under ``nndebug run``.
Not part of the tests, since the model is downloaded.
Usage: python -m scorecard.transformers_trainer_real [--steps 30] [--only healthy nan ...]
"""

import argparse
import io
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning_nndebug as nnd
from lightning_nndebug.output.record_reader import read_run
from scorecard import transformers_trainer_script as script

EXPECTED = {
    "healthy": [],
    "nan": ["non-finite"],
    "shifted-twice": ["label-shift"],
    "end-masked": ["end-token"],
    "reinitialised": ["weights-reinitialised"],
}
STEPS_FOR_A_FAULT = 4


def hashes(folder):
    return Path(folder, "hashes.txt").read_text().split()


def in_process(folder, steps, fault, callbacks):
    with redirect_stdout(io.StringIO()):
        script.make_trainer(folder, steps, fault, callbacks).train()


def with_callback(folder, steps, fault):
    in_process(folder, steps, fault, [nnd.transformers_callback()])


def with_command(folder, steps, fault):
    command = [
        sys.executable,
        "-m",
        "lightning_nndebug",
        "run",
        script.__file__,
        folder,
        str(steps),
    ]
    subprocess.run([*command, *filter(None, [fault])], check=True, stdout=subprocess.DEVNULL)


def judge(name, way, steps, unwatched):
    """Print what one run found, and return whether all is as it should be."""
    with TemporaryDirectory() as folder:
        way(folder, *((steps, None) if name == "healthy" else (STEPS_FOR_A_FAULT, name)))
        summary, after = read_run(folder).summary, hashes(folder)
    claims = {"named": [found.rule for found in summary.alarms] == EXPECTED[name]}
    if name == "healthy":
        withdrawn = any(found.message.startswith("Withdrawn") for found in summary.findings)
        claims = {"silent": claims["named"] and not withdrawn, "bit-identical": after == unwatched}
    elif name == "nan":
        before, skipped, later = after[script.NAN_STEP - 1 : script.NAN_STEP + 2]
        claims["skipped"] = before == skipped != later
    told = ", ".join(claim if holds else f"NOT {claim}" for claim, holds in claims.items())
    print(f"{name:14}{way.__name__:14}{told}; {len(summary.checked)} rules checked", flush=True)
    for found in summary.findings:
        print(f"    {found.heading}: {found.message}", flush=True)
    return all(claims.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="of the healthy run")
    parser.add_argument("--only", nargs="+", choices=EXPECTED, default=list(EXPECTED))
    args, unwatched = parser.parse_args(), None
    if "healthy" in args.only:
        with TemporaryDirectory() as folder:
            in_process(folder, args.steps, None, [])
            unwatched = hashes(folder)
    results = [
        judge(name, way, args.steps, unwatched)
        for name in args.only
        for way in (with_callback, with_command)
        if way is with_command or name != "reinitialised"  # A callback comes too late for loads.
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
