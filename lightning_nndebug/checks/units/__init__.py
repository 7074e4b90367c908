"""Dead, saturated and identical units."""
