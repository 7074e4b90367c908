"""The order of backward, clipping and the optimizers' steps."""
