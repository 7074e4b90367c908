"""Frozen parts, second copies of the weights, and checkpoints."""
