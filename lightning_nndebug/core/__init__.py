"""What every training loop shares: the error boundary, and how a step is seen and skipped."""
