"""Cases for the experiments that perturb a batch before the fit."""

from scorecard.cases.preflight import batch_mixing, future_leak  # noqa: F401
