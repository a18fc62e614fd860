"""Finds a row's fields under our names: inside envelopes, by their aliases, or by the user's field map."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from distill.data.rows.images import COLUMNS, RowImages
from distill.data.rows.messages import is_entry
from distill.data.rows.responses import is_completion, is_response
from distill.data.values import BadRow, field_name, is_null, normal_fields, pick, unpack
from distill.data.vendors import VENDORS, WORDS, ask_vendors
from distill.data.vendors.base import REQUEST_KEYS, Fields

# Our name for a field, and the names that are found without a field map.
FIELDS = {
    "prompt_ids": ("prompt_ids", "prompt_token_ids", "input_ids"),
    "messages": ("messages", "conversations", "conversation"),
    "turns": ("turns",),
    "prompt": ("prompt", "question", "instruction", "query", "problem"),
    "input": ("input", "context"),
    "reply_ids": ("reply_ids", "output_ids", "completion_ids", "response_ids", "output_token_ids"),
    "mask": ("loss_mask", "assistant_masks", "completion_mask", "labels"),
    "reply": ("response", "completion", "reply", "output", "answer"),
    "system": ("system", "system_prompt", "instructions"),
    "tools": ("tools", "functions"),
    "category": ("category",),
    "model": ("model",),
    "images": COLUMNS,
    "conversation_id": (),  # Its many names and places are known to metadata.py.
}
PROMPTS = ("prompt_ids", "messages", "turns", "prompt")

_HOLDERS = {"input", *WORDS.conversations, *(alias for name in PROMPTS for alias in FIELDS[name])}
_COLUMNS = {*_HOLDERS, *(field_name(path.partition(".")[0]) for path in WORDS.envelopes)}
_PLAIN = {"id", "messages", "answer", "category", *FIELDS["prompt"]}  # A row of only these needs no adapter.
_ROUTES = {*_COLUMNS, *(field_name(key) for path in WORDS.envelopes for key in path.split("."))}


class Found(NamedTuple):
    ours: Fields  # By the names in FIELDS.
    all: Fields  # The row's own fields, with those of its request over them.
    is_request: bool  # Whether it logs a request to a server.
    has_usual_prompt: bool = True  # False if the field map names a prompt of the user's own making.

    @property
    def kind(self) -> str | None:
        """Return our name for the field that holds the prompt."""
        return next((name for name in (*PROMPTS, "input") if name in self.ours), None)


def prompt_columns(field_map: Mapping[str, str]) -> set[str]:
    """Return the names of the columns that could hold a prompt."""
    return {field_name(field_map[name]) for name in PROMPTS if name in field_map} or set(_COLUMNS)


def take_image_columns(row: Fields, images: RowImages, field_map: Mapping[str, str]) -> Fields:
    """Hand the image columns of a row, and of the requests inside it, to `images`. Return the row without them."""
    mapped = (key for name in PROMPTS if name in field_map for key in field_map[name].split("."))
    routes = _ROUTES.union(map(field_name, mapped))
    fields = dict(images.take_row_columns(row))
    for key, value in fields.items():
        # Only the fields that lead to a prompt are opened, since other JSON may well speak of images.
        if field_name(key) in routes and field_name(key) not in FIELDS["prompt"]:
            inner = unpack(value)
            if not routes.isdisjoint(normal_fields(inner)):
                fields[key] = take_image_columns(inner, images, field_map)
    return fields


def find_fields(row: Fields, field_map: Mapping[str, str]) -> Found:
    outer = normal_fields(row)
    fields = _open_envelopes(outer)
    is_request = fields is not outer
    for name in filter(field_map.get, PROMPTS):  # Tools and template arguments lie beside a mapped prompt.
        fields = fields | _fields_above(outer, field_map[name])
    if "reply" in field_map:
        beside_reply = _fields_above(outer, field_map["reply"])
        fields = fields | {key: value for key in WORDS.endings if (value := pick(beside_reply, key))}
    if field_map.keys().isdisjoint(PROMPTS) and (fault := ask_vendors(lambda vendor: vendor.fault(fields))):
        raise fault
    found = _recognise(_translate(fields), field_map, outer=outer, is_request=is_request)
    request = normal_fields(unpack(found.ours[found.kind])) if found.kind else {}
    if request and _is_request(request):
        others = {key: value for key, value in found.all.items() if key not in _HOLDERS}
        unmapped = {name: path for name, path in field_map.items() if name not in (*PROMPTS, "input")}
        found = _recognise(_translate(others | _open_envelopes(request)), unmapped, outer=outer, is_request=True)
    if "tools" not in found.ours and (tools := next(_find_tool_lists(found.all, found.ours), None)):
        found.ours["tools"] = tools
    if "reply" not in field_map and _has_merged_response(found):
        found.ours["reply"] = found.all
    return found


def _has_merged_response(found: Found) -> bool:
    """Return whether a response's fields stand beside the request's. A quiz or a ranking has such names too."""
    reply = found.ours.get("reply")
    has_own = is_response(reply) or (isinstance(reply, str) and found.all.keys().isdisjoint(WORDS.response_marks))
    is_quiz = is_completion(found.all) and found.all.keys().isdisjoint(("object", "usage"))
    return not has_own and not is_quiz and is_response(found.all)


def holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(is_entry(normal_fields(entry)) for entry in value)


def _open_envelopes(fields: Fields) -> Fields:
    """Merge the request's fields over the row's own, if the row is an envelope around a request."""
    for path in WORDS.envelopes:
        root = field_name(path.partition(".")[0])
        if root not in fields:
            continue
        inner = normal_fields(unpack(pick(fields, path)))
        if _COLUMNS & inner.keys():
            return {key: value for key, value in fields.items() if key != root} | _open_envelopes(inner)
    return fields


def _is_request(fields: Fields) -> bool:
    """Return whether an object in the place of a prompt is a whole request. A prompt may well be other JSON."""
    values = [unpack(fields[key]) for key in _HOLDERS & fields.keys()]
    has_prompt = fields.keys() & {"input", "prompt"}
    has_settings = fields.keys() & {"model", "tools", "instructions"}
    return any(map(holds_messages, values)) or bool(has_prompt and has_settings and fields.keys() <= REQUEST_KEYS)


def _translate(fields: Fields) -> Fields:
    for vendor in VENDORS if fields.keys() - _PLAIN else ():
        if added := vendor.request(fields):
            fields = normal_fields(fields | added)
    return fields | normal_fields(unpack(fields.get("extra_body")))


def _recognise(fields: Fields, field_map: Mapping[str, str], *, outer: Fields, is_request: bool) -> Found:
    """Collect the fields under the names in `FIELDS`, by their aliases or by the field map's paths into `outer`."""
    found = {}
    mapped = any(name in field_map for name in PROMPTS)
    # A prompt under one of its usual names keeps its input.
    displaced = PROMPTS if field_name(field_map.get("prompt", "")) in FIELDS["prompt"] else (*PROMPTS, "input")
    for name, alias in _aliases_among(tuple(fields)).items():
        if not (mapped and name in displaced):
            found[name] = fields[alias]
    found |= {name: _pick_mapped(outer, path) for name, path in field_map.items()}
    found = {name: value for name, value in found.items() if value is not None}
    if mapped and "input" not in field_map and found.keys().isdisjoint(PROMPTS):
        found.pop("input", None)
    if not mapped and found.keys() & {*PROMPTS} == {"prompt"}:
        first, *others = (alias for alias in FIELDS["prompt"] if alias in fields)
        for other in others:
            if fields[other] != fields[first]:
                raise BadRow(f"both {first} and {other} could be the prompt", "Name one in data.fields.prompt.")
    if not mapped and "messages" in found and found.keys().isdisjoint(("mask", "reply_ids")):
        found.pop("prompt_ids", None)  # They would be those of the whole conversation.
    if "input" in found and "input" not in field_map and fields.keys() >= {"input", "context"}:
        found["context"] = fields["context"]
    return Found(found, fields, is_request, has_usual_prompt=not (mapped and "input" in displaced))


