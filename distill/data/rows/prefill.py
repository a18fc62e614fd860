"""Recognises a request that ends with the start of the assistant's reply, which the model then continues."""

import re
from dataclasses import replace
from typing import Any

from distill.data.conversation import PREFILL, REASONING, Chat, Message
from distill.data.rows.fields import Found
from distill.data.rows.images import RowImages
from distill.data.rows.messages import parse_messages
from distill.data.rows.responses import is_response, reply_if_any
from distill.data.values import as_flag, as_list, field_name, from_json, pick, unpack
from distill.data.vendors import WORDS
from distill.data.vendors.base import REQUEST_KEYS

CONTINUE_FLAG = "continue_final_message"
_ON = ("true", "1", "1.0", "yes", "content", "reasoning_content")  # llama.cpp also takes the field to continue.
_BARE_REQUEST = {*REQUEST_KEYS, "messages", *WORDS.request_options}
_FINISHED = re.compile(r"""([.!?。}\]]["')*]*|\n```)\s*$""")


def split_prefill(chat: Chat, found: Found, images: RowImages | None) -> Chat | None:
    """Turn a chat's last message, the assistant's, into a prefill. Return None if it is a whole reply.

    The reply that continues it is added too, if the row holds one.
    """
    *history, last = chat.messages
    entries = as_list(found.ours.get(found.kind or ""))
    if len(entries) > 1 and _is_marked(entries[-2]) and len(parse_messages(entries[-2:], images)) == 1:
        (start,) = parse_messages(entries[-2:-1], images)  # The log has put the response after the prefill.
        (rest,) = parse_messages(entries[-1:], images)
        return append_reply(_open_prefill(chat, history, start), rest)
    flag = _continue_flag(found)
    is_declared = bool(flag) or any(map(_is_marked, entries[-1:])) or _is_open_item(entries, found)
    if last.get("tool_calls") or not (is_declared or (flag is None and _was_sent(last, found))):
        return None
    reply = found.ours.get("reply")
    said = [] if reply is None else reply_if_any(reply, found.all, found.is_request)
    if said and not is_declared and _is_copy(last, said[0]):
        return None
    opened = _open_prefill(chat, history, last)
    return append_reply(opened, said[0]) if len(said) == 1 else opened


def append_reply(chat: Chat, reply: Message) -> Chat:
    """Add a reply to a chat. After a prefill, keep only what the model wrote, since some servers repeat the prefill."""
    start = chat.prefill(len(chat.messages) - 1)
    if not start:
        return replace(chat, messages=[*chat.messages, reply])
    whole = start["content"] + reply["content"]
    if not isinstance(from_json(whole), dict | list):  # In JSON, a bracket may well follow the same bracket.
        reply = reply | {"content": reply["content"].removeprefix(start["content"])}
    if "reasoning" in reply:
        reply = reply | dict.fromkeys(REASONING, reply["reasoning"].removeprefix(start.get("reasoning", "")))
    return replace(chat, messages=[*chat.messages[:-1], reply | {PREFILL: start}])


def request_flags(chat: Chat) -> dict[str, bool]:
    """Return the fields that make a chat server continue the chat's last message, if that is a prefill."""
    return {CONTINUE_FLAG: True, "add_generation_prompt": False} if chat.prefill(len(chat.messages) - 1) else {}


def continues_another_turn(chat: Chat, found: Found) -> bool:
    """Return whether a request has the model go on with a message that is not the assistant's."""
    return bool(_continue_flag(found)) and any(message["role"] != "assistant" for message in chat.messages[-1:])


def _continue_flag(found: Found) -> bool | None:
    flag = found.all.get(CONTINUE_FLAG)
    if flag is None and "chat_template_kwargs" in found.all:
        flag = pick(found.all["chat_template_kwargs"], CONTINUE_FLAG)
    return flag if flag is None else field_name(flag) in _ON


def _open_prefill(chat: Chat, history: list[Message], last: Message) -> Chat:
    start = {key: value for key, value in last.items() if key in ("role", "content", *REASONING)}
    if not start["content"] and "reasoning" not in start:
        return replace(chat, messages=history)
    return replace(chat, messages=[*history, {PREFILL: start}]).request(len(history))


def _is_marked(entry: Any) -> bool:
    """Return whether a message calls itself a prefill."""
    entry = unpack(entry)
    if not isinstance(entry, dict) or entry.get("role") != "assistant":
        return False
    return as_flag(next(filter(None, map(entry.get, WORDS.prefill_flags)), None)) is True


def _is_open_item(entries: list[Any], found: Found) -> bool:
    """Return whether a request's input ends with an unfinished item."""
    return found.kind == "input" and any(pick(e, "status") in WORDS.prefill_statuses for e in entries[-1:])


def _was_sent(last: Message, found: Found) -> bool:
    """Return whether a server was sent the last message. A data set has its reply in the same place.

    It was if the row logs a request and its response, or is a request in an envelope, as in a batch file. A row that is
    nothing but a request counts only if the message does not end like a sentence, JSON or a block of code.
    """
    fields = found.all
    reply = found.ours.get("reply")
    has_limit = fields.keys() >= {"model", "max_tokens"}  # Some APIs require both, and a data set rarely has them.
    if reply is not None:
        return found.is_request or has_limit or is_response(reply)
    if not fields.keys().isdisjoint((*WORDS.endings, "usage")):
        return False
    if found.is_request:
        return not fields.keys().isdisjoint(WORDS.request_marks)
    return has_limit and fields.keys() <= _BARE_REQUEST and not _FINISHED.search(last["content"][-16:])


def _is_copy(last: Message, reply: Message) -> bool:
    """Return whether a log has put the response among the messages too, perhaps without its reasoning."""
    first, second = (message["content"].rpartition("</think>")[2].strip() for message in (last, reply))
    return first == second and (bool(first) or last["content"] == reply["content"])
