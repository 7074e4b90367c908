"""Further ways to make each mistake, and healthy practices that resemble one."""

from scorecard.varied import forward, gradients, healthy, inputs, optimizer  # noqa: F401  (importing a module registers its cases)
