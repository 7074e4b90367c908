"""Checks on optimizers and their schedules."""
