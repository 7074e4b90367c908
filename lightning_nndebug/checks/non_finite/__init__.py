"""NaN and infinity: in the weights, and where in a skipped step they began."""
