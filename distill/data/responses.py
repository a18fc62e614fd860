"""Finds the reply in a logged response, whether that is text, a message or a vendor's whole body."""

import re
from typing import Any

from distill.data.conversation import CUT_OFF, Message
from distill.data.messages import is_cut_off, is_entry, is_part, message_of, messages_of
from distill.data.rows import BadRow, field_name, listed, named, pick, unpacked
from distill.data.vendors import translated
from distill.data.vendors.openai import OpenAiChat

_STREAM = re.compile(r"\s*(event:.*\s+)?data: ?\{")
_SERVERS_KEYS = {"error", "detail", "object", "model", "usage"}
_FAILED = re.compile(r"[45]\d\d\b|(failure|failed|error)$")
_SETTING = re.compile(r"[A-Za-z0-9_/ -]{0,3}|[A-Za-z0-9_-]{1,16}")


def logged_reply(reply: Any, fields: dict[str, Any], is_request: bool) -> list[Message]:
    """Return a logged reply's messages; none if it failed, was streamed or is unreadable. `fields` lie beside it."""
    try:
        return read_reply(reply, fields, is_request)
    except BadRow:
        return []


def read_reply(reply: Any, fields: dict[str, Any], is_request: bool) -> list[Message]:
    """Return a logged reply's messages, or raise `BadRow` with the reason why there are none."""
    value, body = unpacked(reply), _body(reply)
    statuses = (pick(holder, key) for holder in (fields, value) for key in ("status", "status_code"))
    is_error = isinstance(body.get("error"), dict)
    entries = _entries(value, was_text=isinstance(reply, str))
    # A model may well answer in JSON, so a status counts only in a server's response or beside the reply.
    if any(_FAILED.match(field_name(status)) for status in statuses if entries is not None or is_request or not body):
        raise BadRow("the logged request failed")
    if entries is None:
        if is_error or (is_request and _SERVERS_KEYS & body.keys()):
            raise BadRow("the logged request failed")
        if _is_stream(reply):
            raise BadRow("the logged response is a stream of chunks", "Log the assembled response.")
        if isinstance(reply, dict):
            fix = f"Its fields are {', '.join(list(map(str, reply))[:8])}. Give the text's path in data.fields.reply."
            raise BadRow("the logged response has an unknown shape", fix)
        # Beside a reply, one word under this name is a setting of the request.
        thoughts = (fields.get(key) for key in ("reasoning_content", "reasoning", "thinking"))
        reasoning = next((text for text in thoughts if isinstance(text, str) and not _SETTING.fullmatch(text)), None)
        entries = [{"role": "assistant", "content": reply, "reasoning": fields.get("reasoning_content") or reasoning}]
    messages = messages_of(entries)
    return [*messages[:-1], messages[-1] | {CUT_OFF: True}] if messages and is_cut_off(fields) else messages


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
    if (entries := translated(lambda vendor: vendor.response(_body(value)))) is not None:
        return entries
    if not isinstance(value, dict | list) or (was_text and not value):
        return None
    entries = value if isinstance(value, list) else [_body(value)]
    if entries and all(map(is_part, entries)):
        return [{"role": "assistant", "content": entries}]
    if not all(is_entry(named(entry)) for entry in entries):
        return None
    if was_text and ("role" in entries[0] or "from" in entries[0]):
        speaker, keys = field_name(entries[0].get("role", entries[0].get("from"))), entries[0].keys()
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
