"""Commands that work on stored files."""
