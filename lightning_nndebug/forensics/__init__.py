"""A bad step on disk: takes it from a fit, stores it, and puts it back for a replay."""
