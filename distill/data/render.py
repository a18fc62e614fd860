"""Turns a conversation into token ids: each turn's context as a server would build it, then the reply."""

import bisect
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from distill import Prompt, digest, log
from distill.data.chat import Template
from distill.data.conversation import Chat, Conversation, Message, Turn
from distill.data.messages import CUT_OFF, UNSUPERVISED
from distill.data.rows import BadRow

_CHARACTERS_PER_TOKEN = 32  # No real text averages more, so longer text is refused without tokenising it.


class _TooLong(BadRow):
    pass


@dataclass(frozen=True)
class Renderer:
    """Tokenises the prompts and logged replies of conversations, and keeps each prompt within `max_tokens`."""

    template: Template
    max_tokens: int
    stop_tokens: frozenset[int]

    @property
    def tokenizer(self) -> Any:
        return self.template.tokenizer

    @property
    def key(self) -> str:
        """Return a hash of the template and its arguments."""
        return digest([self.template.source, self.template.options])

    def conversations(self, contents: Sequence[Chat | tuple[Turn, ...] | BadRow]) -> list[Conversation | BadRow]:
        """Render each row up to its last turn that fits. Taking many at once lets the tokenizer use every core."""
        texts: dict[int, str] = {}
        for index, content in enumerate(contents):
            with suppress(BadRow):  # It is raised again below.
                if isinstance(content, Chat) and self.template.applies(content):
                    texts[index] = self._checked(self.template.prompt(content, content.openings[-1]))
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        ids = self.tokenizer(list(texts.values()), **options).input_ids if texts else []
        encoded = dict(zip(texts, ids, strict=True))
        results: list[Conversation | BadRow] = []
        for index, content in enumerate(contents):
            try:
                if isinstance(content, BadRow):
                    results.append(content)
                elif isinstance(content, Chat) and 0 < len(encoded.get(index, ())) <= self.max_tokens:
                    results.append(Conversation(tuple(encoded[index]), content))
                else:
                    results.append(self._fitted(content) if isinstance(content, Chat) else self._fitted_ids(content))
            except BadRow as reason:
                results.append(reason)
        return results

    def turns(self, conversation: Conversation, logged: bool = False) -> Iterator[Turn]:
        """Yield the turns to learn from. With `logged`, yield only those that have a logged reply."""
        chat = conversation.content
        if not isinstance(chat, Chat):
            yield from (turn for turn in chat or [Turn(conversation.prompt)] if turn.reply or not logged)
            return
        openings = chat.openings
        for count in openings:
            message = chat.messages[count] if count < len(chat.messages) else {}
            if message.get(UNSUPERVISED) or (logged and not has_reply(message)):
                continue
            try:
                prompt = conversation.prompt if count == openings[-1] else self.prompt(chat, count)
                reply = self.reply(chat, count, prompt) if logged else None
            except BadRow as reason:  # The row was judged by its last turn.
                log.warning("An earlier turn of a conversation is left out: %s.", reason)
            else:
                yield Turn(prompt, reply, replace(chat, messages=chat.messages[:count], pending=()))

    def require_reply(self, conversation: Conversation) -> None:
        """Raise `BadRow` unless the conversation has a logged reply, and its last one is long enough to train on."""
        chat, reply = conversation.content, None
        if not isinstance(chat, Chat):
            reply = chat[-1].reply
        elif answered := [n for n in chat.openings if any(map(has_reply, chat.messages[n : n + 1]))]:
            last = answered[-1]
            prompt = conversation.prompt if last == chat.openings[-1] else self.prompt(chat, last)
            reply = self.reply(chat, last, prompt)
        if reply is None:
            raise BadRow("no logged reply", "Name its field in data.fields.reply, or set replies.source=target.")
        if len(reply) < 2:
            raise BadRow("no supervised token: the rendered reply has fewer than two")

    def follow(self, conversation: Conversation, reply: Sequence[int]) -> Conversation | None:
        """Append the model's own reply and the next user turn. Return None if there is no turn that can be rendered."""
        chat = conversation.content
        if not isinstance(chat, Chat) or not chat.pending:
            return None
        text = self.tokenizer.decode([token for token in reply if token not in self.stop_tokens])
        # The turn before has been dealt with, so it is no longer one to learn from.
        answer = {"role": "assistant", "content": text, UNSUPERVISED: True}
        question = {"role": "user", "content": chat.pending[0]}
        chat = replace(chat, messages=[*chat.messages, answer, question], pending=chat.pending[1:])
        try:
            return replace(conversation, prompt=self.prompt(chat, len(chat.messages)), content=chat)
        except BadRow as reason:
            log.warning("A conversation ends early. Its next turn: %s.", reason)
            return None

    def prompt(self, chat: Chat, count: int) -> Prompt:
        ids = self._encode(chat, self._checked(self.template.prompt(chat, count)))
        if not 0 < len(ids) <= self.max_tokens:
            raise self._too_long() if ids else BadRow("empty prompt")
        return ids

    def reply(self, chat: Chat, count: int, prompt: Prompt) -> tuple[int, ...]:
        """Tokenise message `count` as a reply, up to its stop token. A reply that was cut off gets no stop token."""
        ids = self.continuation(prompt, self.template.reply(chat, count))
        if not self.template.applies(chat):
            ids += self.end_of_turn
        end = next((index for index, token in enumerate(ids) if token in self.stop_tokens), len(ids))
        return ids[: end if chat.messages[count].get(CUT_OFF) else end + 1]

    def continuation(self, prompt: Prompt, text: str) -> tuple[int, ...]:
        """Tokenise text as it follows a prompt. Alone, it may gain a leading space; joined, tokens may merge."""
        ending = self.tokenizer.decode(list(prompt[-8:]))
        before, joint = self._plain(ending), self._plain(ending + _require_utf8(text))
        return joint[len(before) :] if joint[: len(before)] == before else self._plain(text)

    @cached_property
    def end_of_turn(self) -> tuple[int, ...]:
        """Return the stop token that closes a reply, or an empty tuple if the template has none."""
        if not self.template.source:
            return () if self.tokenizer.eos_token_id is None else (self.tokenizer.eos_token_id,)
        chat = Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        return tuple(token for token in self.reply(chat, 1, self.prompt(chat, 1)) if token in self.stop_tokens)

    def said(self, conversation: Conversation) -> tuple[list[str], str]:
        """Return the user's turns and the system's text, even for a row that came as ids or already templated."""
        chat = conversation.content
        if isinstance(chat, Chat) and (self.template.applies(chat) or not self._user_turn):
            system = str([m["content"] for m in chat.messages if m["role"] in ("system", "developer")])
            return [m["content"] for m in chat.messages if m["role"] == "user"], system
        text = self.tokenizer.decode(list(conversation.prompt))
        system, *parts = self._user_turn.split(text) if self._user_turn else [text]
        if parts:
            return parts[::2], system
        return [chat.messages[0]["content"] if isinstance(chat, Chat) else str(chat[0].prompt)], "[]"

    @cached_property
    def _user_turn(self) -> re.Pattern[str] | None:
        opening, closing = self.template.between_turns() if self.template.source else ("", "")
        for token in self.stop_tokens:  # The first user turn follows no reply.
            opening = opening.rpartition(self.tokenizer.decode([token]) or "\0")[2]
        ends = re.escape(opening.strip()), re.escape(closing.strip())
        return re.compile(f"{ends[0]}(.*?)(?:{ends[1]}|$)", re.DOTALL) if all(ends) else None

    def _fitted(self, chat: Chat) -> Conversation:
        openings = chat.openings

        def fails(count: int) -> bool:
            try:
                return not self.prompt(chat, count)
            except _TooLong:
                return True

        fitting = bisect.bisect_left(openings, True, key=fails)
        if not fitting:
            raise self._too_long()
        count = openings[fitting - 1]
        kept = chat if fitting == len(openings) else replace(chat, messages=chat.messages[: count + 1], pending=())
        return Conversation(self.prompt(chat, count), kept)

    def _fitted_ids(self, turns: tuple[Turn, ...]) -> Conversation:
        last = (*turns[-1].prompt, *(turns[-1].reply or ()))
        if not turns[0].prompt:
            raise BadRow("empty prompt")
        if not 0 <= min(last) <= max(last) < self._size:
            raise BadRow("token ids outside the target's vocabulary")
        kept = tuple(turn for turn in turns if len(turn.prompt) <= self.max_tokens)
        if not kept:
            raise self._too_long()
        return Conversation(kept[-1].prompt, kept)

    @cached_property
    def _size(self) -> int:
        return len(self.tokenizer)

    def _encode(self, chat: Chat, text: str) -> Prompt:
        """Tokenise a prompt. A template writes any BOS itself; other text gets the tokenizer's, unless it has one."""
        if self.template.applies(chat) or text.startswith(self.tokenizer.bos_token or "\0"):
            return self._plain(text)
        return tuple(self.tokenizer.encode(text, verbose=False))

    def _plain(self, text: str) -> Prompt:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _checked(self, text: str) -> str:
        if len(text) > _CHARACTERS_PER_TOKEN * self.max_tokens:
            raise self._too_long()
        return _require_utf8(text)

    def _too_long(self) -> BadRow:
        return _TooLong(f"longer than {self.max_tokens} tokens (data.max_prompt_tokens, or the target's context)")


def has_reply(message: Message) -> bool:
    return bool(message.get("content", "").strip() or message.get("tool_calls") or message.get("reasoning"))


def _require_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("not valid UTF-8", "Save the file as UTF-8.") from None
    return text
