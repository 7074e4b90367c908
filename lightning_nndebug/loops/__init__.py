"""Connects a training loop to the monitor."""
