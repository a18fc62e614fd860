"""Reads what a row says about its request beside the prompt: its conversation's id, its sampling, and its constraints.

A constraint is a field that shapes a server's reply, such as a JSON schema. terms.py applies some of them.
"""

import functools
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from distill.data.rows.fields import Found
from distill.data.values import as_list, field_name, is_null, pick, spelling, unpack
from distill.data.vendors import WORDS
from distill.data.vendors.base import SAMPLING, UNSET, Fields

# Narrowest first, since one session may hold several conversations.
_UNITS = ("conversation", "conv", "thread", "chat", "dialogue", "dialog", *map(spelling, WORDS.threads), "session")
# Matches a path without its punctuation, so `session.id`, `X-Session-Id` and `litellm_session_id` are all ids.
_ID = re.compile(rf"({'|'.join(_UNITS)})(?:params)?(?:id|uuid)$")
_UNIT = re.compile(rf"({'|'.join(_UNITS)})(?:params)?")
_ID_HOLDER = re.compile(r".*(metadata|headers|properties|attributes)|meta|extra|extrabody|labels|config|configurable")
_ENVELOPES = {
    spelling(key) for path in ("response", *WORDS.thread_holders, *WORDS.envelopes) for key in path.split(".")
}
_PLACEHOLDER = re.compile(
    r"(?i)[\W_]*(none|null|nil|nan|n/?a|undefined|unknown|unset|default|anonymous|new|true|false)"
    rf"([\W_]*({'|'.join(_UNITS)})?([\W_]*id)?)[\W_]*|[\W_]*|-1|0[0-]{{7,}}"
    rf"|({'|'.join(WORDS.response_ids)})[-_].*"
    r"|#[a-z/0]+[!?]|\d[.,]\d+e\+\d+"  # What a spreadsheet leaves of a broken cell, and of a long number.
)
_ID_DEPTH = 4

_FOR_TOOLS = {"tool_choice", "parallel_tool_calls"}
MAX_TOKENS = "max_tokens"  # The job has a limit of its own, so nothing is lost where this one is not applied.


class Constraint(NamedTuple):
    name: str  # Ours.
    key: str  # The row's.
    value: Any


def find_thread(row: Fields) -> str | None:
    """Return the id that a row names, at its top, in an envelope or in metadata."""
    if not _may_name_thread(tuple(row)):
        return None
    found = [(rank, name) for rank, value in _id_candidates(row, _ID_DEPTH) if (name := as_id(value))]
    return min(found, key=lambda each: each[0])[1] if found else None


def as_id(value: Any) -> str | None:
    """Return an id as text that is the same in JSON and in a table, or None for a placeholder."""
    if is_null(value) or isinstance(value, dict | list):
        return None
    text = re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())  # pandas makes floats of a column with gaps.
    return None if _PLACEHOLDER.fullmatch(text) else text


def _id_candidates(holder: Any, depth: int) -> Iterator[tuple[int, Any]]:
    """Yield each value that is named as an id, with its unit's place in `_UNITS`."""
    if not isinstance(holder, dict) or not depth:
        return
    for key, value in holder.items():
        name = _letters(key)
        if match := _ID.search(name):
            yield _UNITS.index(match[1]), value
        elif match := _UNIT.fullmatch(name):
            yield _UNITS.index(match[1]), _inner_id(unpack(value))
        elif _holds_fields(name):
            yield from _id_candidates(unpack(value), depth - 1)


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
    return bool(_ID_HOLDER.fullmatch(name)) or name in _ENVELOPES


@functools.lru_cache(maxsize=256)
def _may_name_thread(keys: tuple[object, ...]) -> bool:
    return any(_ID.search(name) or _UNIT.fullmatch(name) or _holds_fields(name) for name in map(_letters, keys))


def find_sampling(fields: Fields) -> dict[str, float]:
    """Return the sampling settings that a row states."""
    aliased = {name: fields[alias] for name, aliases in WORDS.sampling.items() for alias in aliases if alias in fields}
    stated = aliased | {name: fields[name] for name in fields.keys() & SAMPLING}
    found = {}
    for name, value in stated.items():
        with suppress(ValueError):  # A table holds numbers as text, perhaps with a decimal comma.
            text = unicodedata.normalize("NFKC", str(value))
            found[name] = float(text if name == "top_k" else text.replace(",", "."))  # Only top_k reaches thousands.
    return {name: value for name, value in found.items() if math.isfinite(value)}


def find_constraints(found: Found) -> list[Constraint]:
    """Return the fields of a row that make a server's reply differ from a free one."""
    is_request = found.is_request or "model" in found.all
    constraints = list(_active_constraints(found.all, is_request))
    tools = as_list(found.ours.get("tools"))
    if not tools:
        return [each for each in constraints if each.name not in _FOR_TOOLS]
    is_strict = any(pick(tool, "strict") or pick(tool, "function.strict") for tool in tools)
    return [*constraints, Constraint("strict tools", "strict", True)] if is_strict else constraints


def _active_constraints(holder: Any, is_request: bool) -> Iterator[Constraint]:
    for key, name, path in _constraint_places(tuple(holder), is_request) if isinstance(holder, dict) else ():
        value = pick(holder[key], path) if path else holder[key]
        if name is None:
            yield from _active_constraints(unpack(value), is_request=True)
        elif not _is_neutral(name, unpack(value)):
            yield Constraint(name, key, value)


@functools.lru_cache(maxsize=256)
def _constraint_places(keys: tuple[str, ...], is_request: bool) -> list[tuple[str, str | None, str]]:
    """List the keys to look at, each with our name and the path below it. An object of settings has no name."""
    places: list[tuple[str, str | None, str]] = []
    for key in keys:
        places += [(key, None, "") for holder in WORDS.settings if spelling(holder) == spelling(key)]
        for name, others in WORDS.constraints.items():
            for root, _, below in (path.partition(".") for path in (name, *others)):
                if spelling(root) == spelling(key) and (is_request or root not in WORDS.everyday):
                    places.append((key, name, below))
    return places


def _is_neutral(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return all(_is_neutral(name, part) if part != {} else _is_neutral(name, key) for key, part in value.items())
    if isinstance(value, list):
        return all(is_null(part) or part == "" for part in value)
    if is_null(value) or (name == "stop" and value is True):  # A server's response may say so when it has ended.
        return True
    return not str(value).isspace() and field_name(value) in WORDS.neutral.get(name, UNSET)
