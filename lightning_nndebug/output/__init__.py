"""Where results go: the logger, the console, the run record and the report."""
