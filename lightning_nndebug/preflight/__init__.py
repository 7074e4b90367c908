"""Experiments on a copy of the model and one batch."""
