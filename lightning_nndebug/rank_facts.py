"""What the ranks found out about each other, as plain data."""

from dataclasses import dataclass


@dataclass
class Ranks:
    """Filled by RankConsistency."""
