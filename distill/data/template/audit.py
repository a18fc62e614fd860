"""Checks that each piece of a conversation is in its rendered text, and only once.

Two checks are made. A copy of the conversation with a mark for each piece shows what the template drops or repeats in
any conversation of that shape. Then each real piece is looked for, which shows what depends on the words themselves.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from distill.data.conversation import CUT_OFF, IMAGE_MARK, REASONING, Chat, Message
from distill.data.template.forms import mark, marked_call, marked_tool
from distill.data.template.text import Template
from distill.data.template.thinking import Thinking
from distill.data.values import BadRow, as_json, as_list

Piece = tuple[str, str]  # Its kind, and its text.


_KINDS = {"system": "system text", "developer": "system text", "user": "user text", "tool": "tool results"}
_TOOLS = "tools"
_CALLS = "tool calls"
_REASONING = "reasoning"
_DOCUMENTS = "documents"
NO_REASONING = f"{_REASONING} not rendered"
THINKING_OFF = "reasoning left out, as the template has thinking off"
_NO_TEMPLATE = "roles not rendered, as the target has no chat template"


class _MessageShape(NamedTuple):
    role: str
    has_text: bool
    calls: int
    has_reasoning: bool


_Shape = tuple[_MessageShape, ...]


class Audit:
    """Finds what a template loses. Each loss is a phrase, under which data.json counts it."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._shape_losses = functools.lru_cache(maxsize=1024)(self._marked_copy_losses)

    def prompt_losses(self, chat: Chat, count: int, text: str) -> set[str]:
        """Return what `text`, the prompt of the first `count` messages, loses. History may lose its reasoning."""
        history = chat.messages[:count]
        found = [piece for message in history for piece in _pieces(message, self._answer(message), "earlier replies")]
        functions = (tool["function"] for tool in chat.tools or () if isinstance(tool.get("function"), dict))
        found += [
            (_DOCUMENTS, max(_leaves(each), key=len, default="")) for each in as_list(chat.options.get(_DOCUMENTS))
        ]
        lost = _missing_pieces([*found, *((_TOOLS, str(function.get("name", ""))) for function in functions)], text)
        if self.template.applies(chat):
            return lost | self._shape_losses(_shape(history, with_reasoning=False), bool(chat.tools), _settings(chat))
        return lost | ({_NO_TEMPLATE} if count > 1 and not self.template.jinja else set())

    def reply_losses(self, chat: Chat, count: int, *, ending: str, text: str) -> set[str]:
        """Return what `text` loses of message `count`. `ending` is the end of its prompt."""
        message = chat.messages[count]
        tags = self.template.applies(chat) and self.template.tags
        thinking = Thinking(tags, ending) if tags else None
        reasoning, answer = thinking.split(message) if thinking else (message.get("reasoning", ""), message["content"])
        lost = _missing_pieces([(_REASONING, reasoning), *_pieces(message, answer, "text")], text)
        if self.template.applies(chat):
            reply = message | {"content": answer, "reasoning": reasoning.strip()}
            shape = _shape([{"role": "user", "content": "a"}, reply], with_reasoning=True)
            lost |= self._shape_losses(shape, bool(chat.tools), _settings(chat))
        if thinking and thinking.is_off and reasoning.strip():
            return lost - {NO_REASONING} | {THINKING_OFF}
        return lost

    def _answer(self, message: Message) -> str:
        if message["role"] != "assistant" or not self.template.tags:
            return message["content"]
        if message.get(CUT_OFF):  # It may hold nothing but reasoning.
            return ""
        return message["content"].rpartition("</think>")[2].rpartition(self.template.tags.close.strip())[2]

    def _marked_copy_losses(self, shape: _Shape, has_tools: bool, options: str) -> set[str]:
        """Render a conversation of this shape, and count each mark. If it ends in a reply, look only at that."""
        kinds: list[str] = []

        def new_mark(kind: str) -> str:
            kinds.append(kind)
            return mark(len(kinds) - 1)

        tools = [marked_tool(new_mark(_TOOLS))] if has_tools else None
        messages = []
        is_reply = shape[-1].role == "assistant"
        for role, has_text, calls, has_reasoning in shape:
            last_start = len(kinds)
            kind = _KINDS.get(role, "text" if is_reply else "earlier replies")
            message: Message = {"role": role, "content": new_mark(kind) if has_text else ""}
            if calls:
                message["tool_calls"] = [marked_call(new_mark(_CALLS)) for _ in range(calls)]
            if role == "tool":
                message |= {"tool_call_id": "call00000", "name": "find"}
            if has_reasoning:
                message |= dict.fromkeys(REASONING, new_mark(_REASONING))
            messages.append(message)
        chat = Chat(messages, tools=tools, options=json.loads(options))
        try:
            text = self.template.reply(chat, 1) if is_reply else self.template.prompt(chat, len(messages))
        except BadRow:  # It takes the real conversation, so it depends on words that the copy lacks.
            return set()
        numbers = range(last_start if is_reply else 0, len(kinds))
        counts = ((kinds[number], text.count(mark(number))) for number in numbers)
        return {f"{kind} {'rendered twice' if times else 'not rendered'}" for kind, times in counts if times != 1}


def _settings(chat: Chat) -> str:
    """Return the template's arguments as JSON, without the documents, which differ from row to row."""
    return as_json({name: value for name, value in chat.options.items() if name != _DOCUMENTS})


def _shape(messages: list[Message], with_reasoning: bool) -> _Shape:
    return tuple(
        _MessageShape(
            role=message["role"],
            has_text=bool(message["content"].strip()),
            calls=len(message.get("tool_calls", ())),
            has_reasoning=with_reasoning and bool(message.get("reasoning")),
        )
        for message in messages
    )


def _pieces(message: Message, text: str, reply_kind: str) -> Iterator[Piece]:
    yield from ((_KINDS.get(message["role"], reply_kind), piece) for piece in IMAGE_MARK.split(text)[::2])
    for call in message.get("tool_calls", ()):
        yield from ((_CALLS, leaf) for leaf in _leaves(call["function"]))


def _leaves(value: Any) -> Iterator[str]:
    """Yield the strings and whole numbers in a value. Templates spell the other values in different ways."""
    if isinstance(value, dict | list):
        yield from (leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(part))
    elif isinstance(value, str) or type(value) is int:
        yield str(value)


def _missing_pieces(pieces: list[Piece], text: str) -> set[str]:
    changed = [(kind, piece) for kind, piece in pieces if piece.strip() not in text]
    letters = _letters(text) if changed else ""
    return {f"{kind} not rendered" for kind, piece in changed if _letters(piece) not in letters}


def _letters(text: str) -> str:
    """Keep a text's letters and digits, which survive the quoting of JSON and a tokenizer's normalisation."""
    text = re.sub(r"\\+u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text)
    return re.sub(r"\\+[bfnrt]|\W", "", unicodedata.normalize("NFKC", text)).casefold()
