"""Rules on what only a hand-written loop can get wrong."""

from lightning_nndebug.rules.rule import Rule

LOOP_RULES: tuple[Rule, ...] = ()
