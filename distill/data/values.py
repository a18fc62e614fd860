"""Looks into the values of a row, however they are spelt or encoded, and defines the limits on a row."""

import ast
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

MAX_CHARACTERS = 32_000_000  # A context of a million tokens is about four million.
MAX_NESTING = 64  # Tool schemas reach about twenty.
_MAX_PYTHON_CHARACTERS = 1_000_000  # Python's parser takes a hundred times the memory of its input.
# A string, or else what numpy's way of printing adds to a Python literal, and the places where it leaves out a comma.
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|})(\s+(?=['"{]))?|\barray\(|,\s*dtype=object\)|(\bnan\b)"""
)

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


def normal_fields(row: Any) -> dict[str, Any]:
    """Return an object's fields under normalised names, without the missing ones. Anything else has no fields."""
    items = row.items() if isinstance(row, dict) else ()
    return {field_name(key): value for key, value in items if not is_null(value) and value not in ("", {})}


def walk(value: Any, path: str, find_key: Callable[[Any, str], Any]) -> list[tuple[Any, Any]]:
    """Follow a dotted path, also into text that holds JSON. Return each step's parent and key.

    A path that leads nowhere has no steps. `find_key` returns the key under which a parent has a name, or None.
    """
    steps = []
    for name in path.split("."):
        parent = unpack(value)
        key = find_key(parent, name)
        if key is None:
            return []
        steps.append((parent, key))
        value = parent[key]
    return steps


def _key_by_spelling(parent: Any, name: str) -> Any:
    """Find a vendor's field. `stopReason` also finds `stop_reason`, as vendors use both spellings."""
    if isinstance(parent, dict):
        for key in _keys_by_spelling(tuple(parent)).get(spelling(name), ()):
            if not is_null(parent[key]):
                return key
    return None


def pick(value: Any, path: str, find_key: Callable[[Any, str], Any] = _key_by_spelling) -> Any:
    """Return the value at a dotted path, or None."""
    steps = walk(value, path, find_key) if value else None
    if not steps:
        return None
    parent, key = steps[-1]
    return parent[key]


@functools.lru_cache(maxsize=256)
def _keys_by_spelling(keys: tuple[object, ...]) -> dict[str, list[object]]:
    found: dict[str, list[object]] = {}
    for key in keys:
        found.setdefault(spelling(key), []).append(key)
    return found


@functools.lru_cache(maxsize=1024)
def spelling(name: object) -> str:
    """Normalise a key so that `stopReason` and `stop_reason` are equal."""
    return field_name(name).replace("_", "")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_flag(value: Any) -> Any:
    """Convert text such as a spreadsheet's FALSE to a bool, since any text would count as true."""
    return {"true": True, "1": True, "false": False, "0": False}.get(field_name(value), value)


def as_list(value: Any) -> list[Any]:
    value = unpack(value)
    return value if isinstance(value, list) else [value] if value else []


def unpack(value: Any) -> Any:
    """Decode a list or object that a table or log holds as text: JSON, or as pandas prints it. Return others as is."""
    if not isinstance(value, str) or value[:1].isalnum():
        return value
    is_python = len(value) <= _MAX_PYTHON_CHARACTERS and re.match(r"\s*[\[{]+'", value)
    if not is_python:
        return from_json(value)
    literal = _NUMPY.sub(_mend_numpy, value.strip())
    try:
        return from_json(json.dumps(ast.literal_eval(literal)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return value


def _mend_numpy(match: re.Match[str]) -> str:
    """Return the Python literal for a match of `_NUMPY`."""
    kept, lacks_comma, is_nan = match.groups()
    if is_nan:
        return "None"
    return f"{kept}," if lacks_comma else kept or ""


def from_json(value: Any) -> Any:
    """Decode a list or object from JSON text, even if it was encoded twice. Return other values as is."""
    inner = value
    for _ in range(2):
        if isinstance(inner, str) and re.match(r'\s*[\[{"]', inner):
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


def drop_nulls(value: Any) -> Any:
    """Drop null fields. A table gives each object the keys of all others, as nulls, and a template would print them."""
    if isinstance(value, bytes):  # Some writers do not mark text as such.
        return value.decode(errors="surrogateescape")
    if isinstance(value, dict):
        return {key: drop_nulls(part) for key, part in value.items() if part is not None}
    return [drop_nulls(part) for part in value] if isinstance(value, list) else value


def count_characters(value: Any) -> int:
    """Count a value's characters, and one for each other item in it."""
    if isinstance(value, dict | list | tuple):
        return 1 + sum(map(count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def batches(items: Iterable[T], count: int, budget: int, size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group items into lists. A list ends at `count` items, or once their sizes add up to `budget`."""
    batch = list[T]()
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if len(batch) == count or total >= budget:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


def is_null(value: Any) -> bool:
    """Return whether a value is missing: None, or the NaN that pandas writes for it."""
    return value is None or (isinstance(value, float) and math.isnan(value))
