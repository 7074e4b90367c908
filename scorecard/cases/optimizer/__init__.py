"""Cases on the learning rate, its schedule and the clearing of gradients."""

from scorecard.cases.optimizer import learning_rate, schedule, zero_grad  # noqa: F401
