"""The first held-out set, since used for development."""

from scorecard.further import (  # noqa: F401  (importing a module registers its cases)
    forward,
    gradients,
    healthy,
    inputs,
    optimizer,
)
