"""Finds the id of the conversation, session or thread that a log row belongs to."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from distill.data.fields import ENVELOPES
from distill.data.rows import is_null, unpacked
from distill.data.vendors.base import Fields

# Narrowest first, since one session may hold several conversations.
_UNITS = ("conversation", "conv", "thread", "chat", "dialogue", "dialog", "messagetree", "session")
# Matches a path without its punctuation, so `session.id`, `X-Session-Id` and `litellm_session_id` are all ids.
_ID = re.compile(rf"({'|'.join(_UNITS)})(?:params)?(?:id|uuid)$")
_UNIT = re.compile(rf"({'|'.join(_UNITS)})(?:params)?")
_HOLDER = re.compile(r".*(metadata|headers|properties|attributes)|meta|extra|extrabody|labels|config|configurable")
_AROUND = {"response", "trace", "litellmparams", *(key.lower().replace("_", "") for key in ENVELOPES)}
_PLACEHOLDER = re.compile(
    r"(?i)[\W_]*(none|null|nil|nan|n/?a|undefined|unknown|unset|default|anonymous|new|true|false)"
    rf"([\W_]*({'|'.join(_UNITS)})?([\W_]*id)?)[\W_]*|[\W_]*|-1|0[0-]{{7,}}|(chatcmpl|cmpl|req|resp|msg)[-_].*"
    r"|#[a-z/0]+[!?]|\d[.,]\d+e\+\d+"  # What a spreadsheet leaves of a broken cell, and of a long number.
)
_DEPTH = 4


def thread_of(row: Fields) -> str | None:
    """Return the id that a row names, at its top, in an envelope or in metadata."""
    if not _may_name_one(tuple(row)):
        return None
    found = [(rank, name) for rank, value in _candidates(row, _DEPTH) if (name := as_id(value))]
    return min(found, key=lambda each: each[0])[1] if found else None


def as_id(value: Any) -> str | None:
    """Return an id as text that is the same in JSON and in a table, or None for a placeholder."""
    if is_null(value) or isinstance(value, dict | list):
        return None
    text = re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())  # pandas makes floats of a column with gaps.
    return None if _PLACEHOLDER.fullmatch(text) else text


def _candidates(holder: Any, depth: int) -> Iterator[tuple[int, Any]]:
    """Yield each value that is named as an id, with its unit's place in `_UNITS`."""
    if not isinstance(holder, dict) or not depth:
        return
    for key, value in holder.items():
        name = _letters(key)
        if match := _ID.search(name):
            yield _UNITS.index(match[1]), value
        elif match := _UNIT.fullmatch(name):
            yield _UNITS.index(match[1]), _inner_id(unpacked(value))
        elif _holds_fields(name):
            yield from _candidates(unpacked(value), depth - 1)


def _inner_id(value: Any) -> Any:
    """Return the id in a field such as `session`, which may as well hold the messages."""
    if isinstance(value, dict):
        return value.get("id")
    is_word = isinstance(value, str) and re.fullmatch(r"[\w.:/-]{1,128}", value)
    return value if is_word or isinstance(value, int) else None


@functools.lru_cache(maxsize=1024)
def _letters(key: object) -> str:
    return re.sub("[^a-z]", "", str(key).lower())


@functools.lru_cache(maxsize=1024)
def _holds_fields(name: str) -> bool:
    return bool(_HOLDER.fullmatch(name)) or any(name in path.split(".") for path in _AROUND)


@functools.lru_cache(maxsize=256)
def _may_name_one(keys: tuple[object, ...]) -> bool:
    return any(_ID.search(name) or _UNIT.fullmatch(name) or _holds_fields(name) for name in map(_letters, keys))
