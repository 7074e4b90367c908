"""Which parameters weight decay applies to."""
