"""What the user's code does with the value of one of its expressions."""

import dis
from typing import Literal

from lightning_nndebug.backends.source import Site

_PART_OF_A_CALL = {"CALL", "CACHE", "EXTENDED_ARG"}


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


def fate(site: Site) -> Literal["dropped", "never read"] | None:
    """Whether the expression is a statement by itself, or goes into a variable that is dead."""
    steps = list(dis.get_instructions(site.code))
    later = [step for step in steps if step.offset > site.offset]
    # Python 3.11 may make a call from the instruction before it.
    if steps[len(steps) - len(later) - 1].opname == "PRECALL":
        later = later[1:]
    if not later or later[0].opname in _PART_OF_A_CALL:
        return None
    if later[0].opname == "POP_TOP":
        return "dropped"
    if later[0].opname not in ("STORE_FAST", "STORE_FAST_LOAD_FAST"):
        return None
    name = _names(later[0])[0]
    if name.startswith("_") or {"locals", "vars"}.intersection(site.code.co_names):
        return None
    return None if _loads(later[0], name) or _is_read(name, later[1:], steps) else "never read"


def is_installed(site: Site) -> bool:
    """Whether the code is a library's, which the user cannot mend."""
    return any(folder in site.code.co_filename for folder in ("site-packages", "dist-packages"))
