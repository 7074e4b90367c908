"""A second opinion on what the user logs in an evaluation."""
