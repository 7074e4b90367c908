"""Further ways to make each mistake, and a healthy look-alike for each rule."""

from scorecard.extra import (  # noqa: F401  (importing a module registers its cases)
    forward,
    gradients,
    healthy_data,
    healthy_networks,
    healthy_optimizers,
    inputs,
    objective,
    rates,
    updates,
)
