"""Converts messages and tools from any vendor's shape to the one form that chat templates take."""

import re
from collections.abc import Iterable
from typing import Any

from distill.data.conversation import CUT_OFF, MISSING, REASONING, UNSUPERVISED, Message
from distill.data.rows import BadRow, as_json, field_name, from_json, is_null, listed, pick, unpacked, without_nulls
from distill.data.vendors import VENDORS, translated
from distill.data.vendors.openai import TEXT_PARTS

ENDINGS = ("finish_reason", "stop_reason", "done_reason")

_ALIASES = {
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot"),
    "tool": ("function", "observation", "ipython", "function_response", "tool_response"),
    "system": (),
    "developer": (),
}
_ROLES = {name: role for role, names in _ALIASES.items() for name in (role, *names)}
_UNFINISHED = {reason for vendor in VENDORS for reason in vendor.unfinished}
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "video_url", "file", "input_file")
_SWITCH = re.compile(r"(?i)on|off|yes|no|true|false|none|auto|(en|dis)abled|minimal|low|medium|x?high|\{.*\}")


def messages_of(entries: Iterable[Any]) -> list[Message]:
    """Convert a conversation. Consecutive entries of the assistant are one reply, which the model wrote in one go."""
    messages: list[Message] = []
    for message in (message for entry in entries for message in _converted(entry)):
        if messages and messages[-1]["role"] == message["role"] == "assistant":
            message = _message(message, [messages.pop(), message])
        messages.append(message)
    return messages


def message_of(value: Any) -> Message:
    """Convert an entry that holds one message."""
    message, *others = _converted(value)
    if others:
        raise BadRow("an entry holds several messages")
    return message


def is_entry(value: Any) -> bool:
    """Return whether a value is meant as an entry of a conversation."""
    return isinstance(value, dict) and ("role" in value or translated(lambda v: v.entry(value)) is not None)


def is_part(value: Any) -> bool:
    """Return whether a value declares itself as a part of a message."""
    return isinstance(value, dict) and "type" in value and translated(lambda v: v.part(value)) is not None


def is_cut_off(fields: dict[str, Any]) -> bool:
    """Return whether the fields say that a reply was stopped before the model ended it."""
    holders = fields, *filter(None, map(fields.get, ("metadata", "meta_info")))
    if len(holders) == 1 and not any(key.endswith("reason") for key in fields):
        return False
    reasons = (pick(holder, key) for holder in holders for key in ENDINGS)
    # SGLang writes an object, and an SDK's enum prints with its class.
    return any(field_name(pick(each, "type") or each).rpartition(".")[2] in _UNFINISHED for each in reasons)


def _converted(entry: Any) -> list[Message]:
    """Convert one entry. The tools' results that some vendors put inside a user's turn become messages before it."""
    if not isinstance(entry := unpacked(entry), dict):
        raise BadRow("a message is not an object")
    fields = {field_name(key): value for key, value in _given(entry).items()}
    fields = _given(translated(lambda vendor: vendor.entry(fields)) or fields)
    speaker = field_name(fields.get("role", ""))
    content = fields.get("content", fields.get("refusal"))
    if speaker not in _ROLES:
        raise BadRow("a message has an unknown role" if speaker else "a message has no role")
    if _ROLES[speaker] == "tool" and isinstance(content, dict | list) and not _holds_parts(content):
        content = as_json(content)
    parts = _parts(content)
    results = [message_of(part) for part in parts if "role" in part]
    if results and all("role" in part or not part for part in parts):
        return results
    own = {"reasoning": reasoning_in(fields), "tool_calls": fields.get("tool_calls") or fields.get("function_call")}
    is_unsupervised = any(fields.get(flag) in (0, False) for flag in ("weight", "loss_weight", "loss", "train"))
    own |= {UNSUPERVISED: is_unsupervised, MISSING: fields.get(MISSING)}
    header = fields | {"role": _ROLES[speaker], CUT_OFF: is_cut_off(fields)}
    return [*results, _message(header, [own, *(part for part in parts if "role" not in part)])]


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not is_null(value)}


