"""How the loader feeds the model, from one batch and one epoch to the next."""
