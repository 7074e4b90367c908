"""The public callbacks: which rules each runs, its options, and whether it acts."""
