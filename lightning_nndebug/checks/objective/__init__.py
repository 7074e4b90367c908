"""A log-ratio that starts off from zero, and a loss that is averaged twice."""
