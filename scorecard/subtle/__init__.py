"""One case for each mechanism that takes a special measurement to name, or to excuse."""

from scorecard.subtle import forward, gradients, healthy_models, healthy_training, inputs, optimizer  # noqa: F401  (importing a module registers its cases)
