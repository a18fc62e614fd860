"""Converts messages and tools from any vendor's shape to the one form that chat templates take."""

import re
from collections.abc import Iterable
from typing import Any

from distill.data.conversation import CUT_OFF, MISSING, REASONING, UNSUPERVISED, Message
from distill.data.rows.images import RowImages
from distill.data.values import BadRow, as_json, as_list, drop_nulls, field_name, from_json, is_null, pick, unpack
from distill.data.vendors import VENDORS, WORDS, ask_vendors
from distill.data.vendors.base import IMAGE

_ROLES = {
    name: role
    for role in ("user", "assistant", "tool", "system", "developer")
    for name in (role, *WORDS.roles.get(role, ()))
}
_ENDING_SUFFIXES = tuple({ending.rpartition("_")[2] for ending in WORDS.endings})
_LOSS_FLAGS = ("weight", "loss_weight", "loss", "train")  # How fine-tuning data sets switch a turn's loss off.
_SWITCH = re.compile(r"(?i)on|off|yes|no|true|false|none|auto|(en|dis)abled|minimal|low|medium|x?high|\{.*\}")


def parse_messages(entries: Iterable[Any], images: RowImages | None = None) -> list[Message]:
    """Convert a conversation. Consecutive entries of the assistant are one reply, which the model wrote in one go.

    Without `images`, an image part is content that is not text.
    """
    messages: list[Message] = []
    for message in (message for entry in entries for message in _parse_entry(entry, images)):
        if messages and messages[-1]["role"] == message["role"] == "assistant":
            message = _build_message(message, [messages.pop(), message])
        messages.append(message)
    return messages


def parse_message(value: Any, images: RowImages | None = None) -> Message:
    """Convert an entry that holds one message."""
    message, *others = _parse_entry(value, images)
    if others:
        raise BadRow("an entry holds several messages")
    return message


def is_entry(value: Any) -> bool:
    """Return whether a value is meant as an entry of a conversation."""
    return isinstance(value, dict) and ("role" in value or ask_vendors(lambda v: v.entry(value)) is not None)


def is_part(value: Any) -> bool:
    """Return whether a value declares itself as a part that a reply can have."""
    if not isinstance(value, dict) or "type" not in value:
        return False
    part = ask_vendors(lambda vendor: vendor.part(value))
    return part is not None and IMAGE not in part


def is_cut_off(fields: dict[str, Any]) -> bool:
    """Return whether the fields say that a reply was stopped before the model ended it."""
    holders = fields, *filter(None, map(fields.get, WORDS.ending_holders))
    if len(holders) == 1 and not any(key.endswith(_ENDING_SUFFIXES) for key in fields):
        return False
    reasons = (pick(holder, key) for holder in holders for key in WORDS.endings)
    # SGLang writes an object, and an SDK's enum prints with its class.
    return any(field_name(pick(each, "type") or each).rpartition(".")[2] in WORDS.unfinished for each in reasons)


def _parse_entry(entry: Any, images: RowImages | None) -> list[Message]:
    """Convert one entry. The tools' results that some vendors put inside a user's turn become messages before it."""
    entry = unpack(entry)
    if not isinstance(entry, dict):
        raise BadRow("a message is not an object")
    if images and entry.get("role") == "user":
        entry = images.take_message_columns(entry)
    fields = {field_name(key): value for key, value in _drop_null_fields(entry).items()}
    fields = _drop_null_fields(ask_vendors(lambda vendor: vendor.entry(fields)) or fields)
    speaker = field_name(fields.get("role", ""))
    content = fields.get("content", fields.get("refusal"))
    if speaker not in _ROLES:
        raise BadRow("a message has an unknown role" if speaker else "a message has no role")
    if _ROLES[speaker] == "tool" and isinstance(content, dict | list) and not _holds_parts(content, images):
        content = as_json(content)
    parts = _parse_parts(content, images)
    results = [parse_message(part, images) for part in parts if "role" in part]
    if results and all("role" in part or not part for part in parts):
        return results
    own = {
        "reasoning": find_reasoning(fields),
        "tool_calls": fields.get("tool_calls") or fields.get("function_call"),
        UNSUPERVISED: any(fields.get(flag) in (0, False) for flag in _LOSS_FLAGS),
        MISSING: fields.get(MISSING),
    }
    header = fields | {"role": _ROLES[speaker], CUT_OFF: is_cut_off(fields)}
    return [*results, _build_message(header, [own, *(part for part in parts if "role" not in part)])]


def _drop_null_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not is_null(value)}


