"""The scale of the layers' outputs."""
