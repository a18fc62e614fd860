"""Applies a chat template, to get the text that a server builds for a turn and the text that the model writes next."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from distill import UserError, first_line, shared_length
from distill.data.conversation import CUT_OFF, PREFILL, REASONING, Chat, Message
from distill.data.template.forms import (
    FALLBACKS,
    Form,
    apply_forms,
    encode_arguments,
    expand_image_marks,
    marked_call,
    marked_tool,
    needed_forms,
    rename_developer,
)
from distill.data.template.thinking import Tags, Thinking, common_start, find_tags, has_reasoning, rest_of_reasoning
from distill.data.values import BadRow

_DATE = datetime(2025, 1, 1)  # Templates can read the clock, which would change the ids overnight.
_MARK = "\ue000draftsmith\ue000"
_USER = {"role": "user", "content": _MARK}
_ANSWER = {"role": "assistant", "content": _MARK}
_RETRIES = [forms for count in range(len(FALLBACKS) + 1) for forms in itertools.combinations(FALLBACKS, count)]


@dataclass(frozen=True)
class Template:
    """Renders the prompts and replies of a chat as text, with a chat template and its arguments."""

    tokenizer: Any
    options: dict[str, Any] = field(default_factory=dict)
    text: str | None = None  # In place of the tokenizer's own.

    @cached_property
    def jinja(self) -> str:
        """Return the template's Jinja text, which is empty for a base model."""
        return str(self.text or self.tokenizer.chat_template or "")

    @cached_property
    def tags(self) -> Tags | None:
        """Return the marks around reasoning, or None if the template knows none."""
        return find_tags(self.jinja, lambda messages: self._probe(messages, self._forms)) if self.jinja else None

    def applies(self, chat: Chat) -> bool:
        """Return whether a chat needs the template. Base models, completion requests and templated text do not."""
        if chat.raw or not self.jinja:
            return False
        if self.is_whole_chat(chat):
            raise BadRow("templated text that does not end where a reply begins", "Give its messages instead.")
        return not self._is_templated(chat)

    def is_whole_chat(self, chat: Chat) -> bool:
        """Return whether a chat's text has been through the template already, and goes on after its last prompt."""
        return self._is_templated(chat) and not chat.messages[0]["content"].rstrip().endswith(self._frame[1])

    def reply_starts(self, text: str) -> list[int]:
        """Return where each reply begins in text that has been through the template."""
        endings = filter(str.strip, (self.text_around_user()[1], self.text_between_turns()[1]))
        return [match.end() for match in re.finditer("|".join(map(re.escape, endings)), text)]

    def prompt(self, chat: Chat, count: int) -> str:
        """Render the first `count` messages, and any prefill, as the text that the model reads before it writes."""
        history = chat.messages[:count]
        start = chat.prefill(count)
        if not self.applies(chat):
            return "\n\n".join(message["content"] for message in ([*history, start] if start else history))
        return self._prefill_prompt(chat, history, start) if start else self._render(chat, history, live=True)

    def reply(self, chat: Chat, count: int) -> str:
        """Render message `count` as the model wrote it, including the text that the template closes it with."""
        message = chat.messages[count]
        if not self.applies(chat):
            return message["content"]
        if start := chat.prefill(count):
            return self._prefill_reply(chat, count, start)
        if _is_cut_in_text(message):  # All that the template writes after this mark would be invented.
            last = ("content",) if message["content"] or "reasoning" not in message else REASONING
            message = message | dict.fromkeys(last, message[last[0]] + _MARK)
        prompt = self.prompt(chat, count)
        render = functools.partial(self._last_turn_text, chat=chat, count=count, prompt=prompt)
        text = _render_reasoning(message, Thinking(self.tags, prompt), render) if self.tags else render(message)
        return text.partition(_MARK)[0] if _MARK in text or not _is_cut_in_text(message) else ""

    def text_after_reply(self, has_call: bool) -> str:
        """Return the text that follows a reply's words or its call, up to the content of the next message."""
        reply = _ANSWER | ({"content": "", "tool_calls": [marked_call("zqz")]} if has_call else {"content": "zqz"})
        following = {"role": "tool", "tool_call_id": "call00000"} if has_call else {"role": "user"}
        with suppress(BadRow):
            text = self._probe([_USER, reply, following | {"content": "qzq"}], self._forms)
            return text.partition("zqz")[2].partition("qzq")[0]
        return ""

    def text_around_user(self) -> tuple[str, str]:
        """Return the text that the template puts before and after the content of the first user turn."""
        before, _, after = self._render(Chat([]), [{"role": "user", "content": _MARK}], live=True).partition(_MARK)
        return before, after

    def text_between_turns(self) -> tuple[str, str]:
        """Return the template's text from a reply to the next user's content, and from that towards a reply."""
        turns = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
        with suppress(BadRow, ValueError):
            _, asked, answered, live = self._render(Chat([]), turns, live=True).split(_MARK)
            return answered, asked[: shared_length(asked, live)]
        return "", ""

    def _prefill_prompt(self, chat: Chat, history: list[Message], start: Message) -> str:
        """Render a prompt that ends inside the reply, with its first words or its first reasoning."""
        if not self.tags or not has_reasoning(start, self.tags):
            with suppress(BadRow):  # transformers refuses a template that rewrites the words.
                continued = replace(chat, options=chat.options | {"continue_final_message": True})
                return self._render(continued, [*history, start], live=False)
        # A template would close or strip the reasoning of a finished turn.
        prompt = self._render(chat, history, live=True)
        return prompt + (Thinking(self.tags, prompt).prefill_text(start) if self.tags else start["content"])

    def _prefill_reply(self, chat: Chat, count: int, start: Message) -> str:
        """Render what the model wrote after a prefill: its words as logged, and then the template's end of a reply."""
        message = chat.messages[count]
        words = rest_of_reasoning(start, message, self.tags) if self.tags else message["content"]
        if _is_cut_in_text(message):
            return words
        calls = {"tool_calls": message["tool_calls"]} if "tool_calls" in message else {}
        _, has_words, ending = self._render(chat, [*chat.messages[:count], _ANSWER | calls], live=False).partition(
            _MARK
        )
        return words + ending if has_words else words

    def _is_templated(self, chat: Chat) -> bool:
        if chat.raw or not self.jinja:
            return False
        openings, ending = self._frame
        return bool(ending and chat.messages) and chat.messages[0]["content"].lstrip().startswith(openings)

    @cached_property
    def _frame(self) -> tuple[tuple[str, ...], str]:
        """Return the special tokens that a rendered prompt may begin with, and the text that a prompt ends with."""
        with suppress(BadRow):
            before, after = self.text_around_user()
            special = [token for token in map(str, self.tokenizer.get_added_vocab()) if token.strip()]
            first = next(filter(before.startswith, special), "")
            second = filter(before.removeprefix(first).startswith, special)  # Text is often stored without its BOS.
            return (first, *second) if first else (), after.strip()
        return (), ""

    @cached_property
    def _forms(self) -> list[Form]:
        return needed_forms(self._probe, [] if "developer" in self.jinja else [rename_developer])

    def _probe(self, messages: list[Message], forms: Sequence[Form]) -> str:
        tools = [marked_tool("Finds.")] if any("tool_calls" in message for message in messages) else None
        return self._render(Chat([], tools=tools), messages, live=messages[-1]["role"] != "assistant", forms=forms)

    def _last_turn_text(self, message: Message, *, chat: Chat, count: int, prompt: str) -> str:
        """Return the text that the template writes for `message` as the last turn, after the prompt's part of it."""
        history = chat.messages[:count]
        whole = self._render(chat, [*history, message], live=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template renders finished and live turns differently, so a mark shows where the reply's words begin.
        before = self._render(chat, [*history, _ANSWER], live=False).partition(_MARK)[0]
        start = common_start(before, whole)
        live = self._render(chat, [_USER], live=True).rpartition(_MARK)[2]
        finished = self._render(chat, [_USER, _ANSWER], live=False).split(_MARK)[-2:][0]
        thinking = self.tags and Thinking(self.tags, prompt)
        if finished.startswith(live) or (thinking and (thinking.is_open or thinking.is_off)):
            lead = finished[common_start(finished, live) :]  # The model itself writes this before its words.
            start = min(start, len(before.removesuffix(lead)))
        return whole[start:]

    def _render(self, chat: Chat, messages: list[Message], *, live: bool, forms: Sequence[Form] | None = None) -> str:
        """Apply the template to messages in the forms that it needs. If it refuses them, try the fallbacks.

        A `live` text ends where the model begins to write.
        """
        options = self.options | chat.options | {"tools": chat.tools, "add_generation_prompt": live, "tokenize": False}
        options["chat_template"] = _fix_date(self.tokenizer.get_chat_template(self.text, chat.tools))
        messages = [{key: value for key, value in m.items() if not key.startswith("_")} for m in messages]
        forms = self._forms if forms is None else forms
        tried = []
        refusal = None
        for fallbacks in _RETRIES:
            changed = apply_forms(messages, (*forms, *fallbacks))
            if changed in tried:
                continue
            try:
                return self.tokenizer.apply_chat_template(expand_image_marks(changed), **options)
            except TemplateSyntaxError as error:
                raise UserError(f"Line {error.lineno} of the chat template is not valid: {error.message}") from None
            except Exception as error:  # A template can raise anything.
                tried.append(changed)
                refusal = refusal or error
        if chat.options.get("documents"):
            return self._render(_ease_documents(chat), messages, live=live, forms=forms)
        raise BadRow(f"the chat template refused it ({first_line(refusal or Exception())[:80]})")


def _ease_documents(chat: Chat) -> Chat:
    """Return the chat to try next if a template refuses one with documents. In the end they are left out."""
    if chat.tools is None:  # Some templates offer the documents as one more tool.
        return replace(chat, tools=[])
    return replace(chat, tools=chat.tools or None, options=chat.options | {"documents": None})


def _is_cut_in_text(message: Message) -> bool:
    return bool(message.get(CUT_OFF)) and not message.get("tool_calls")


def _render_reasoning(message: Message, thinking: Thinking, render: Callable[[Message], str]) -> str:
    """Render a reply with its reasoning once: as it was logged, or else in its own field, or else put back by us."""
    reasoning, answer = thinking.split(message)
    plain = {key: value for key, value in message.items() if key not in REASONING} | {"content": answer}
    bare = thinking.drop_prompt_tags(render(plain))
    if thinking.is_off or not (reasoning.strip() or thinking.is_open):
        return bare
    if not reasoning.strip():
        return bare if thinking.tags.close.strip() in bare else thinking.restore_reasoning("", bare)
    in_field = plain | dict.fromkeys(REASONING, reasoning)
    is_in_own_form = answer == message["content"] or thinking.tags.close.strip() in message["content"]
    for form in (message, in_field) if answer and is_in_own_form else (in_field,):
        text = thinking.drop_prompt_tags(render(form))
        keeps_answer = answer.strip() in text or answer.strip() not in bare
        is_once = form["content"] == answer or thinking.has_one_block(text, reasoning + answer)
        if text != bare and keeps_answer and is_once:
            return text
    return thinking.restore_reasoning(reasoning, bare)


@functools.cache
def _fix_date(template: str) -> str:
    """Fix the date in a template by editing its text, since transformers lets no function through to it."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(_DATE.strftime(call[2])), template)


def request_form(chat: Chat) -> Chat:
    """Return the chat with its messages in the form that an OpenAI server takes."""
    sent = [message.get(PREFILL, message) for message in chat.messages]
    plain = [{k: v for k, v in m.items() if not k.startswith("_") and k not in REASONING[1:]} for m in sent]
    return replace(chat, messages=encode_arguments(plain))
