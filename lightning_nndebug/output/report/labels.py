"""Short names for the rows of a picture, no two alike."""

from collections import Counter, defaultdict
from itertools import dropwhile

_LONGEST = 22


def distinct_labels(names: list[str]) -> list[str]:
    labels = list(map(_shortened, names))
    alike = defaultdict(list)
    for row, label in enumerate(labels):
        alike[label].append(row)
    for rows in alike.values():
        if len(rows) > 1:
            for row, label in zip(rows, _told_apart([names[row] for row in rows]), strict=True):
                labels[row] = label
    counts = Counter(labels)
    return [
        label if counts[label] == 1 else f"{_cut(label, _LONGEST - 3 - len(str(row)))} ({row})"
        for row, label in enumerate(labels, 1)
    ]


def _shortened(name: str) -> str:
    """Keeps what usually tells layers apart: the number of the block, and the end."""
    if len(name) > _LONGEST:
        name = name.removesuffix(".weight")
    if len(name) > _LONGEST:
        name = ".".join(dropwhile(lambda part: not part.isdigit(), name.split("."))) or name
    return _cut(name, _LONGEST)


def _told_apart(names: list[str]) -> list[str]:
    """Keeps the parts that not all of them have, the numbers of the blocks, and the last part."""
    split = [name.removesuffix(".weight").split(".") for name in names]
    shared = {part for part in split[0] if not part.isdigit()}.intersection(*split)
    kept = ([*(part for part in parts[:-1] if part not in shared), parts[-1]] for parts in split)
    return [_cut(".".join(parts), _LONGEST) for parts in kept]


def _cut(text: str, most: int) -> str:
    half = (most - 2) // 2
    return text if len(text) <= most else f"{text[:half]}..{text[-half:]}"
