"""Builds the model for a replay from what the user names. The capture gives only arguments."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from lightning_nndebug.errors import InputError, describe
from lightning_nndebug.integrations.lightning.sandbox import lightning_package


def build_model(
    model: Any, config: str | os.PathLike[str] | None, hyperparameters: dict[str, Any]
) -> Any:
    if model is None and config is None:
        raise InputError("replay needs a model: a LightningModule, an import path or a config")
    if isinstance(model, nn.Module) and config is not None:
        raise InputError("pass either a built model or a config, not both")
    with _importing_from_here():
        if config is not None:
            model = _from_config(Path(config), model, hyperparameters)
        elif not isinstance(model, nn.Module):
            model = _from_factory(model, hyperparameters)
    if not isinstance(model, lightning_package(model).LightningModule):
        raise InputError(f"the model must be a LightningModule, got {type(model).__name__}")
    return model


@contextmanager
def _importing_from_here() -> Iterator[None]:
    """A console script, unlike ``python -m``, does not look in the current folder."""
    here = os.getcwd()
    sys.path.append(here)
    try:
        yield
    finally:
        sys.path.remove(here)


def _resolve(name: Any) -> Any:
    try:
        return pkgutil.resolve_name(name) if isinstance(name, str) else name
    except Exception as error:
        raise InputError(f"cannot import {name}: {describe(error)}") from error


def _accepted(factory: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in arguments.items() if takes_any or name in parameters}


def _from_factory(name: Any, hyperparameters: dict[str, Any]) -> Any:
    factory = _resolve(name)
    if isinstance(factory, nn.Module):
        return factory
    try:
        return factory(**_accepted(factory, hyperparameters))
    except Exception as error:
        raise InputError(
            f"cannot build {name} from the captured hyperparameters ({describe(error)}); "
            "name a function that builds the model"
        ) from error


def _from_config(path: Path, name: Any, hyperparameters: dict[str, Any]) -> Any:
    try:
        from jsonargparse import ArgumentParser
    except ImportError as error:
        raise InputError("a config needs: pip install 'jsonargparse[signatures]'") from error
    try:
        settings = yaml.safe_load(path.read_bytes())
        section = settings.get("fit", settings)["model"]
        section = {"class_path": section} if isinstance(section, str) else dict(section)
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has no readable model section: {describe(error)}") from error
    if "class_path" in section:
        name, section = name or section["class_path"], section.get("init_args") or {}
    elif name is None:
        raise InputError(f"{path} has no model.class_path; name the model's class instead")
    kind = _resolve(name)
    try:
        parser = ArgumentParser(exit_on_error=False)
        known = parser.add_class_arguments(kind, "model", fail_untyped=False)
        # LightningCLI leaves out of the file the arguments that it links from elsewhere.
        linked = {key: value for key, value in hyperparameters.items() if f"model.{key}" in known}
        parsed = parser.parse_object({"model": {**linked, **section}})
        # Renamed in jsonargparse 4.49; Lightning admits versions on both sides.
        build = getattr(parser, "instantiate", None) or parser.instantiate_classes
        return build(parsed).model
    except Exception as error:
        raise InputError(f"cannot build {name} from {path}: {describe(error)}") from error
