"""Finds the conversation in a row, whatever its shape."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distill.data.conversation import Chat, Message, Turn
from distill.data.messages import message_of, text_of, tools_of
from distill.data.rows import BadRow, field_name, require_shallow, unpacked

# Our name for a field, and the names that are found without a field map.
FIELDS = {
    "prompt_ids": ("prompt_ids", "prompt_token_ids", "input_ids"),
    "messages": ("messages", "conversations", "conversation"),
    "turns": ("turns",),
    "prompt": ("prompt", "question", "instruction", "query", "problem"),
    "input": ("input", "context"),
    "reply_ids": ("reply_ids", "output_ids", "completion_ids", "response_ids", "output_token_ids"),
    "mask": ("loss_mask", "assistant_masks", "completion_mask", "labels"),
    "reply": ("reply", "completion", "answer", "output", "response"),
    "system": ("system", "system_prompt", "instructions"),
    "tools": ("tools", "functions"),
    "category": ("category",),
}
_PROMPTS = ("prompt_ids", "messages", "turns", "prompt")
_ENVELOPES = ("body", "request", "params")
_RENDERER_OPTIONS = {"conversation", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt"}

Content = Chat | tuple[Turn, ...]


def prompt_fields(field_map: Mapping[str, str]) -> set[str]:
    """The names of the columns that could hold a prompt."""
    mapped = {field_name(field_map[name]) for name in _PROMPTS if name in field_map}
    return mapped or {"input", *_ENVELOPES, *(alias for name in _PROMPTS for alias in FIELDS[name])}


def parse(row: Any, field_map: Mapping[str, str]) -> tuple[Content, str | None]:
    """A row's content and category."""
    if isinstance(row, BadRow):
        raise row
    require_shallow(row)
    if not isinstance(row, dict | list | str):
        raise BadRow("not an object, a list of messages or a string")
    outer = _named(row if isinstance(row, dict) else {"prompt": row})
    fields = _opened(outer)
    found = _recognised(fields, outer, field_map)
    content = _content(found, fields, raw=fields is not outer and "prompt" in fields)
    return content, text_of(found["category"]).strip() or None if "category" in found else None


def _named(row: dict[Any, Any]) -> dict[str, Any]:
    return {field_name(key): value for key, value in row.items() if value is not None and value != ""}


def _opened(fields: dict[str, Any]) -> dict[str, Any]:
    """With the request's own fields on top, if the row is an envelope."""
    for name in _ENVELOPES:
        if isinstance(inner := unpacked(fields.get(name)), dict) and prompt_fields({}) & _named(inner).keys():
            return fields | _opened(_named(inner))
    return fields


def _recognised(fields: dict[str, Any], outer: dict[str, Any], field_map: Mapping[str, str]) -> dict[str, Any]:
    """The row's fields by our names."""
    found, mapped = {}, any(name in field_map for name in _PROMPTS)
    for name, aliases in FIELDS.items():
        present = [alias for alias in aliases if alias in fields]
        if name in field_map:
            found[name] = _at(outer, field_map[name])
        elif present and not (mapped and name in (*_PROMPTS, "input")):
            others = [alias for alias in present if fields[alias] != fields[present[0]]]
            if name == "prompt" and others and not found:
                raise BadRow(f"both {present[0]} and {others[0]} could be the prompt; name one in data.fields.prompt")
            found[name] = fields[present[0]]
    return {name: value for name, value in found.items() if value is not None}


def _at(fields: dict[str, Any], path: str) -> Any:
    """A field by its name, or by a dotted path such as request.texts.0."""
    if field_name(path) in fields:
        return fields[field_name(path)]
    value: Any = fields
    for key in path.split("."):
        value = unpacked(value)
        children = dict(enumerate(value)) if isinstance(value, list) else value
        value = _named(children).get(field_name(key)) if isinstance(children, dict) else None
    return value


def _content(found: dict[str, Any], fields: dict[str, Any], raw: bool) -> Content:
    kind = next((name for name in _PROMPTS if name in found), "input" if "input" in fields else None)
    if kind not in found:
        raise BadRow("a response without its request" if "custom_id" in fields else "no prompt field, or an empty one")
    value = found[kind] if kind in ("prompt", "input") else unpacked(found[kind])
    if kind == "prompt_ids" or (isinstance(value, list) and value and isinstance(value[0], int)):
        return _token_turns(value, found)
    if kind in ("prompt", "input") and not isinstance(value, list):
        extra = [found["input"]] if kind == "prompt" and isinstance(found.get("input"), str) else []
        chat = Chat([*_history(fields), _said("user", "\n\n".join(map(text_of, [value, *extra])))], raw=raw)
    elif not isinstance(value, list):
        raise BadRow(f"{kind} is not a list")
    elif value and kind != "messages" and all(isinstance(turn, str) for turn in value):
        chat = Chat([_said("user", value[0])], tuple(value[1:]), raw=raw)
    else:
        chat = Chat([message_of(message) for message in value])
    messages = list(chat.messages)
    if "system" in found and not any(message["role"] in ("system", "developer") for message in messages):
        messages.insert(0, _said("system", found["system"]))
    if "reply" in found and messages and messages[-1]["role"] != "assistant" and not chat.pending:
        messages += _logged(found["reply"], fields)
    options = unpacked(fields.get("chat_template_kwargs") or {})
    if not isinstance(options, dict) or _RENDERER_OPTIONS & options.keys():
        raise BadRow("chat_template_kwargs is not an object of template arguments")
    options = {key: fields[key] for key in ("reasoning_effort", "enable_thinking") if key in fields} | options
    chat = replace(chat, messages=messages, tools=tools_of(found.get("tools")), options=options)
    if not chat.openings or not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise BadRow("empty prompt")
    return chat


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": text_of(content)}


def _history(fields: dict[str, Any]) -> list[Message]:
    """Alpaca's earlier turns, as pairs."""
    pairs = unpacked(fields.get("history", []))
    if not isinstance(pairs, list) or not all(
        isinstance(p, dict) or (isinstance(p, list) and len(p) == 2) for p in pairs
    ):
        raise BadRow("history is not a list of pairs or messages")
    messages: list[Message] = []
    for pair in pairs:
        messages += [message_of(pair)] if isinstance(pair, dict) else map(_said, ("user", "assistant"), pair)
    return messages


def _logged(reply: Any, fields: dict[str, Any]) -> list[Message]:
    """The reply in a field: text, messages, or a server's response. One that failed or is unreadable is none."""
    response = unpacked(reply)
    body = unpacked(response.get("body", response)) if isinstance(response, dict) else None
    try:
        if isinstance(body, dict) and isinstance(choices := body.get("choices"), list):
            return [reply_of(choice) for choice in choices[:1]]
        if isinstance(reply, list) and all(isinstance(message, dict) for message in reply):
            return [message_of(message) for message in reply]
        marks = {key: fields[key] for key in ("finish_reason", "reasoning_content", "reasoning") if key in fields}
        return [message_of(reply if isinstance(reply, dict) else marks | {"role": "assistant", "content": reply})]
    except BadRow:
        return []


def reply_of(choice: Any) -> Message:
    """From a choice of an OpenAI response, chat or completion."""
    message = choice.get("message", {"content": choice.get("text")}) if isinstance(choice, dict) else None
    if not isinstance(message, dict):
        raise BadRow("the response holds no message")
    return message_of(message | {"role": "assistant", "finish_reason": choice.get("finish_reason")})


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
