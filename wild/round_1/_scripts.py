"""Reads classes out of scripts that would download and train if they were imported."""

import ast
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType

CODE = Path(os.environ.get("WILD", Path(tempfile.gettempdir(), "nndebug-wild")), "code")


def definitions(pattern, constants=(), **given):
    """A module of the script's imports, classes, functions and named constants.

    `given` stands in for its other globals, and for the packages that are not installed.
    """
    found = list(CODE.glob(pattern))
    if len(found) != 1:
        raise FileNotFoundError(f"{CODE / pattern} must match one file. See wild/README.md.")
    name = f"script_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(given, __file__=str(found[0]))

    def run(node):
        exec(compile(ast.Module([node], []), found[0], "exec"), vars(module))

    for node in ast.parse(found[0].read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            with suppress(ImportError):  # Notebooks import much that only draws.
                run(node)
        elif isinstance(node, ast.ClassDef | ast.FunctionDef) or (
            isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in constants
        ):
            run(node)
    return module
