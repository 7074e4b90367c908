"""What the loss is given, and whether it is falling."""
