"""Calls a function once a module has been imported.

A script may set ``CUDA_VISIBLE_DEVICES`` or ``HF_HOME`` before its imports, so ours must wait.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


class _Announcing(Loader):
    """Stands in for the real loader until the module runs, which sees only the real one."""

    def __init__(self, spec: ModuleSpec, loader: Loader, hook: Hook) -> None:
        self._spec, self._loader, self._hook = spec, loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._hook(module)


class _Finder(MetaPathFinder):
    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = hooks

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks or target is not None:  # With a target, it is a reload.
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Announcing(spec, spec.loader, self._hooks[name])
        return spec


def after_import(hooks: Mapping[str, Hook]) -> None:
    """By the module's name. The hook of one that has been imported already is called now."""
    sys.meta_path.insert(0, _Finder(hooks))
    for name in [name for name in hooks if name in sys.modules]:
        hooks[name](sys.modules[name])
