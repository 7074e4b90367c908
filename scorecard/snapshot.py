"""Prints every finding of every run, to show what a change alters. ``make snapshot`` stores it."""

import torch

from scorecard import CASES
from scorecard.scoring import diagnose


def describe(finding):
    """Without its numbers, whose last digits depend on the processor."""
    place = f"@{finding.where}" if finding.where else ""
    symptoms = f" ({', '.join(map(describe, finding.symptoms))})" if finding.symptoms else ""
    return f"{finding.severity} {finding.rule}{place} {finding.step}{symptoms}"


def main():
    torch.set_num_threads(1)
    for name, case in sorted(CASES.items()):
        for mended in (False, True) if case.fault else (False,):
            outcome = diagnose(case, 0, mended)
            found = "CRASH" if outcome.crash else ", ".join(map(describe, outcome.findings))
            print(f"{name}{', mended' * mended}: {found or '-'}", flush=True)


if __name__ == "__main__":
    main()
