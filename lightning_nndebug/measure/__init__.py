"""Tensors in, a few numbers out."""
