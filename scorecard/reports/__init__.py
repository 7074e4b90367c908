"""Small Lightning programs that each keep the mechanism of one public bug report."""
