"""Validation, and eval mode."""
