"""Finds the conversation in a row, whatever its shape."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distill.data.conversation import Chat, Message, Turn
from distill.data.messages import ENDINGS, as_json, is_completion, logged_reply, message_of, text_of, tools_of
from distill.data.rows import BadRow, field_name, is_null, require_shallow, unpacked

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
}
_PROMPTS = ("prompt_ids", "messages", "turns", "prompt")
_ENVELOPES = ("body", "request", "params")
_RENDERER_OPTIONS = {"conversation", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt"}

Content = Chat | tuple[Turn, ...]


def prompt_fields(field_map: Mapping[str, str]) -> set[str]:
    """Return the names of the columns that could hold a prompt."""
    mapped = {field_name(field_map[name]) for name in _PROMPTS if name in field_map}
    return mapped or {"input", *_ENVELOPES, *(alias for name in _PROMPTS for alias in FIELDS[name])}


def parse(row: Any, field_map: Mapping[str, str]) -> tuple[Content, str | None]:
    """Return a row's content and category, or raise `BadRow`."""
    if isinstance(row, BadRow):
        raise row
    require_shallow(row)
    if not isinstance(row, dict | list | str):
        raise BadRow("not an object, a list of messages or a string")
    outer = _named(row if isinstance(row, dict) else {"prompt": row})
    fields = _opened(outer)
    is_request = fields is not outer
    for name in _PROMPTS:  # Tools and template arguments lie beside a mapped prompt.
        fields = fields | _above(outer, field_map.get(name, ""))
    endings = {key: value for key, value in _above(outer, field_map.get("reply", "")).items() if key in ENDINGS}
    extra = unpacked(fields.get("extra_body"))
    fields = fields | endings | (_named(extra) if isinstance(extra, dict) else {})
    found = _recognised(fields, outer, field_map)
    category = text_of(found.get("category")).strip()
    return _content(found, fields, is_request), category or None


def _named(row: dict[Any, Any]) -> dict[str, Any]:
    return {field_name(key): value for key, value in row.items() if not is_null(value) and value != ""}


def _opened(fields: dict[str, Any]) -> dict[str, Any]:
    """Merge the request's fields over the row's own, if the row is an envelope around a request."""
    for name in _ENVELOPES:
        if isinstance(inner := unpacked(fields.get(name)), dict) and prompt_fields({}) & _named(inner).keys():
            return fields | _opened(_named(inner))
    return fields


def _recognised(fields: dict[str, Any], outer: dict[str, Any], field_map: Mapping[str, str]) -> dict[str, Any]:
    """Return the row's fields under the names in `FIELDS`, found by the field map or by their aliases."""
    found, mapped = {}, any(name in field_map for name in _PROMPTS)
    # A prompt under one of its usual names keeps its input.
    displaced = _PROMPTS if field_name(field_map.get("prompt", "")) in FIELDS["prompt"] else (*_PROMPTS, "input")
    for name, aliases in FIELDS.items():
        present = [alias for alias in aliases if alias in fields]
        if name in field_map:
            found[name] = _at(outer, field_map[name])
        elif present and not (mapped and name in displaced):
            found[name] = fields[present[0]]
    found = {name: value for name, value in found.items() if value is not None}
    if mapped and "input" not in field_map and found.keys().isdisjoint(_PROMPTS):
        found.pop("input", None)
    if not mapped and found.keys() & {*_PROMPTS} == {"prompt"}:
        first, *others = (alias for alias in FIELDS["prompt"] if alias in fields)
        for other in (other for other in others if fields[other] != fields[first]):
            raise BadRow(f"both {first} and {other} could be the prompt", "Name one in data.fields.prompt.")
    if not mapped and "messages" in found and found.keys().isdisjoint(("mask", "reply_ids")):
        found.pop("prompt_ids", None)  # They would be those of the whole conversation.
    return found


def _at(fields: dict[str, Any], path: str) -> Any:
    """Look up a field by its name, or by a dotted path such as request.texts.0."""
    if field_name(path) in fields:
        return fields[field_name(path)]
    value: Any = fields
    for key in path.split("."):
        value = unpacked(value)
        children = dict(enumerate(value)) if isinstance(value, list) else value
        value = _named(children).get(field_name(key)) if isinstance(children, dict) else None
    return value


def _above(fields: dict[str, Any], path: str) -> dict[str, Any]:
    """Collect the fields of the objects that a dotted path leads through."""
    keys = path.split(".")
    found: dict[str, Any] = {}
    for count in range(1, len(keys)):
        if isinstance(parent := unpacked(_at(fields, ".".join(keys[:count]))), dict):
            found |= _named(parent)
    return found


