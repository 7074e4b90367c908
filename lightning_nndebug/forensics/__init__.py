"""Explains a bad step: runs it again on the side, and saves it for a replay."""
