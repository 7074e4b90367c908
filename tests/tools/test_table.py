import pytest

from lightning_nndebug.output.table import Table
from lightning_nndebug.output.text import markdown_text

TABLE = Table("", ("layer", "std"), [("net.0", 0.12345), ("全连接", None), ("a\nb", True)])


def test_columns_line_up_also_with_wide_characters_and_several_lines():
    assert TABLE.as_text().splitlines() == [
        "layer   std",
        "net.0   0.123",
        "全连接  -",
        "a       yes",
        "b",
    ]


def test_the_widest_column_is_folded_and_nothing_is_cut():
    table = Table("", ("name", "n"), [("abcdefghijklmnop", 1234)])

    assert table.as_text(12).splitlines() == ["name    n", "abcdef  1234", "ghijkl", "mnop"]


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (Table.as_text, r"a|<b>\x1b"),
        (Table.as_html, r"<td>a|&lt;b&gt;\x1b</td>"),
        (lambda table: table.as_markdown(markdown_text), r"| a\|&lt;b&gt;\\x1b |"),
    ],
)
def test_a_name_stays_text(draw, expected):
    assert expected in draw(Table("", ("name",), [("a|<b>\x1b",)]))
