"""Trains other people's models under NNDEBUG=1, and counts false alarms and named faults."""

import argparse
import os
import sys
from pathlib import Path

from wild import report
from wild.runs import Selection, prepare, sweep

HERE = Path(__file__).resolve().parent


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m wild", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="sources, in any folder")
    add("--round", type=int, help="every source in wild/round_N")
    add("--only", nargs="+", default=[], metavar="NAME", help="SOURCE, RUN or SOURCE.RUN, or globs")
    add("--kind", choices=["healthy", "planted"], help="only these runs")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--bare", action="store_true", help="train unwatched, and print the losses")
    mode.add_argument("--weights", action="store_true", help="compare them with a bare run's")
    add("--verbose", action="store_true", help="print messages, reasons and tracebacks")
    add("--timeout", type=int, default=300, metavar="SECONDS", help="of each run")
    options = parser.parse_args()
    if options.round is not None:
        options.files += sorted((HERE / f"round_{options.round}").glob("[!_]*.py"))
    if not options.files:
        parser.error("no sources: give --round with a round that exists, or a source's file")
    if absent := [str(file) for file in options.files if not file.is_file()]:
        parser.error(f"no such file: {', '.join(absent)}")
    return options


def main() -> int:
    options = parse()
    # `python -m` puts the current folder first, where it would hide the checkout in PYTHONPATH.
    asked = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = map(os.path.abspath, asked)
    print(report.heading(options.bare), flush=True)
    prepare()
    selection = Selection(
        options.only, options.kind, options.bare, options.weights, options.timeout
    )
    runs = []
    for run in sweep([file.resolve() for file in options.files], selection):
        runs.append(run)
        print(*report.describe(run, options.bare, options.verbose), sep="\n", flush=True)
    if not runs:
        sys.exit("No run matches.")
    if not options.bare:
        print("", *report.totals(runs), sep="\n")
    return int(any(run.fails_the_sweep for run in runs))


if __name__ == "__main__":
    sys.exit(main())
