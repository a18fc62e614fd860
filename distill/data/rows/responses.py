"""Finds the reply in a logged response, whether that is text, a message or a vendor's whole body."""

import re
from typing import Any

from distill.data.conversation import CUT_OFF, REASONING, Message
from distill.data.rows.messages import find_reasoning, is_cut_off, is_entry, is_part, parse_message, parse_messages
from distill.data.values import BadRow, field_name, normal_fields, pick, unpack
from distill.data.vendors import WORDS, ask_vendors
from distill.data.vendors.openai import choice_entry, has_text_choice

_STREAM = re.compile(r"\s*(event:.*\s+)?data: ?\{")
_SERVERS_KEYS = {"error", "detail", "object", "model", "usage"}
_FAILED = re.compile(r"[45]\d\d\b|(failure|failed|error)$")
_PART_KEYS = set(WORDS.part_keys)
_SETTING = re.compile(r"[A-Za-z0-9_/ -]{0,3}|[A-Za-z0-9_-]{1,16}")


def reply_if_any(reply: Any, fields: dict[str, Any], is_request: bool) -> list[Message]:
    """Return a logged reply's messages; none if it failed, was streamed or is unreadable. `fields` lie beside it."""
    try:
        return read_reply(reply, fields, is_request)
    except BadRow:
        return []


def read_reply(reply: Any, fields: dict[str, Any], is_request: bool) -> list[Message]:
    """Return a logged reply's messages, or raise `BadRow` with the reason why there are none."""
    value = unpack(reply)
    body = _response_body(reply)
    entries = _response_entries(value, was_text=isinstance(reply, str))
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
    return complete_reply(parse_messages(entries), fields)


def complete_reply(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    """Add to the last reply the reasoning and the ending that a row holds beside it."""
    if not messages or messages[-1]["role"] != "assistant":
        return messages
    *earlier, last = messages
    # Out here, a single word is a setting of the request, unless its field has no other use.
    beside = {key: fields.get(key) for key in REASONING if isinstance(fields.get(key), str)}
    beside = {key: text for key, text in beside.items() if key == REASONING[0] or not _SETTING.fullmatch(str(text))}
    if "reasoning" not in last and (reasoning := find_reasoning(beside)):
        last = last | dict.fromkeys(REASONING, reasoning)
    return [*earlier, last | ({CUT_OFF: True} if is_cut_off(fields) else {})]


def is_response(value: Any) -> bool:
    """Return whether a value is a response's body in the shape of any vendor."""
    try:
        body = _response_body(value)
        return bool(body) and bool(ask_vendors(lambda vendor: vendor.response(body)))
    except BadRow:
        return True


def is_completion(reply: Any) -> bool:
    """Return whether a reply is a response of the completions API, which applies no template."""
    return has_text_choice(_response_body(reply))


def parse_choice(choice: Any) -> Message:
    """Convert a choice of an OpenAI chat or completion response to an assistant message."""
    return parse_message(choice_entry(choice))


def _response_entries(value: Any, was_text: bool) -> list[Any] | None:
    """Return the entries that a response holds, or None. What came as text must clearly be the assistant's."""
    if not isinstance(value, dict | list) or (was_text and not value):
        return None
    body = _response_body(value)
    entries = ask_vendors(lambda vendor: vendor.response(body)) if body else None
    if entries is not None:
        return entries
    entries = value if isinstance(value, list) else [body]
    is_listed = isinstance(value, list) or not was_text
    if is_listed and entries and all(is_part(part) and (not was_text or part.keys() <= _PART_KEYS) for part in entries):
        return [{"role": "assistant", "content": entries}]
    if not is_listed and body.keys().isdisjoint(WORDS.speaker_keys):
        return None
    if not all(is_entry(normal_fields(entry)) for entry in entries):
        return None
    return entries if not was_text or _is_clearly_a_reply(entries[0]) else None


def _is_clearly_a_reply(entry: dict[str, Any]) -> bool:
    speakers = [entry[key] for key in WORDS.speaker_keys if key in entry]
    if not speakers:
        return "type" in entry
    return field_name(speakers[0]) in WORDS.speakers and not entry.keys().isdisjoint(WORDS.message_keys)


def _is_stream(reply: Any) -> bool:
    """Return whether a reply is server-sent events, or several chunks as lines or as a list."""
    chunks = unpack(reply)
    if isinstance(chunks, str):
        return bool(_STREAM.match(chunks)) or is_response(chunks.lstrip().partition("\n")[0])
    first = next(iter(chunks), None) if isinstance(chunks, list) else None
    return is_response(first) or pick(first, "type") in WORDS.stream_starts


def _response_body(reply: Any) -> dict[str, Any]:
    response = unpack(reply)
    body = unpack(response.get("body", response)) if isinstance(response, dict) else None
    return body if isinstance(body, dict) else {}