def _build_message(header: Message, parts: list[Message]) -> Message:
    """Build a message from its role, name and ending, and the parts that hold the rest. Lines join them, as in vLLM."""
    texts = [part["content"] for part in parts if part.get("content") or part.keys() == {"content"}]
    message: Message = {"role": header["role"], "content": "\n".join(map(parse_text, texts))}
    message |= {key: str(header[key]) for key in ("name", "tool_call_id") if key in header}
    if calls := [call for part in parts for call in as_list(part.get("tool_calls"))]:
        message["tool_calls"] = list(map(_parse_call, calls))
    if reasoning := [part["reasoning"] for part in parts if part.get("reasoning")]:
        message |= dict.fromkeys(REASONING, parse_text(reasoning))
    marks = {key: next((part[key] for part in parts if part.get(key)), None) for key in (UNSUPERVISED, MISSING)}
    is_thinking = message["content"].lstrip().startswith("<think>") and "</think>" not in message["content"]
    is_cut = header["role"] == "assistant" and (header.get(CUT_OFF) or is_thinking)
    return message | {key: value for key, value in ({CUT_OFF: is_cut} | marks).items() if value}


def find_reasoning(fields: dict[str, Any]) -> Any:
    """Return the reasoning among some fields. One of that name may also hold a setting, which no model wrote."""
    texts = (value for key in REASONING if isinstance(value := fields.get(key), str | list) and value)
    blocks = (block for key in WORDS.reasoning_blocks for block in as_list(fields.get(key)))
    in_blocks = [text for block in blocks if (text := pick(block, "thinking") or pick(block, "text"))]
    return next((text for text in texts if isinstance(text, list) or not _SWITCH.fullmatch(text)), in_blocks)


def _parse_parts(content: Any, images: RowImages | None = None) -> list[Message]:
    if isinstance(content, list):
        return [part for each in content for part in _parse_parts(each, images) or [{"content": ""}]]
    if not isinstance(content, dict):
        return [] if content is None else [{"content": str(content)}]
    given = _drop_null_fields(content)
    part = ask_vendors(lambda vendor: vendor.part(given))
    if part and IMAGE in part:
        if images:
            return [{"content": images.take_part(part[IMAGE])}]
        part = _drop_null_fields(part | {IMAGE: None}) if len(part) > 1 else None
    if part is None:
        kind = str(given.get("type", next(iter(given), "")))
        raise BadRow("content that is not text" + (f", but {kind}" if re.fullmatch("[A-Za-z_]{1,24}", kind) else ""))
    return [part]


def parse_text(content: Any) -> str:
    """Return content that holds only text, as one string."""
    if isinstance(content, str):
        return content
    parts = [part for part in _parse_parts(content) if part]
    if any(part.keys() != {"content"} for part in parts):
        raise BadRow("content that is not text")
    return "\n".join(parse_text(part["content"]) for part in parts)


def _holds_parts(content: Any, images: RowImages | None) -> bool:
    """Return whether content consists of text or media parts, rather than being a tool's structured result."""
    if isinstance(content, dict):
        return _is_content(content)
    return bool(content) and all(
        isinstance(part, dict) and (_is_content(part) or (images and _is_image(part))) for part in content
    )


def _is_content(part: dict[str, Any]) -> bool:
    return any(vendor.is_content(part) for vendor in VENDORS)


def _is_image(part: dict[str, Any]) -> bool:
    return IMAGE in (ask_vendors(lambda vendor: vendor.part(part)) or ())


def _parse_call(call: Any) -> dict[str, Any]:
    """Normalise a tool call, with its arguments parsed as servers do. Arguments that do not parse stay text."""
    call = unpack(call)
    function = (call.get("function") or call.get("custom") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    arguments: Any = next(filter(None, map(function.get, ("arguments", "args", "parameters", "input"))), {})
    parsed = {"name": function["name"], "arguments": from_json(arguments)}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": parsed}


def parse_tools(value: Any) -> list[Any] | None:
    """Convert a list of tools to OpenAI's chat form. A vendor's built-in tool has no such form, and stays as it is."""
    tools = list(map(unpack, as_list(value)))
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools are not a list of objects")
    # In a schema, only a default or a constant can be null. Other nulls come from a table, which adds those too.
    tools = drop_nulls(tools) if _has_stray_null(tools) else tools
    return [converted for tool in tools for converted in _parse_tool(tool)] or None


def _parse_tool(tool: dict[str, Any]) -> list[Any]:
    functions = None if "function" in tool else ask_vendors(lambda vendor: vendor.tools(tool))
    if functions is None and "name" in tool and "function" not in tool and tool.get("type", "function") == "function":
        functions = [{key: value for key, value in tool.items() if key != "type"}]
    return [tool] if functions is None else [{"type": "function", "function": function} for function in functions]


def _has_stray_null(value: Any) -> bool:
    if isinstance(value, dict):
        return any(key not in ("default", "const") if v is None else _has_stray_null(v) for key, v in value.items())
    return isinstance(value, list) and any(map(_has_stray_null, value))
