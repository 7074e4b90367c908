"""Small Lightning runs, faulty and healthy, to score the diagnoses against.

``CASES[name].build(seed)`` returns a seeded run and ``fit(run)`` trains it. For a faulty case,
``build(seed, mended=True)`` returns the same run with the one mistake corrected.
All labels are model-labelled.
"""

from scorecard import cases, held_out  # noqa: F401  (importing registers the cases)
from scorecard.fitting import fit
from scorecard.registry import CASES, Case, Run

GROUPS = tuple(dict.fromkeys(case.group for case in CASES.values()))

__all__ = ["CASES", "GROUPS", "Case", "Run", "fit"]