@functools.lru_cache(maxsize=256)
def _aliases_among(keys: tuple[str, ...]) -> dict[str, str]:
    """Return the first alias that a row has for each of our names. Most rows of a source have the same keys."""
    present = {name: [alias for alias in aliases if alias in keys] for name, aliases in FIELDS.items()}
    return {name: aliases[0] for name, aliases in present.items() if aliases}


def _find_tool_lists(fields: Fields, taken: Fields) -> Iterator[list[Any]]:
    """Yield the lists of tool definitions that stand under any other name, in the row or one level down."""
    values = [unpack(value) for value in fields.values() if not any(value is own for own in taken.values())]
    inner = (unpack(part) for value in values if isinstance(value, dict) for part in value.values())
    lists = (value for value in (*values, *inner) if isinstance(value, list) and value)
    return (value for value in lists if all(map(_defines_tool, value)))


def _defines_tool(value: Any) -> bool:
    value = unpack(value)
    return isinstance(value, dict) and any(vendor.defines_tool(value) for vendor in VENDORS)


def _pick_mapped(fields: Fields, path: str) -> Any:
    """Look up a field by its name, or by a dotted path such as request.texts.0."""
    if field_name(path) in fields:
        return fields[field_name(path)]
    return pick(fields, path, _key_by_title)


def _key_by_title(parent: Any, name: str) -> Any:
    """Find a field that the user has named, or an item of a list by its number. An empty one counts as missing."""
    children = dict(enumerate(parent)) if isinstance(parent, list) else parent
    if not isinstance(children, dict):
        return None
    keys = {field_name(key): key for key, value in children.items() if not is_null(value) and value not in ("", {})}
    return keys.get(field_name(name))


def _fields_above(fields: Fields, path: str) -> Fields:
    """Collect the fields of the objects that a dotted path leads through."""
    keys = path.split(".")
    found: Fields = {}
    for count in range(1, len(keys)):
        if isinstance(parent := unpack(_pick_mapped(fields, ".".join(keys[:count]))), dict):
            found |= normal_fields(parent)
    return found
