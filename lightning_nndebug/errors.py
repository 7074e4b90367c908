"""The exceptions that this package raises on purpose."""


class NNDebugError(RuntimeError):
    """Base of every exception raised to stop a fit."""


class NonFiniteError(NNDebugError):
    """A NaN or an infinity that skipping cannot, or may not, get past."""


class InputError(ValueError):
    """A file or an argument that cannot be used. The command line prints it as one line."""
