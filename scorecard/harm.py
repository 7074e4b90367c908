"""Checks the labels, with no detector: faults must do harm, and healthy runs must learn."""

import math
from collections.abc import Iterable, Sequence

from scorecard.fitting import fit, quiet_lightning
from scorecard.registry import Case, Run

MARGIN = 0.15
# A leak does its harm by flattering the held-out loss.
LEAKS = ("target-leak", "future-leak")


def held_out_loss(run: Run, **overrides) -> float:
    """Train, then return ``val_loss``, or the run's only validation metric."""
    trainer = fit(run, **overrides)
    (metrics,) = trainer.validate(run.model, run.test, verbose=False)
    return metrics.get("val_loss", next(iter(metrics.values())))


def clearly_above(loss: float, reference: float) -> bool:
    if not math.isfinite(reference):
        return False
    return not math.isfinite(loss) or loss - reference > MARGIN * abs(reference)


@quiet_lightning()
def check_label(case: Case, seed: int) -> tuple[bool, str]:
    """Whether the label holds at this seed, and the two losses that say so."""
    loss = held_out_loss(case.build(seed))
    if case.fault is None:
        untrained = held_out_loss(case.build(seed), max_steps=0)
        return clearly_above(untrained, loss), f"trained {loss:9.4g}  untrained {untrained:9.4g}"
    mended = held_out_loss(case.build(seed, mended=True))
    holds = clearly_above(mended, loss) if case.fault in LEAKS else clearly_above(loss, mended)
    return holds, f"faulty  {loss:9.4g}  mended    {mended:9.4g}"


def report_harm(cases: Iterable[Case], seeds: Sequence[int]) -> bool:
    """Print a line per run and a total. Return whether every label held."""
    results = []
    for case in cases:
        for seed in seeds:
            holds, losses = check_label(case, seed)
            results.append(holds)
            print(f"{'ok' if holds else 'WEAK':5}{case.name:46} seed {seed}  {losses}", flush=True)
    print(f"\nlabels that hold: {sum(results)} of {len(results)}")
    return all(results)
