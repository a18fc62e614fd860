"""Converts messages, tools and logged replies from their many dialects to the form that chat templates expect."""

import json
import re
from typing import Any

from distill.data.conversation import Message
from distill.data.rows import BadRow, field_name, is_null, unpacked

CUT_OFF, UNSUPERVISED = "_cut_off", "_unsupervised"  # Our own marks, which no template sees.
REASONING = ("reasoning_content", "reasoning", "thinking")
ENDINGS = ("finish_reason", "stop_reason", "done_reason")

_ALIASES = {
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot", "function_call", "tool_call"),
    "tool": ("function", "observation", "ipython", "function_response", "tool_response"),
    "system": (),
    "developer": (),
}
_ROLES = {name: role for role, names in _ALIASES.items() for name in (role, *names)}
_UNFINISHED = {"length", "max_tokens", "abort", "error", "content_filter"}
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "video_url", "file")
_TEXT_PARTS = ("text", "input_text", "output_text")
_STREAM = re.compile(r"\s*(event:.*\s+)?data: ?\{")
_SERVERS_KEYS = {"error", "detail", "object", "model", "usage"}


def message_of(value: Any) -> Message:
    if not isinstance(value, dict):
        raise BadRow("a message is not an object")
    fields = {field_name(key): part for key, part in value.items() if not is_null(part)}
    speaker = field_name(fields.get("role", fields.get("from", "")))
    if speaker not in _ROLES:
        raise BadRow("a message has an unknown role" if speaker else "a message has no role")
    content, calls = fields.get("content", fields.get("value")), fields.get("tool_calls") or fields.get("function_call")
    if speaker in ("function_call", "tool_call"):
        content, calls = None, content
    if _ROLES[speaker] == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = as_json(content)
    message: Message = {"role": _ROLES[speaker], "content": text_of(content)}
    message |= {key: str(fields[key]) for key in ("name", "tool_call_id") if key in fields}
    if calls := _listed(calls):
        message["tool_calls"] = [_call(call) for call in calls]
    if reasoning := next((fields[key] for key in REASONING if fields.get(key)), None):
        message |= dict.fromkeys(REASONING, text_of(reasoning))  # Each template knows one of the names.
    if any(field_name(fields.get(key)) in _UNFINISHED for key in ENDINGS):
        message[CUT_OFF] = True
    if any(fields.get(flag) in (0, False) for flag in ("weight", "loss", "train")):
        message[UNSUPERVISED] = True
    return message


def text_of(content: Any) -> str:
    """Return a message's content as text. Parts are joined by line breaks, as in vLLM."""
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    if isinstance(content, dict):
        if content.get("type", "text") not in _TEXT_PARTS or not isinstance(content.get("text"), str):
            kind = str(content.get("type", ""))
            raise BadRow("content that is not text" + (f", but {kind}" if re.fullmatch("[a-z_]{1,20}", kind) else ""))
        return content["text"]
    return "" if content is None else str(content)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _are_parts(content: Any) -> bool:
    """Return whether content consists of text or media parts, rather than being a tool's structured result."""
    parts = content if isinstance(content, list) else [content]
    return bool(parts) and all(isinstance(p, dict) and p.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS) for p in parts)


def tools_of(value: Any) -> list[Any] | None:
    tools = _listed(value)
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools are not a list of objects")
    return [{"type": "function", "function": t} if "name" in t and "type" not in t else t for t in tools] or None


def _listed(value: Any) -> list[Any]:
    value = unpacked(value)
    return value if isinstance(value, list) else [value] if value else []


def _call(call: Any) -> dict[str, Any]:
    """Normalise a tool call, with its arguments parsed as servers do. Arguments that do not parse stay text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    parsed = {"name": function["name"], "arguments": unpacked(function.get("arguments") or {})}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": parsed}


def logged_reply(reply: Any, fields: dict[str, Any], is_request: bool) -> list[Message]:
    """Return a logged reply's messages; none if it failed, was streamed or is unreadable. `fields` lie beside it."""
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
    """Return whether a reply is a response of the completions API, which applies no template."""
    choices = _body(reply).get("choices")
    listed = choices if isinstance(choices, list) else []
    return any(isinstance(choice, dict) and "text" in choice and "message" not in choice for choice in listed)


def reply_of(choice: Any) -> Message:
    """Convert a choice of an OpenAI chat or completion response to an assistant message."""
    message = choice.get("message", {"content": choice.get("text")}) if isinstance(choice, dict) else None
    if not isinstance(message, dict):
        raise BadRow("the response holds no message")
    return message_of(message | {"role": "assistant", "finish_reason": choice.get("finish_reason")})


def _body(reply: Any) -> dict[str, Any]:
    response = unpacked(reply)
    body = unpacked(response.get("body", response)) if isinstance(response, dict) else None
    return body if isinstance(body, dict) else {}
