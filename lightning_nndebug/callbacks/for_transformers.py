"""The callback that transformers' Trainer calls. This module imports that library."""

from collections.abc import Callable
from typing import Any, ClassVar
from weakref import ref

import transformers

from lightning_nndebug.callbacks.base import Bundle, DebugCallback, checks_among
from lightning_nndebug.errors import InputError
from lightning_nndebug.integrations.transformers import private
from lightning_nndebug.integrations.transformers.driver import TransformersDriver, driver_of


def _checks(callbacks: list[Any]) -> list[DebugCallback]:
    return checks_among([each.bundle for each in callbacks if isinstance(each, NNDebugCallback)])


def require_supported_release(trainer_class: type | None = None) -> None:
    if not private.is_supported(trainer_class or transformers.Trainer):
        raise InputError(
            f"lightning_nndebug follows the Trainer of transformers {private.OLDEST_RELEASE} and "
            f"later, and cannot follow that of {transformers.__version__}."
        )


class NNDebugCallback(transformers.TrainerCallback):
    """What ``transformers_callback`` returns. It gives the Trainer a driver, and passes hooks on.

    Attributes:
        bundle: Its checks.
    """

    state_key = "lightning_nndebug"  # Lightning reads it on its way to the error in ``setup``.

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        # Weak, since a callback may serve the next Trainer and must not keep the last one's model.
        self._driver: ref[TransformersDriver] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_driver": None}

    def _attach(self) -> TransformersDriver | None:
        """Of several such callbacks in one Trainer, the first speaks for all."""
        self._driver, trainer = None, private.calling_trainer(self)
        callbacks = private.callbacks_of(trainer)
        if next((each for each in callbacks if isinstance(each, NNDebugCallback)), None) is self:
            _checks(callbacks)  # Raises if the user has named one twice.
            self._driver = ref(driver := driver_of(trainer) or TransformersDriver(trainer, _checks))
            return driver
        return None

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        self._attach()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if driver := self._attach():  # Again, for one that came through add_callback.
            driver.begin_training()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if driver := self._driver and self._driver():
            driver.end_step()

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        if driver := self._driver and self._driver():
            driver.save()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if driver := self._driver and self._driver():
            driver.end_training()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        """Lightning calls it with the error below."""

    def setup(self, *args: Any, **kwargs: Any) -> None:
        """Only Lightning has this hook."""
        raise TypeError(
            "transformers_callback() is for transformers.Trainer. Give Lightning's Trainer "
            "callbacks=default_callbacks()."
        )


class DefaultCallback(NNDebugCallback):
    """What ``nndebug run`` gives every Trainer. Its checks give way to those that the script names.

    Attributes:
        suite: Makes what ``NNDEBUG`` asks for: one bundle, or none if the script turns it off.
    """

    suite: ClassVar[Callable[[], list[Bundle]]]

    def __init__(self) -> None:
        super().__init__(next(iter(DefaultCallback.suite()), Bundle([])))
