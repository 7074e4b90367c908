"""Inputs, targets and repeated batches."""
