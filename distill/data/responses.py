"""The reply that a row has on record: text, messages, or a server's response."""

import re
from typing import Any

from distill.data.conversation import Message
from distill.data.messages import ENDINGS, message_of
from distill.data.rows import BadRow, unpacked

_STREAM = re.compile(r"\s*(event:.*\s+)?data: ?\{")
_SERVERS_KEYS = {"error", "detail", "object", "model", "usage"}


def logged_reply(reply: Any, fields: dict[str, Any], is_request: bool) -> list[Message]:
    """One that failed, was streamed or is unreadable is none. `fields` are those beside it."""
    response, body = unpacked(reply), _body(reply)
    holders = fields, response if isinstance(response, dict) else {}
    if any(re.match(r"[45]\d\d\b", str(holder.get(key))) for holder in holders for key in ("status", "status_code")):
        return []
    try:
        if isinstance(choices := body.get("choices"), list):
            return [reply_of(choice) for choice in choices[:1]]
        if isinstance(reply, list) and all(isinstance(message, dict) for message in reply):
            return [message_of(message) for message in reply]
        # A model may well answer in JSON.
        is_servers = isinstance(body.get("error"), dict) or (is_request and _SERVERS_KEYS & body.keys())
        if isinstance(reply, str) and (is_servers or _STREAM.match(reply)):
            return []
        marks = {key: fields[key] for key in (*ENDINGS, "reasoning_content", "reasoning") if key in fields}
        return [message_of(marks | (reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}))]
    except BadRow:
        return []


def is_completion(reply: Any) -> bool:
    """Whether this is a response of the completions API, which applies no template."""
    choices = _body(reply).get("choices")
    return isinstance(choices, list) and any(
        isinstance(c, dict) and "text" in c and "message" not in c for c in choices
    )


def reply_of(choice: Any) -> Message:
    """From a choice of an OpenAI response, chat or completion."""
    message = choice.get("message", {"content": choice.get("text")}) if isinstance(choice, dict) else None
    if not isinstance(message, dict):
        raise BadRow("the response holds no message")
    return message_of(message | {"role": "assistant", "finish_reason": choice.get("finish_reason")})


def _body(reply: Any) -> dict[str, Any]:
    response = unpacked(reply)
    body = unpacked(response.get("body", response)) if isinstance(response, dict) else None
    return body if isinstance(body, dict) else {}
