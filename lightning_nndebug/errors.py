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


class Unavailable(Exception):
    """Something cannot be checked. The message says why."""


def describe(error: BaseException) -> str:
    """An exception as a short phrase."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}".removesuffix(": ")


def why_not(error: Exception) -> str:
    """Why a side run gave no answer."""
    is_ours = isinstance(error, Unavailable)
    return str(error) if is_ours else f"the copy of the model raised {describe(error)}"
