"""Names for per-layer series that every logger keeps as they are."""

import re

from xxhash import xxh32_hexdigest

# Comet cuts a name at 100 characters. The rest is room for a logger's prefix.
_LONGEST_TAG = 90
_START_KEPT = 16


def _spelt(found: re.Match[str]) -> str:
    """MLFlowLogger deletes what is not ASCII, which would merge a layer's name with another's."""
    return "_" if found[0].isascii() else f"u{ord(found[0]):04x}"


class LayerTags:
    """Gives each layer of a topic a tag of its own."""

    def __init__(self) -> None:
        self._given: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    def of(self, topic: str, name: str) -> str:
        if (tag := self._given.get((topic, name))) is None:
            tag = self._given[topic, name] = self._new(f"nndebug_{topic}/", name)
            self._taken.add(tag)
        return tag

    def _new(self, group: str, name: str) -> str:
        plain = re.sub(r"[^a-zA-Z0-9_.\- ]", _spelt, name) or "_"
        if len(group + plain) <= _LONGEST_TAG and group + plain not in self._taken:
            return group + plain
        # The hash comes early, so that it survives a cut after a long prefix.
        start = f"{group}{plain[:_START_KEPT]}-{xxh32_hexdigest(ascii(name).encode())}-"
        return (start + plain[_START_KEPT:][len(start) - _LONGEST_TAG :]).removesuffix("-")
