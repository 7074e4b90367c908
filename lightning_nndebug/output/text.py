"""Makes users' text, such as layer names, fit to show in a terminal or in Markdown."""

import re
import textwrap

NOTEBOOK_WIDTH = 100
# C0 and C1 controls but the newline; line separators and the marks that reorder text; lone
# surrogates, which no terminal encoding can write.
_CONTROL = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_MARKUP = re.compile(
    r"[\\`*\[\]|~#$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore inside a word is plain text already.
    r"|^[-+=]"  # Bullets and underlines.
    r"|:(?=//)|(?<=www)\.|@"  # Bare links.
)
_LIST_NUMBER = re.compile(r"^\d+(?=[.)](\s|$))")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": " "})


def printable(text: str) -> str:
    """Spell out control characters other than the newline, as Python does in a string."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def wrapped(text: str, width: int, first: str = "", rest: str = "") -> str:
    """Breaks at spaces only, so that a path or a rule id can be copied whole.

    Args:
        first, rest: What the first line starts with, and what the others do.
    """
    return textwrap.fill(
        text,
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
        break_long_words=False,
    )


def markdown_text(text: str) -> str:
    """Escape text for a Markdown paragraph or table cell. Newlines become spaces."""
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text).strip()).translate(_ENTITIES)
    return _LIST_NUMBER.sub(r"\g<0>\\", escaped)
