"""The Lightning Trainer."""
