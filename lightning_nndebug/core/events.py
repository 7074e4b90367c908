"""What a loop's adapter tells the monitor, and the monitor its probes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from lightning_nndebug.backends.batch import of_any_layout
from lightning_nndebug.core.run import Step

Stage = Literal["sanity_check", "validation", "test"]


@dataclass(slots=True)
class Batch:
    """A batch is about to enter the model.

    Attributes:
        data: None if the loop has not shown it.
        index: Its place in its loader.
    """

    data: Any
    index: int = 0

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By the expression that leads to each, such as ``['labels']`` or ``[0].image``."""
        return dict(of_any_layout(self.data))


@dataclass(slots=True)
class Loss:
    """Backward is about to run.

    Attributes:
        value: As backward gets it: divided by ``fit.loss_factor``, and scaled.
        original: The user's own tensor, from a loop that passes a copy as ``value``. Such a loop
            tells the window itself whether backward follows.
    """

    value: Tensor
    original: Tensor | None = None


@dataclass(slots=True)
class Update:
    """An optimizer's gradients are complete, and no guard has acted yet.

    Attributes:
        norms: Of each trainable parameter's gradient; None if it has none.
    """

    optimizer: int
    step: Step
    norms: dict[str, float | None]


@dataclass(slots=True)
class EvaluationBatch(Batch):
    """A batch of a validation or a test.

    Attributes:
        loader: Its loader's index, if there are several.
        outputs: What the step returned, once it has.
        logged: Gives, by name, the tensors in which the loop adds up what the step has logged.
    """

    stage: Stage = "validation"
    loader: int | None = None
    outputs: Any = None
    logged: Callable[[], dict[str, Tensor]] = dict


@dataclass(slots=True)
class Evaluation:
    """A validation or a test has ended.

    Attributes:
        logged: The scalars that the user logged in it.
        loaders: The sources of its batches, if the loop knows them.
    """

    stage: Stage = "validation"
    logged: dict[str, float] = field(default_factory=dict)
    loaders: list[Any] = field(default_factory=list)


@dataclass(slots=True)
class Save:
    """A checkpoint is being written. ``checkpoint`` is the loop's own, if it shows that."""

    checkpoint: Mapping[str, Any] | None = None


@dataclass(slots=True)
class Load:
    """A checkpoint has been loaded, and the first batch is yet to come.

    Attributes:
        state: What the listener's ``on_save`` returned. Empty if the checkpoint has none of it.
    """

    path: str | None = None
    state: Mapping[str, Any] = field(default_factory=dict)
