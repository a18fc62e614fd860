"""Holds what all readers share: the error for an unusable row, the limits on a row, and helpers for its fields."""

import json
import math
from collections.abc import Iterator
from typing import Any

MAX_CHARACTERS = 32_000_000  # A context of a million tokens is about four million.
MAX_NESTING = 64  # Tool schemas reach about twenty.

Rows = Iterator[tuple[int, Any]]  # Each with its line or row number. One that does not parse comes as a `BadRow`.


class BadRow(Exception):
    """Marks a row that cannot be used. Its message is the reason under which data.json counts it."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.fix = fix  # Shown if such rows stop the run.


def too_large() -> BadRow:
    fix = "Remove it. If it holds all the rows, save them as JSONL or a bare array."
    return BadRow(f"larger than {MAX_CHARACTERS:,} characters", fix)


def too_deep() -> BadRow:
    return BadRow(f"nested deeper than {MAX_NESTING} levels")


def require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        parents = [part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list)]
        if not parents:
            return
        level = [child for parent in parents for child in parent]
    raise too_deep()


def field_name(name: object) -> str:
    """Normalise a key or a column's title to lower case, with underscores for spaces."""
    return "_".join(str(name).lower().split())


def unpacked(value: Any) -> Any:
    """Decode a list or object that a table or log holds as a JSON string, even twice. Return other values as is."""
    inner = value
    for _ in range(2):
        if isinstance(inner, str) and inner.lstrip()[:1] in ("[", "{", '"'):
            try:
                inner = json.loads(inner)
            except ValueError:
                return value
            except RecursionError:
                raise too_deep() from None
    if not isinstance(inner, dict | list):
        return value
    require_shallow(inner)
    return inner


def is_null(value: Any) -> bool:
    """Return whether a value is missing: None, or the NaN that pandas writes for it."""
    return value is None or (isinstance(value, float) and math.isnan(value))
