"""Whether gradients arrive, and how large they are."""
