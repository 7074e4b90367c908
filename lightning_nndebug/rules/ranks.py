"""Rules on whether the ranks agree."""

from lightning_nndebug.rules.rule import Rule

RANK_RULES: tuple[Rule, ...] = ()
