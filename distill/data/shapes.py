"""Builds the conversation that a row holds, whatever its shape."""

import itertools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from distill.data.constraints import constraints_in, phrase
from distill.data.conversation import MISSING, Chat, Message, Turn
from distill.data.fields import Found, find_fields, holds_messages
from distill.data.material import documents_of, material_left_out, with_material
from distill.data.messages import message_of, messages_of, text_of, tools_of
from distill.data.pictures import RowImages
from distill.data.prefill import FLAG, continues_another_turn, prefilled
from distill.data.responses import completed, is_completion, is_response, logged_reply, read_reply
from distill.data.rows import BadRow, as_flag, as_json, listed, pick, require_shallow, unpacked
from distill.data.threads import as_id, thread_of
from distill.data.vendors.base import MEDIA, SAMPLING
from distill.images import Images

_RENDERER_OPTIONS = {"conversation", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt"}
_SWITCHES = ["reasoning_effort", "enable_thinking"]
_BEGINS_AS_MESSAGES = re.compile(r"""\s*(\{\s*["']messages["']\s*:\s*)?\[\s*\{\s*["'](role|content|from)["']\s*:""")

Content = Chat | tuple[Turn, ...]


class Row(NamedTuple):
    content: Content
    category: str | None
    sampling: dict[str, float]  # The settings that it was logged with.
    reply_fault: BadRow | None = None  # Why its logged response gives no reply.
    conversation: str | None = None  # The id of the conversation, session or thread that the row names.
    lost: frozenset[str] = frozenset()  # Phrases for what shaped the request, and does not reach the model.


def parse(row: Any, field_map: Mapping[str, str]) -> tuple[Content, str | None]:
    """Return a row's content and category, or raise `BadRow`."""
    return parse_row(row, field_map)[:2]


def parse_chat(messages: Sequence[Any], tools: Any = None, images: Images | None = None) -> Chat:
    """Convert the messages and tools that a program passes, entry by entry, or raise `BadRow`."""
    if images:
        messages = RowImages(images, Path(), {}).taken_from(list(messages))
    return Chat(list(map(message_of, messages)), tools=tools_of(tools and list(tools)))


def parse_row(row: Any, field_map: Mapping[str, str]) -> Row:
    """Return all that a row holds, or raise `BadRow`."""
    if isinstance(row, BadRow):
        raise row
    require_shallow(row)
    if not isinstance(row, dict | list | str):
        raise BadRow("not an object, a list of messages or a string")
    fields = row if isinstance(row, dict) else {"prompt": row}
    found = find_fields(fields, field_map)
    category = text_of(found.ours.get("category")).strip() or None
    content = _request(found)
    fault = None
    lost = constraints_in(found)
    if isinstance(content, Chat):
        lost |= _left_out(content, found)
        try:
            content = _answered(content, found)
        except BadRow as reason:
            fault = reason
        if not content.openings or not any(m["role"] == "user" and m["content"].strip() for m in content.messages):
            raise BadRow("empty prompt")
    thread = as_id(found.ours.get("conversation_id")) if "conversation_id" in field_map else thread_of(fields)
    phrases = frozenset(map(phrase, lost))
    return Row(content, category, _sampling(found.all), reply_fault=fault, conversation=thread, lost=phrases)


def _left_out(chat: Chat, found: Found) -> set[str]:
    """Return the names of the fields that belong in a row's prompt, and are not in its chat."""
    return material_left_out(chat, found) | ({FLAG} if continues_another_turn(chat, found) else set())


def _request(found: Found) -> Content:
    """Build a row's conversation, without the reply that it may hold in a field of its own."""
    kind = found.kind
    ours = found.ours
    fields = found.all
    if kind is None or (kind == "input" and "context" in fields and "input" not in fields):
        if "custom_id" in fields:
            raise BadRow("a response without its request")
        names = ", ".join(repr(name[:30]) for name in itertools.islice(fields, 8))
        fix = f"Its fields are {names}. Set data.fields.prompt=<name> (eval.fields.prompt for eval.path)."
        raise BadRow("no prompt field, or an empty one", fix)
    value = unpacked(ours[kind])
    if isinstance(value, str) and _BEGINS_AS_MESSAGES.match(value) and not re.search(r"[\]}]\s+\w", value):
        raise BadRow("a list of messages that does not parse", "A spreadsheet may have cut the cell. Use JSONL.")
    if kind in ("prompt", "input") and isinstance(ours[kind], str) and not holds_messages(value):
        value = ours[kind]  # A prompt may well be JSON.
    if kind == "prompt_ids" or (isinstance(value, list) and value and isinstance(value[0], int)):
        return _token_turns(value, ours)
    raw = kind == "prompt" and "prompt" in fields and (found.is_request or is_completion(ours.get("reply")))
    chat = _chat(kind, value, found)
    raw = fields.get("_raw", raw) and not holds_messages(value)
    if raw and chat.pending:
        raise BadRow("a completion request with several prompts", "Give each a row of its own.")
    messages = [*_system(ours.get("system"), chat.messages), *chat.messages]
    if messages and (missing := fields.get(MISSING) or (listed(ours.get("images")) and MEDIA)):
        messages[0] = messages[0] | {MISSING: missing}
    return Chat(messages, chat.pending, tools_of(ours.get("tools")), _template_arguments(fields), raw)


def _answered(chat: Chat, found: Found) -> Chat:
    """Add the row's reply to its chat. Raise `BadRow` if it logs a response that gives none."""
    messages = chat.messages
    reply = found.ours.get("reply")
    if not messages or messages[-1]["role"] != "assistant":
        added = [] if reply is None or chat.pending else read_reply(reply, found.all, found.is_request)
        return replace(chat, messages=[*messages, *added])
    if begun := prefilled(chat, found):
        return begun
    if reply is not None and (found.is_request or is_response(reply)):
        said = logged_reply(reply, found.all, found.is_request)
        is_copy = [message["content"] for message in said] == [messages[-1]["content"]]
        return replace(chat, messages=[*messages[:-1], *said] if is_copy else messages[:-1])
    return replace(chat, messages=completed(messages, found.all))


def _system(value: Any, messages: list[Message]) -> list[Message]:
    """Convert the system text that stands beside the messages, unless they repeat it."""
    if value is None:
        return []
    blocks = unpacked(value)
    if isinstance(blocks, list) and all(pick(block, "text") or pick(block, "cachePoint") for block in blocks):
        value = blocks or value
    added = messages_of(value) if isinstance(value, list) and holds_messages(value) else [_said("system", value)]
    present = {message["content"].strip() for message in messages if message["role"] in ("system", "developer")}
    return [message for message in added if message["content"].strip() not in present]


def _template_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    options = unpacked(fields.get("chat_template_kwargs") or {})
    if isinstance(options, dict) and FLAG in options:  # It describes the last message, and no other turn.
        options = {key: value for key, value in options.items() if key not in (FLAG, "add_generation_prompt")}
    if not isinstance(options, dict) or _RENDERER_OPTIONS & options.keys():
        raise BadRow("chat_template_kwargs is not an object of template arguments")
    beside = {key: as_flag(fields[key]) for key in _SWITCHES if key in fields}
    if "documents" in fields and (documents := documents_of(fields["documents"])):
        beside["documents"] = documents
    return beside | options


def _sampling(fields: dict[str, Any]) -> dict[str, float]:
    found = {}
    if "repeat_penalty" in fields:  # llama.cpp's name.
        fields = {"repetition_penalty": fields["repeat_penalty"]} | fields
    for name in fields.keys() & SAMPLING:
        with suppress(ValueError):  # A table holds numbers as text, perhaps with a decimal comma.
            text = unicodedata.normalize("NFKC", str(fields[name]))
            found[name] = float(text if name == "top_k" else text.replace(",", "."))  # Only top_k reaches thousands.
    return {name: value for name, value in found.items() if math.isfinite(value)}


def _chat(kind: str, value: Any, found: Found) -> Chat:
    fields = found.all
    if isinstance(value, list):
        if value and kind != "messages" and all(isinstance(turn, str) for turn in value):
            return Chat([_said("user", value[0])], tuple(value[1:]))
        return Chat(messages_of(value))
    if isinstance(value, dict) and holds_messages([value]):
        return Chat(messages_of([value]))
    if isinstance(value, dict) and not all(str(key).isdigit() for key in value):
        fix = f"Give the prompt's path, as in data.fields.prompt={kind}.{str(next(iter(value)))[:30]}."
        raise BadRow(f"{kind} is an object with no messages in it", fix)
    if isinstance(value, dict):
        raise BadRow(f"{kind} has the wrong type", 'From pandas, save it with orient="records".')
    if kind in ("messages", "turns"):
        raise BadRow(f"{kind} is not a list", "If it holds the prompt's text, name it in data.fields.prompt.")
    context = found.ours.get("input", []) if kind == "prompt" else []
    parts = [value, *(context if isinstance(context, list) else [context])]
    if isinstance(context, list) and all(isinstance(part, int) for part in context) and "input" not in fields:
        parts = [value]  # Ollama's context is token ids.
    text = "\n\n".join(as_json(part) if isinstance(part, dict) else text_of(part) for part in parts)
    return Chat([*_history(fields), _said("user", with_material(text, found) if text.strip() else text)])


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": text_of(content)}


def _history(fields: dict[str, Any]) -> list[Message]:
    """Convert Alpaca's `history` field, which holds earlier turns as pairs, to messages."""
    pairs = unpacked(fields.get("history", []))
    if not isinstance(pairs, list) or not all(
        isinstance(p, dict) or (isinstance(p, list) and len(p) == 2) for p in pairs
    ):
        raise BadRow("history is not a list of pairs or messages")
    entries = ([pair] if isinstance(pair, dict) else map(_said, ("user", "assistant"), pair) for pair in pairs)
    return messages_of(itertools.chain(*entries))


def _token_turns(tokens: Any, found: dict[str, Any]) -> tuple[Turn, ...]:
    ids = _ids(tokens)
    if "mask" not in found:
        return (Turn(ids, _ids(found["reply_ids"]) if "reply_ids" in found else None),)
    mask = _ids(found["mask"])
    if len(mask) != len(ids):
        raise BadRow("the mask and the ids differ in length")
    ignored = -100 if min(mask, default=0) < 0 else 0
    turns = []
    start = 0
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
