"""The exceptions that this package raises on purpose."""

import os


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


class OnAnotherRank(Exception):
    """A part of ours has failed on another rank, and so cannot go on here either."""


class RankLeft(OnAnotherRank):
    """Another rank takes no more part in our collectives."""


def raise_if_asked(error: Exception) -> None:
    """Under ``NNDEBUG_RAISE_INTERNAL_ERRORS``, an error of ours ends the fit where it happens."""
    # A full disk is the world's fault, and must not end a fit even in the tests.
    is_ours = not isinstance(error, OSError | OnAnotherRank)
    if is_ours and os.environ.get("NNDEBUG_RAISE_INTERNAL_ERRORS"):
        raise error


def describe(error: BaseException) -> str:
    """An exception as a short phrase."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}".removesuffix(": ")


def why_not(error: Exception) -> str:
    """Why a side run gave no answer."""
    is_ours = isinstance(error, Unavailable)
    return str(error) if is_ours else f"the copy of the model raised {describe(error)}"
