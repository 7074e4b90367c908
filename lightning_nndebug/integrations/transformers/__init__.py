"""The Trainer of transformers, from 5.3 on. Nothing outside a fit under it imports that library."""
