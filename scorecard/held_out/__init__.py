"""Cases kept aside. Their score means something only while no rule is tuned on them."""

from scorecard.held_out import (  # noqa: F401  (importing a module registers its cases)
    forward,
    gradients,
    healthy_objectives,
    healthy_training,
    inputs,
    optimizer,
)
