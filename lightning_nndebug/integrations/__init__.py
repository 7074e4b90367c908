"""Each turns one library's loop into the monitor's events, and holds its private names."""
