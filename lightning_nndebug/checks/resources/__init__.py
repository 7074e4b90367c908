"""Wasted time and memory."""
