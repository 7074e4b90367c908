"""Token ids, their labels and their padding."""
