"""A copy of the model that runs the user's step: for the explicit tools, and for a skipped step."""
