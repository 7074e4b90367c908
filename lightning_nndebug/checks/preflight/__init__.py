"""Experiments on the recording of the first step, before the first update."""
