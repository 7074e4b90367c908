"""The cases by subject, each fault followed by its healthy look-alikes.

Importing a module registers its cases.
"""

from scorecard.cases import (  # noqa: F401
    activations,
    data,
    evaluation,
    gradients,
    loss,
    non_finite,
    optimizer,
    parameters,
    preflight,
    progress,
    units,
)
