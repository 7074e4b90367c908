"""What the probes found out, as plain data. The rules read nothing else."""
