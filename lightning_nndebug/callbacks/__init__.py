"""One file per callback: what it measures, which rules it runs, and what it does about it."""
