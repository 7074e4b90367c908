"""The first held-out set, since used for development."""

from scorecard.further import forward, gradients, healthy, inputs, optimizer  # noqa: F401  (importing a module registers its cases)
