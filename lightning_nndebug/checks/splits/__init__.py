"""Validation that is not like training."""
