"""A folder per subject: facts and rules without torch, and the probes that make those facts."""
