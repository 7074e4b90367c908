"""The exceptions that this package raises on purpose."""


class NNDebugError(RuntimeError):
    """Base of every exception raised to stop a fit."""


class NonFiniteError(NNDebugError):
    """A NaN or an infinity that skipping cannot, or may not, get past."""


class InputError(ValueError):
    """A file or an argument that cannot be used. The command line prints it as one line."""


class PreflightError(NNDebugError):
    """The pre-flight failed for certain.

    Attributes:
        result: The ``PreflightResult``, with its curve and findings.
    """

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result
