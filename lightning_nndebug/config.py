"""Reads the file that ``NNDEBUG`` names: LightningCLI's format, without needing LightningCLI."""

import inspect
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

import lightning_nndebug
from lightning_nndebug.callbacks.base import Bundle, DebugCallback, one_of_each
from lightning_nndebug.callbacks.suite import DebugSuite
from lightning_nndebug.errors import InputError
from lightning_nndebug.thresholds import known_keys, thresholds_from

_PACKAGE = lightning_nndebug.__name__


class _Loader(yaml.SafeLoader):
    """Takes ``1e-7`` for a number, as LightningCLI does, and refuses a repeated key."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is repeated", key.start_mark)
            seen.append(key.value)
        return node


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_config(path: str | Path) -> list[DebugCallback]:
    """The callbacks under ``trainer.callbacks``, or else a suite with the file's keys as arguments.

    Raises:
        InputError: With the file, the place in it and the cause.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            document = yaml.load(file, _Loader)
        return one_of_each(_callbacks(document))
    except OSError as error:
        cause = f"{error.strerror}. NNDEBUG takes 1, 0, true, false, on, off or a YAML file's path."
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        cause = f"line {error.problem_mark.line + 1}: {error.problem}."
    except (yaml.YAMLError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
    raise InputError(f"{path}: {cause}")


def _callbacks(document: object) -> list[object]:
    if document is None:
        raise ValueError("the file is empty. NNDEBUG=1 gives the defaults.")
    if not isinstance(document, dict) or "trainer" not in document:
        known_keys(document, "the file", ["trainer", *inspect.signature(DebugSuite).parameters])
        return [_build(DebugSuite, document, "the file")]
    trainer = known_keys(document, "the file", ["trainer"])["trainer"]
    lists = known_keys(trainer, "trainer", ["callbacks", "callbacks+"]).values()
    entries = [entry for each in lists for entry in (each if isinstance(each, list) else [each])]
    if not any(entries):
        raise ValueError("trainer.callbacks names no callback.")
    return [_callback(entry, f"callback {number}") for number, entry in enumerate(entries, 1)]


def _callback(entry: object, place: str) -> object:
    spelt_out = {"class_path": entry} if isinstance(entry, str) else entry
    keys = known_keys(spelt_out, place, ["class_path", "init_args"])
    if not keys.get("class_path"):
        raise ValueError(f"{place} has no class_path.")
    kind = _callback_class(str(keys["class_path"]))
    return _build(kind, keys.get("init_args"), f"the init_args of {kind.__name__}")


def _callback_class(class_path: str) -> type:
    """Only this package's classes: a file must not be able to import and call anything else."""
    names = [name for name in dir(lightning_nndebug) if name[0].isupper()]
    module, _, name = class_path.rpartition(".")
    if module.partition(".")[0] in (_PACKAGE, "") and name in names:
        kind = getattr(lightning_nndebug, name)
        if issubclass(kind, DebugCallback | Bundle):
            return kind
        names.remove(name)
    paths = [f"{_PACKAGE}.{close}" for close in get_close_matches(name, names, n=1)]
    hint = f" Did you mean {paths[0]!r}?" if paths else ""
    raise ValueError(f"{class_path!r} is not a callback of {_PACKAGE}.{hint}")


def _build(kind: type, arguments: object, place: str) -> object:
    given = known_keys(arguments, place, inspect.signature(kind).parameters)
    if "thresholds" in given:
        given = {**given, "thresholds": thresholds_from(given["thresholds"])}
    return kind(**given)
