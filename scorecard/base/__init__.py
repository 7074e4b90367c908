"""The first set of cases. Most faults follow the mechanism of a public report."""

from scorecard.base import forward, gradients, healthy, inputs, optimizer

__all__ = ["forward", "gradients", "healthy", "inputs", "optimizer"]
