"""Further ways to make each mistake, and healthy practices that resemble one."""

from scorecard.varied import (  # noqa: F401  (importing a module registers its cases)
    forward,
    gradients,
    healthy,
    inputs,
    optimizer,
)
