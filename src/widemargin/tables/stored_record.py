"""Validation and migration of the dataclasses that model files and pickles store."""

from dataclasses import dataclass, fields
from typing import Any, Self

# Format version 1 -> current. Every record that has gained a field also has a renamed one.
RENAMED_FIELDS = {
    "cased": "case_sensitive",
    "fill": "fill_value",
    "flag": "has_missing_indicator",
    "knee": "asinh_scale",
    "levels": "categories",
    "named": "has_header",
    "shares": "class_priors",
    "spellings": "raw_value_codes",
    "typical": "feature_means",
    "weights": "idf_weights",
}
# Absent from version 1. Their defaults reproduce that version's predictions.
ADDED_FIELDS = frozenset(
    {"exact_codes", "is_clipped", "maximum", "minimum", "missing_fraction", "sentinels"}
    | {"column_decimals", "column_missing", "decimal", "encoding", "separator", "sheet"}
    | {"is_logarithmic", "log_offset", "log_scale", "max_log_ratio"}
)


@dataclass(eq=False)
class StoredRecord:
    """A dataclass that is stored field by field. Fields with no default must be strings."""

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore a record from `asdict`'s output. Raise KeyError for an absent field, and
        ValueError for an unknown field or one whose type is not that of its default."""
        state = cls._migrate_state(state)
        defaults = cls._create_defaults()
        if unknown_names := state.keys() - {"kind", *defaults}:
            raise ValueError(f"a {cls.__name__} has the unknown field {unknown_names.pop()!r}")
        for name, default in defaults.items():
            if type(state[name]) is not type(default):
                raise ValueError(f"{name!r} has the wrong type")
        return cls(**{name: state[name] for name in defaults})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = self._migrate_state(state)
        vars(self).update({field.name: state[field.name] for field in fields(self)})

    @classmethod
    def _create_defaults(cls) -> dict[str, Any]:
        required = {field.name: "" for field in fields(cls) if field.name in ("name", "task")}
        return vars(cls(**required))

    @classmethod
    def _migrate_state(cls, state: dict[str, Any]) -> dict[str, Any]:
        if RENAMED_FIELDS.keys().isdisjoint(state):
            return state
        defaults = cls._create_defaults()
        added = {name: defaults[name] for name in ADDED_FIELDS & defaults.keys()}
        return added | {RENAMED_FIELDS.get(name, name): value for name, value in state.items()}
