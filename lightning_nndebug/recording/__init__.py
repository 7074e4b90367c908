"""Records the torch calls of a real step, and runs them again with none of the user's Python."""
