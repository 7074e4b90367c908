"""Score ``default_callbacks()`` on bugs from public reports."""

import argparse
from collections import Counter
from collections.abc import Sequence

from scorecard.reports.registry import REPORTS
from scorecard.reports.scoring import ROUNDS, diagnose, load


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m scorecard.reports", description=__doc__)
    parser.add_argument("--round", nargs="+", type=int, choices=ROUNDS, default=ROUNDS)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="cases, or parts of their names")
    parser.add_argument("--verbose", action="store_true", help="print the findings and the harm")
    args = parser.parse_args(argv)
    for number in args.round:
        load(number)
        totals: Counter[str] = Counter()
        for report in (each for each in REPORTS.values() if each.round == number):
            if args.only and not any(part in report.name for part in args.only):
                continue
            faulty, mended = diagnose(report, mended=False), diagnose(report, mended=True)
            intent = " (needs intent)" if report.needs_intent else ""
            print(f"{faulty.verdict:7}{report.name}{intent}: {faulty} | mended: {mended}")
            if args.verbose:
                print(*faulty.details(), *mended.details(), sep="\n", flush=True)
            totals.update([faulty.verdict, "cases", *["mended alarmed"] * bool(mended.alarms)])
        if totals:
            print(f"Round {number}:", ", ".join(f"{n} {what}" for what, n in totals.items()))


if __name__ == "__main__":
    main()
