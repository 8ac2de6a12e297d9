import pytest

from widemargin.tables.output import escape_formulas


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("=1+1", "'=1+1"),
        (" @name", "' @name"),
        ("-\nSUM(A1)", "'-\nSUM(A1)"),
        ("a;+1+1", "a;'+1+1"),
        ("a;@SUM(A1);-A1", "a;'@SUM(A1);'-A1"),
        ("a\t -2*3", "a\t' -2*3"),
        ('a;"=1+1"', 'a;\'"=1+1"'),
        ("a\r\n=1+1", "a\r\n'=1+1"),
        ("a;\uff1d1", "a;'\uff1d1"),
    ],
)
def test_formula_is_escaped_wherever_a_cell_could_start(text, expected):
    assert escape_formulas(text) == expected


@pytest.mark.parametrize("text", ["-3.5", "+1e-3", "-5%", "-", "a;-5;b", "a-b", "x@example.org"])
def test_other_text_is_unchanged(text):
    assert escape_formulas(text) == text
