"""Slips that show in the calls of one recorded step."""
