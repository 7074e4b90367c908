"""The model's structure, its initial weights and how they move."""
