"""A sweep of training code that this project did not write."""
