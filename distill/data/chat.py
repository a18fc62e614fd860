"""Applies a chat template, to get the text that a server builds for a turn and the text that the model writes next."""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from distill import UserError, first_line, shared_length
from distill.data.conversation import Chat, Message
from distill.data.messages import CUT_OFF, REASONING, as_json
from distill.data.rows import BadRow

_DATE = datetime(2025, 1, 1)  # Templates can read the clock, which would change the ids overnight.
_MARK = "\ue000draftsmith\ue000"
_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Template:
    """Renders the prompts and replies of a chat as text, with a chat template and its arguments."""

    tokenizer: Any
    options: dict[str, Any] = field(default_factory=dict)
    text: str | None = None  # In place of the tokenizer's own.

    @cached_property
    def source(self) -> str:
        """Return the template's Jinja source, which is empty for a base model."""
        return str(self.text or self.tokenizer.chat_template or "")

    def applies(self, chat: Chat) -> bool:
        """Return whether a chat needs the template. Base models, completion requests and templated text do not."""
        if chat.raw or not self.source:
            return False
        first, (opening, ending) = chat.messages[0]["content"].strip(), self._frame
        templated = bool(opening and ending) and first.startswith(opening)
        if templated and not first.endswith(ending):
            raise BadRow("templated text that does not end where a reply begins", "Give its messages instead.")
        return not templated

    def prompt(self, chat: Chat, count: int) -> str:
        """Render the first `count` messages as the text that the model reads before it replies."""
        if self.applies(chat):
            return self._render(chat, chat.messages[:count], True)
        return "\n\n".join(message["content"] for message in chat.messages[:count])

    def reply(self, chat: Chat, count: int) -> str:
        """Render message `count` as the model wrote it, including the text that the template closes it with."""
        history, message = chat.messages[:count], chat.messages[count]
        if not self.applies(chat):
            return message["content"]
        prompt = self.prompt(chat, count)
        if prompt.rstrip().endswith(_CLOSE):  # Thinking is off.
            answer = message["content"].rpartition(_CLOSE)[2].lstrip("\n")
            message = {key: value for key, value in message.items() if key not in REASONING} | {"content": answer}
        if message.get(CUT_OFF) and _CLOSE in self.source:
            return _unfinished(prompt, message)
        whole, start = self._render(chat, [*history, message], False), len(prompt)
        if not whole.startswith(prompt):
            # The template renders finished and live turns differently, so a mark shows where the reply begins.
            marked = self._render(chat, [*history, {"role": "assistant", "content": _MARK}], False)
            start = shared_length(marked.partition(_MARK)[0], whole)
        return self._with_reasoning(prompt, whole[start:], message)

    def around_user(self) -> tuple[str, str]:
        """Return the text that the template puts before and after the content of the first user turn."""
        before, _, after = self._render(Chat([]), [{"role": "user", "content": _MARK}], True).partition(_MARK)
        return before, after

    def between_turns(self) -> tuple[str, str]:
        """Return the template's text from a reply to the next user's content, and from that towards a reply."""
        turns = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
        with suppress(BadRow, ValueError):
            _, asked, answered, live = self._render(Chat([]), turns, True).split(_MARK)
            return answered, asked[: shared_length(asked, live)]
        return "", ""

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """Return the special token that a rendered prompt begins with, and the text that it ends with."""
        with suppress(BadRow):
            before, after = self.around_user()
            return next(filter(before.startswith, map(str, self.tokenizer.get_added_vocab())), ""), after.strip()
        return "", ""

    def _with_reasoning(self, prompt: str, written: str, message: Message) -> str:
        """Put back reasoning that the template strips from a finished turn, and open it only once."""
        inline, closed, _ = message["content"].partition(_CLOSE)
        reasoning = message.get(REASONING[0]) or (inline.lstrip().removeprefix(_OPEN) if closed else "")
        opened = prompt.rstrip().endswith(_OPEN)
        if _CLOSE in written:
            return written.lstrip().removeprefix(_OPEN).lstrip("\n") if opened else written
        if opened or (reasoning and _CLOSE in self.source and reasoning.strip() not in written):
            return ("" if opened else f"{_OPEN}\n") + f"{reasoning.strip()}\n{_CLOSE}\n\n{written.lstrip()}"
        return written

    def _render(self, chat: Chat, messages: list[Message], live: bool) -> str:
        """Apply the template. If it refuses, retry with tool arguments as text, without a system turn, or both."""
        options = self.options | chat.options | {"tools": chat.tools, "add_generation_prompt": live, "tokenize": False}
        options["chat_template"] = _undated(self.tokenizer.get_chat_template(self.text, chat.tools))
        messages, refusal = [self._public(message) for message in messages], None
        for changes in ((), (_with_text_arguments,), (_without_system,), (_with_text_arguments, _without_system)):
            changed = messages
            for change in changes:
                changed = change(changed)
            try:
                return self.tokenizer.apply_chat_template(changed, **options)
            except TemplateSyntaxError as error:
                raise UserError(f"Line {error.lineno} of the chat template is not valid: {error.message}") from None
            except Exception as error:  # A template can raise anything.
                refusal = refusal or error
        raise BadRow(f"the chat template refused it ({first_line(refusal or Exception())[:80]})")

    def _public(self, message: Message) -> Message:
        unknown = message["role"] == "developer" and "developer" not in self.source
        return {k: v for k, v in message.items() if not k.startswith("_")} | ({"role": "system"} if unknown else {})


@functools.cache
def _undated(template: str) -> str:
    """Fix the date in a template by editing its source, since transformers lets no function through to it."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_DATE.strftime(call[2])), template)


def _unfinished(prompt: str, message: Message) -> str:
    """Render a reply that was cut off, perhaps in its reasoning, without the template, which would close it."""
    text, reasoning = message["content"], message.get(REASONING[0])
    if reasoning:
        text = f"{_OPEN}\n{reasoning.lstrip()}" + (f"\n{_CLOSE}\n\n{text.lstrip()}" if text else "")
    return text.removeprefix(_OPEN).lstrip("\n") if prompt.rstrip().endswith(_OPEN) else text


def as_request(chat: Chat) -> Chat:
    """Return the chat with its messages in the form that an OpenAI server takes."""
    plain = [{k: v for k, v in m.items() if not k.startswith("_") and k not in REASONING[1:]} for m in chat.messages]
    return replace(chat, messages=_with_text_arguments(plain))


def _with_text_arguments(messages: list[Message]) -> list[Message]:
    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else as_json(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    return [m | {"tool_calls": list(map(encoded, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _without_system(messages: list[Message]) -> list[Message]:
    """Move the text of each system message to the start of the next user turn."""
    kept, waiting = [], []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message["content"])
        elif message["role"] == "user":
            kept.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            kept.append(message)
    return messages if waiting else kept
