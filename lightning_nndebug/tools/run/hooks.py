"""What ``nndebug run`` does to torch and to transformers, each when the script imports it."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_nndebug.errors import InputError, describe, raise_if_asked
from lightning_nndebug.output.text import printable
from lightning_nndebug.tools.run.imports import Hook, after_import


def _follow_torch(torch: ModuleType) -> None:
    from lightning_nndebug.tools.run.loads import follow_load_state_dict

    follow_load_state_dict()


def _follow_models(modeling: ModuleType) -> None:
    from lightning_nndebug.tools.run.loads import follow_from_pretrained

    follow_from_pretrained(modeling.PreTrainedModel)


def _contained(hook: Hook) -> Hook:
    """An error of ours must not fail the script's import."""

    def run(module: ModuleType) -> None:
        try:
            hook(module)
        except Exception as error:
            if not isinstance(error, InputError):
                raise_if_asked(error)
            text = f"nndebug: {module.__name__} is not watched ({describe(error)})"
            print(printable(text), file=sys.stderr)

    return run


def install(suite: Callable[[], list[Any]]) -> None:
    """``suite`` makes what ``NNDEBUG`` asks for. Lightning calls it by its entry point."""

    def join_trainers(trainer: ModuleType) -> None:
        from lightning_nndebug.callbacks import for_transformers

        for_transformers.require_supported_release(trainer.Trainer)
        for_transformers.DefaultCallback.suite = staticmethod(suite)
        # Each Trainer makes an instance of every class in this list.
        trainer.DEFAULT_CALLBACKS.append(for_transformers.DefaultCallback)

    hooks = {
        "torch": _follow_torch,
        "transformers.modeling_utils": _follow_models,
        "transformers.trainer": join_trainers,
    }
    after_import({name: _contained(hook) for name, hook in hooks.items()})
