"""Finds the reply in a logged response, whether that is text, a message or a vendor's whole body."""

import re
from typing import Any

from distill.data.conversation import CUT_OFF, REASONING, Message
from distill.data.messages import is_cut_off, is_entry, is_part, message_of, messages_of, reasoning_in
from distill.data.rows import BadRow, field_name, listed, named, pick, unpacked
from distill.data.vendors import translated
from distill.data.vendors.openai import OpenAiChat

_STREAM = re.compile(r"\s*(event:.*\s+)?data: ?\{")
_SERVERS_KEYS = {"error", "detail", "object", "model", "usage"}
_FAILED = re.compile(r"[45]\d\d\b|(failure|failed|error)$")
_PART_KEYS = {"type", "text", "thinking", "signature", "id", "name", "input", "citations", "annotations", "logprobs"}
_SETTING = re.compile(r"[A-Za-z0-9_/ -]{0,3}|[A-Za-z0-9_-]{1,16}")


def logged_reply(reply: Any, fields: dict[str, Any], is_request: bool) -> list[Message]:
    """Return a logged reply's messages; none if it failed, was streamed or is unreadable. `fields` lie beside it."""
    try:
        return read_reply(reply, fields, is_request)
    except BadRow:
        return []


def read_reply(reply: Any, fields: dict[str, Any], is_request: bool) -> list[Message]:
    """Return a logged reply's messages, or raise `BadRow` with the reason why there are none."""
    value = unpacked(reply)
    body = _body(reply)
    entries = _entries(value, was_text=isinstance(reply, str))
    # A model may well answer in JSON, so a status inside the reply counts only if that is a server's.
    is_servers = isinstance(body.get("error"), dict) or (is_request and _SERVERS_KEYS & body.keys())
    holders = fields, value if entries is not None or isinstance(reply, dict) else None
    statuses = (pick(holder, key) for holder in holders for key in ("status", "status_code"))
    if any(_FAILED.match(field_name(status)) for status in statuses) or (is_servers and entries is None):
        raise BadRow("the logged request failed")
    if entries is None:
        if _is_stream(reply):
            raise BadRow("the logged response is a stream of chunks", "Log the assembled response.")
        if isinstance(reply, dict):
            fix = f"Its fields are {', '.join(list(map(str, reply))[:8])}. Give the text's path in data.fields.reply."
            raise BadRow("the logged response has an unknown shape", fix)
        entries = [{"role": "assistant", "content": reply}]
    return completed(messages_of(entries), fields)


def completed(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    """Add to the last reply the reasoning and the ending that a row holds beside it."""
    if not messages or messages[-1]["role"] != "assistant":
        return messages
    *earlier, last = messages
    # Out here, a single word is a setting of the request, unless its field has no other use.
    beside = {key: fields.get(key) for key in REASONING if isinstance(fields.get(key), str)}
    beside = {key: text for key, text in beside.items() if key == REASONING[0] or not _SETTING.fullmatch(str(text))}
    if "reasoning" not in last and (reasoning := reasoning_in(beside)):
        last = last | dict.fromkeys(REASONING, reasoning)
    return [*earlier, last | ({CUT_OFF: True} if is_cut_off(fields) else {})]


def is_response(value: Any) -> bool:
    """Return whether a value is a response's body in the shape of any vendor."""
    try:
        return bool(body := _body(value)) and bool(translated(lambda vendor: vendor.response(body)))
    except BadRow:
        return True


def is_completion(reply: Any) -> bool:
    """Return whether a reply is a response of the completions API, which applies no template."""
    return any(pick(c, "text") is not None and not pick(c, "message") for c in listed(_body(reply).get("choices")))


def reply_of(choice: Any) -> Message:
    """Convert a choice of an OpenAI chat or completion response to an assistant message."""
    return message_of(OpenAiChat().choice(choice))


def _entries(value: Any, was_text: bool) -> list[Any] | None:
    """Return the entries that a response holds, or None. What came as text must clearly be the assistant's."""
    if not isinstance(value, dict | list) or (was_text and not value):
        return None
    if (body := _body(value)) and (entries := translated(lambda vendor: vendor.response(body))) is not None:
        return entries
    entries = value if isinstance(value, list) else [_body(value)]
    is_listed = isinstance(value, list) or not was_text
    if entries and all(is_part(part) and (not was_text or part.keys() <= _PART_KEYS) for part in entries) and is_listed:
        return [{"role": "assistant", "content": entries}]
    if not is_listed and entries[0].keys().isdisjoint(("role", "from")):
        return None
    if not all(is_entry(named(entry)) for entry in entries):
        return None
    if was_text and ("role" in entries[0] or "from" in entries[0]):
        speaker = field_name(entries[0].get("role", entries[0].get("from")))
        keys = entries[0].keys()
        has_body = not keys.isdisjoint(("content", "value", "parts", "tool_calls", "function_call"))
        return entries if has_body and speaker in ("assistant", "model", "gpt", "ai") else None
    return None if was_text and "type" not in entries[0] else entries


def _is_stream(reply: Any) -> bool:
    """Return whether a reply is server-sent events, or several chunks as lines or as a list."""
    chunks = unpacked(reply)
    if isinstance(chunks, str):
        return bool(_STREAM.match(chunks)) or is_response(chunks.lstrip().partition("\n")[0])
    first = next(iter(chunks), None) if isinstance(chunks, list) else None
    return is_response(first) or pick(first, "type") in ("message_start", "response.created")


def _body(reply: Any) -> dict[str, Any]:
    response = unpacked(reply)
    body = unpacked(response.get("body", response)) if isinstance(response, dict) else None
    return body if isinstance(body, dict) else {}
