"""A folder per subject: its facts and rules, and its probes."""