def _message(header: Message, parts: list[Message]) -> Message:
    """Build a message from its role, name and ending, and the parts that hold the rest. Lines join them, as in vLLM."""
    texts = [part["content"] for part in parts if part.get("content") or part.keys() == {"content"}]
    message: Message = {"role": header["role"], "content": "\n".join(map(text_of, texts))}
    message |= {key: str(header[key]) for key in ("name", "tool_call_id") if key in header}
    if calls := [call for part in parts for call in listed(part.get("tool_calls"))]:
        message["tool_calls"] = list(map(_call, calls))
    if reasoning := [part["reasoning"] for part in parts if part.get("reasoning")]:
        message |= dict.fromkeys(REASONING, text_of(reasoning))
    marks = {key: next((part[key] for part in parts if part.get(key)), None) for key in (UNSUPERVISED, MISSING)}
    is_thinking = message["content"].lstrip().startswith("<think>") and "</think>" not in message["content"]
    is_cut = header["role"] == "assistant" and (header.get(CUT_OFF) or is_thinking)
    return message | {key: value for key, value in ({CUT_OFF: is_cut} | marks).items() if value}


def reasoning_in(fields: dict[str, Any]) -> Any:
    """Return the reasoning among some fields. One of that name may also hold a setting, which no model wrote."""
    texts = (value for key in REASONING if isinstance(value := fields.get(key), str | list) and value)
    blocks = (block for key in ("thinking_blocks", "reasoning_details") for block in listed(fields.get(key)))
    in_blocks = [text for block in blocks if (text := pick(block, "thinking") or pick(block, "text"))]
    return next((text for text in texts if isinstance(text, list) or not _SWITCH.fullmatch(text)), in_blocks)


def _parts(content: Any) -> list[Message]:
    if isinstance(content, list):
        return [part for each in content for part in _parts(each) or [{"content": ""}]]
    if not isinstance(content, dict):
        return [] if content is None else [{"content": str(content)}]
    given = _given(content)
    if (part := translated(lambda vendor: vendor.part(given))) is None:
        kind = str(given.get("type", next(iter(given), "")))
        raise BadRow("content that is not text" + (f", but {kind}" if re.fullmatch("[A-Za-z_]{1,24}", kind) else ""))
    return [part]


def text_of(content: Any) -> str:
    """Return content that holds only text, as one string."""
    if isinstance(content, str):
        return content
    parts = [part for part in _parts(content) if part]
    if any(part.keys() != {"content"} for part in parts):
        raise BadRow("content that is not text")
    return "\n".join(text_of(part["content"]) for part in parts)


def _holds_parts(content: Any) -> bool:
    """Return whether content consists of text or media parts, rather than being a tool's structured result."""

    def is_one(part: Any) -> bool:
        is_vendors = pick(part, "functionResponse") or (pick(part, "type") == "document" and pick(part, "source"))
        return isinstance(part, dict) and bool(is_vendors or part.get("type") in (*TEXT_PARTS, *_MEDIA_PARTS))

    return bool(content) and all(map(is_one, content if isinstance(content, list) else [content]))


def _call(call: Any) -> dict[str, Any]:
    """Normalise a tool call, with its arguments parsed as servers do. Arguments that do not parse stay text."""
    call = unpacked(call)
    function = (call.get("function") or call.get("custom") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    arguments: Any = next(filter(None, map(function.get, ("arguments", "args", "parameters", "input"))), {})
    parsed = {"name": function["name"], "arguments": from_json(arguments)}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": parsed}


def tools_of(value: Any) -> list[Any] | None:
    """Convert a list of tools to OpenAI's chat form. A vendor's built-in tool has no such form, and stays as it is."""
    tools = list(map(unpacked, listed(value)))
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools are not a list of objects")
    # In a schema, only a default or a constant can be null. Other nulls come from a table, which adds those too.
    tools = without_nulls(tools) if _has_stray_null(tools) else tools
    return [converted for tool in tools for converted in _tools(tool)] or None


def _tools(tool: dict[str, Any]) -> list[Any]:
    functions = None if "function" in tool else translated(lambda vendor: vendor.tools(tool))
    if functions is None and "name" in tool and "function" not in tool and tool.get("type", "function") == "function":
        functions = [{key: value for key, value in tool.items() if key != "type"}]
    return [tool] if functions is None else [{"type": "function", "function": function} for function in functions]


def _has_stray_null(value: Any) -> bool:
    if isinstance(value, dict):
        return any(key not in ("default", "const") if v is None else _has_stray_null(v) for key, v in value.items())
    return isinstance(value, list) and any(map(_has_stray_null, value))