def _content(found: dict[str, Any], fields: dict[str, Any], is_request: bool) -> Content:
    kind = next((name for name in (*_PROMPTS, "input") if name in found), None)
    if kind is None or (kind == "input" and "context" in fields and "input" not in fields):
        if "custom_id" in fields:
            raise BadRow("a response without its request")
        names = ", ".join(repr(name[:30]) for name in itertools.islice(fields, 8))
        fix = f"Its fields are {names}. Set data.fields.prompt=<name> (eval.fields.prompt for eval.path)."
        raise BadRow("no prompt field, or an empty one", fix)
    value = unpacked(found[kind])
    if kind in ("prompt", "input") and isinstance(found[kind], str) and not _is_messages(value):
        value = found[kind]  # A prompt may well be JSON.
    if kind == "prompt_ids" or (isinstance(value, list) and value and isinstance(value[0], int)):
        return _token_turns(value, found)
    raw = kind == "prompt" and "prompt" in fields and (is_request or is_completion(found.get("reply")))
    chat = replace(_chat(kind, value, found, fields), raw=raw)
    if chat.raw and chat.pending:
        raise BadRow("a completion request with several prompts", "Give each a row of its own.")
    messages = list(chat.messages)
    if "system" in found and not any(message["role"] in ("system", "developer") for message in messages):
        messages.insert(0, _said("system", found["system"]))
    if messages and messages[-1]["role"] == "assistant":
        if is_request and "reply" in found:  # A prefill: neither it nor the response is a whole reply.
            messages.pop()
    elif "reply" in found and not chat.pending:
        messages += logged_reply(found["reply"], fields, is_request)
    options = unpacked(fields.get("chat_template_kwargs") or {})
    if not isinstance(options, dict) or _RENDERER_OPTIONS & options.keys():
        raise BadRow("chat_template_kwargs is not an object of template arguments")
    options = {key: _flag(fields[key]) for key in ("reasoning_effort", "enable_thinking") if key in fields} | options
    chat = replace(chat, messages=messages, tools=tools_of(found.get("tools")), options=options)
    if not chat.openings or not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise BadRow("empty prompt")
    return chat


def _flag(value: Any) -> Any:
    """Convert text such as a spreadsheet's FALSE to a bool, since a template would take any text for true."""
    return {"true": True, "1": True, "false": False, "0": False}.get(field_name(value), value)


def _chat(kind: str, value: Any, found: dict[str, Any], fields: dict[str, Any]) -> Chat:
    if isinstance(value, list):
        if value and kind != "messages" and all(isinstance(turn, str) for turn in value):
            return Chat([_said("user", value[0])], tuple(value[1:]))
        return Chat([message_of(message) for message in value])
    if kind in ("messages", "turns") or isinstance(value, dict):
        raise BadRow(f"{kind} has the wrong type", 'From pandas, save it with orient="records".')
    context = found.get("input", []) if kind == "prompt" else []
    parts = [value, *(context if isinstance(context, list) else [context])]
    if isinstance(context, list) and all(isinstance(part, int) for part in context) and "input" not in fields:
        parts = [value]  # Ollama's context is token ids.
    text = "\n\n".join(as_json(part) if isinstance(part, dict) else text_of(part) for part in parts)
    return Chat([*_history(fields), _said("user", text)])


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": text_of(content)}


def _history(fields: dict[str, Any]) -> list[Message]:
    """Convert Alpaca's `history` field, which holds earlier turns as pairs, to messages."""
    pairs = unpacked(fields.get("history", []))
    if not isinstance(pairs, list) or not all(
        isinstance(p, dict) or (isinstance(p, list) and len(p) == 2) for p in pairs
    ):
        raise BadRow("history is not a list of pairs or messages")
    messages: list[Message] = []
    for pair in pairs:
        messages += [message_of(pair)] if isinstance(pair, dict) else map(_said, ("user", "assistant"), pair)
    return messages


def _token_turns(tokens: Any, found: dict[str, Any]) -> tuple[Turn, ...]:
    ids = _ids(tokens)
    if "mask" not in found:
        return (Turn(ids, _ids(found["reply_ids"]) if "reply_ids" in found else None),)
    mask = _ids(found["mask"])
    if len(mask) != len(ids):
        raise BadRow("the mask and the ids differ in length")
    ignored, turns, start = -100 if min(mask, default=0) < 0 else 0, [], 0
    for supervised, run in itertools.groupby(mask, lambda value: value != ignored):
        end = start + len(list(run))
        if supervised and start:
            turns.append(Turn(ids[:start], ids[start:end]))
        start = end
    if not turns:
        raise BadRow("the mask leaves no prompt, or no supervised token")
    return tuple(turns)


def _ids(value: Any) -> tuple[int, ...]:
    value = unpacked(value)
    if not isinstance(value, list) or not all(isinstance(token, int) for token in value):
        raise BadRow("token ids are not a list of integers")
    return tuple(map(int, value))
