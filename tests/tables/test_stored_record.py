import pytest

from widemargin.tables.columns.kinds import Category, Number, restore_column

VERSION_1_NUMBER = {
    "name": "x",
    "unit": "kg",
    "fill": 1.0,
    "knee": 2.0,
    "center": 3.0,
    "scale": 4.0,
    "flag": True,
}
VERSION_1_CATEGORY = {"name": "x", "cased": True, "levels": ["7"], "spellings": {"07": 0}}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (VERSION_1_NUMBER, Number("x", "kg", 1.0, 2.0, 3.0, 4.0, has_missing_indicator=True)),
        (VERSION_1_CATEGORY, Category("x", True, categories=["7"], raw_value_codes={"07": 0})),
    ],
)
def test_version_1_fields_are_migrated_in_model_files_and_pickles(state, expected):
    assert restore_column({"kind": expected.kind, **state}) == expected
    unpickled = object.__new__(type(expected))
    unpickled.__setstate__(state | {"codes": "a cached property"})
    assert vars(unpickled) == vars(expected)


def test_absent_unknown_and_mistyped_fields_raise():
    state = vars(Number("x"))
    with pytest.raises(KeyError, match="sentinels"):
        Number.from_state({name: value for name, value in state.items() if name != "sentinels"})
    with pytest.raises(ValueError, match="unknown field 'colour'"):
        Number.from_state(state | {"colour": 1})
    with pytest.raises(ValueError, match="'scale' has the wrong type"):
        Number.from_state(state | {"scale": "1"})
