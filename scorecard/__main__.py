"""Score ``default_callbacks()`` on faulty and healthy runs."""

import argparse
import sys
from collections.abc import Sequence

import torch

from lightning_nndebug.errors import InputError
from scorecard import CASES, GROUPS, Case
from scorecard.harm import report_harm
from scorecard.scoring import report_score

SUBJECTS = [group for group in GROUPS if group != "held-out"]


def select(groups: Sequence[str], only: Sequence[str]) -> list[Case]:
    cases = [case for case in CASES.values() if case.group in groups]

    def labels(case: Case) -> set[str]:
        marks = {"essential"} if case.essential else set()
        return {case.name, case.fault or "healthy", *marks}

    if unknown := set(only).difference(*map(labels, cases)):
        raise InputError(f"no case or rule {', '.join(sorted(unknown))} in {', '.join(groups)}")
    return [case for case in cases if not only or labels(case) & set(only)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m scorecard", description=__doc__)
    many = {"nargs": "+", "action": "extend"}
    parser.add_argument("--group", **many, choices=GROUPS, help="default: all but held-out")
    parser.add_argument("--seeds", **many, type=int, metavar="SEED", help="default: 0")
    parser.add_argument(
        "--only", **many, metavar="NAME", help="cases, rules, 'healthy' or 'essential'"
    )
    parser.add_argument("--verbose", action="store_true", help="print each finding's message")
    parser.add_argument("--accelerator", default="cpu", help="for scoring; default: cpu")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--mended", action="store_true", help="run the faults with the fix applied")
    mode.add_argument("--harm", action="store_true", help="no detectors: compare held-out losses")
    args = parser.parse_args(argv)

    try:
        cases = select(args.group or SUBJECTS, args.only or [])
    except InputError as error:
        print(f"scorecard: {error}", file=sys.stderr)
        return 2
    seeds = args.seeds or [0]
    # One thread is the fastest for models this small, and fixes the order of sums.
    torch.set_num_threads(1)
    if args.harm:
        return 0 if report_harm(cases, seeds) else 1
    if args.mended:
        cases = [case for case in cases if case.fault]
    report_score(cases, seeds, args.mended, args.verbose, args.accelerator)
    return 0


if __name__ == "__main__":
    sys.exit(main())
