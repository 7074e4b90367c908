"""One case for each mechanism that takes a special measurement to name, or to excuse."""

from scorecard.subtle import (  # noqa: F401  (importing a module registers its cases)
    forward,
    gradients,
    healthy_models,
    healthy_training,
    inputs,
    optimizer,
)
