"""Weights that were loaded before the fit. Only ``nndebug run`` starts early enough to see that."""
