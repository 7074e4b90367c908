"""What the user's code does with the value of one of its expressions."""

import dis
from typing import NamedTuple

from lightning_nndebug.backends.source import Site


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may load or store two variables."""
    if "_FAST" not in step.opname:
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _loads(step: dis.Instruction, name: str) -> bool:
    return "LOAD" in step.opname and name in _names(step)[step.opname.startswith("STORE") :]


def _is_read(name: str, later: list[dis.Instruction], every: list[dis.Instruction]) -> bool:
    for step in later:
        if _loads(step, name):
            return True
        if step.opname.startswith("STORE") and name in _names(step):
            return False
        if "JUMP" in step.opname or step.opname == "FOR_ITER":
            has_loop = any("BACKWARD" in s.opname or "ABSOLUTE" in s.opname for s in later)
            return any(_loads(each, name) for each in (every if has_loop else later))
    return False


class Fate(NamedTuple):
    """What becomes of an expression's value.

    Attributes:
        is_dropped: Whether the expression is a statement by itself.
        variable: The local one that takes it, unless its name says that it is not needed.
        is_dead: Whether that is never read.
    """

    is_dropped: bool = False
    variable: str | None = None
    is_dead: bool = False


def fate(site: Site) -> Fate:
    steps = list(dis.get_instructions(site.code))
    later = [step for step in steps if step.offset > site.offset]
    # Python 3.11 may make a call from the instruction before it.
    if steps[len(steps) - len(later) - 1].opname == "PRECALL":
        later = later[1:]
    if not later or later[0].opname not in ("STORE_FAST", "STORE_FAST_LOAD_FAST"):
        return Fate(is_dropped=bool(later) and later[0].opname == "POP_TOP")
    name = _names(later[0])[0]
    if name.startswith("_") or {"locals", "vars"}.intersection(site.code.co_names):
        return Fate()
    return Fate(False, name, not (_loads(later[0], name) or _is_read(name, later[1:], steps)))


def is_installed(site: Site) -> bool:
    """Whether the code is a library's, which the user cannot mend."""
    return any(folder in site.code.co_filename for folder in ("site-packages", "dist-packages"))
