import html

import pytest
from markdown_it import MarkdownIt

from lightning_nndebug.names import clean_name, common_prefix, is_within, owner
from lightning_nndebug.output.text import markdown_text, printable


def test_names_are_split_only_at_dots():
    assert clean_name("_orig_mod.a._fsdp_wrapped_module.my_orig_mod.w") == "a.my_orig_mod.w"
    assert (owner("a.b.weight"), owner("weight")) == ("a.b", "")
    assert common_prefix(["a.b1.w", "a.b2.w"]) == "a"
    assert common_prefix(["a.w", "ab.w"]) is common_prefix([]) is None
    assert [is_within("a.b1", p) for p in ("", "a", "a.b1", "a.b")] == [True, True, True, False]


def test_control_characters_become_visible():
    assert printable("é\x1b[2J\r\x9b\u202e\n") == "é\\x1b[2J\\r\\x9b\\u202e\n"


@pytest.mark.parametrize(
    "text",
    ["<b>&amp;", "a|b", "a\\|b", "![x](y)", "*a* `b` ~~c~~", "__init__", "# a", "1. a", "- a"],
)
def test_markdown_shows_the_text_as_it_is(text):
    render = MarkdownIt().enable(["table", "strikethrough"]).render

    assert render(markdown_text(text)) == f"<p>{html.escape(text)}</p>\n"
    assert f"<td>{html.escape(text)}</td>" in render(f"|h|\n|-|\n|{markdown_text(text)}|")
