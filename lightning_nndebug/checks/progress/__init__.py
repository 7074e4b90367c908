"""The course of the training loss."""
