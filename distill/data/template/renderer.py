"""Turns whole conversations into token ids, and keeps the turns that fit."""

import bisect
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from distill import Prompt, image_key, log, strip_marks, terms_of, with_terms
from distill.data.conversation import UNSUPERVISED, Chat, Content, Conversation, Message, Turn
from distill.data.rows.parse import Row
from distill.data.template.thinking import Thinking
from distill.data.template.turns import UNKNOWN_TEXT, TooLong, TurnRenderer, require_short, require_utf8
from distill.data.values import BadRow

NO_REPLY = "no logged reply"
_SHORT_CHAT = 4  # Messages. A longer one is tokenised in pieces, most of which an earlier row has had.


@dataclass(frozen=True)
class Renderer(TurnRenderer):
    """Tokenises the prompts and logged replies of conversations, and keeps each prompt within `max_tokens`."""

    def conversations(self, contents: Sequence[Content | BadRow]) -> list[Conversation | BadRow]:
        """Render each row up to its last turn that fits. Taking many at once lets the tokenizer use every core."""
        contents = list(map(self.split_if_templated, contents))
        encoded = self._encode_short_chats(contents)
        results: list[Conversation | BadRow] = []
        for index, content in enumerate(contents):
            try:
                if isinstance(content, BadRow):
                    results.append(content)
                elif isinstance(content, Chat) and 0 < len(encoded.get(index, ())) <= self.max_tokens:
                    results.append(Conversation(tuple(encoded[index]), content))
                else:
                    results.append(self._fit_chat(content) if isinstance(content, Chat) else self._fit_ids(content))
            except BadRow as reason:
                results.append(reason.with_traceback(None))  # Its frames would keep the rows in memory.
        return results

    def _encode_short_chats(self, contents: Sequence[Content | BadRow]) -> dict[int, list[int]]:
        """Tokenise the prompts of the short text chats in one batch, and return them by their index."""
        texts = dict[int, str]()
        for index, chat in enumerate(contents):
            if not isinstance(chat, Chat) or len(chat.messages) > _SHORT_CHAT:
                continue
            with suppress(BadRow):  # It is raised again when the chat is tokenised alone.
                if self.template.applies(chat) and not chat.images():
                    texts[index] = self._prompt_text(chat, chat.openings[-1])
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        ids = self.tokenizer(list(texts.values()), **options).input_ids if texts else []
        return dict(zip(texts, ids, strict=True))

    def split_if_templated(self, content: Content | BadRow) -> Content | BadRow:
        """Cut a whole chat that has been through the template into its turns. Return anything else as it is."""
        if not isinstance(content, Chat) or len(content.messages) > 1 or not self.template.is_whole_chat(content):
            return content
        text = content.messages[0]["content"].lstrip()
        try:
            starts = self.template.reply_starts(require_utf8(require_short(text, self.context)))
        except BadRow as reason:
            return reason
        turns = []
        ending = Prompt()
        for start, end in zip(starts, [*starts[1:], None], strict=False):
            prompt = self._encode_with_bos(text[:start])
            turns.append(Turn(prompt))
            if len(prompt) > self.max_tokens:  # It is dropped as too long, and so are all later ones.
                return tuple(turns)
            ids = self.continuation(prompt, text[start:end])
            length = self._length_before_stop(ids) + 1
            turns[-1] = Turn(prompt, ids[:length])
            ending = ids[length:]
        # Text after the last reply belongs to no turn. The row is then refused, like one with no reply.
        is_whole = turns and not self.tokenizer.decode(list(ending), skip_special_tokens=True).strip()
        return tuple(turns) if is_whole else content

    def apply_terms(self, conversation: Conversation, row: Row) -> tuple[Conversation, frozenset[str]]:
        """Mark a row's prompt with its request's terms, and return phrases for what it still loses of the request."""
        if self.terms is None or not (row.constraints or row.model):
            return conversation, row.lost
        tools = row.content.tools if isinstance(row.content, Chat) else None
        terms, lost = self.terms.read(row.constraints, row.model, tools)
        tags = self.template.tags
        if terms.grammar and tags and not Thinking(tags, self._decode(conversation.prompt)).is_off:
            lost.add("any reasoning before a reply with a grammar")
        return replace(conversation, prompt=with_terms(conversation.prompt, terms)), row.left_out | lost

    def turns(self, conversation: Conversation, logged: bool = False, known: Container[int] = ()) -> Iterator[Turn]:
        """Yield the turns to learn from, but for the `known` openings. With `logged`, each needs a logged reply.

        All have the terms of the row's own request.
        """
        chat = conversation.content
        terms = terms_of(conversation.prompt)
        if not isinstance(chat, Chat):
            turns = (turn for turn in chat or [Turn(conversation.prompt)] if turn.reply or not logged)
            yield from (turn._replace(prompt=with_terms(turn.prompt, terms)) for turn in turns)
            return
        openings = chat.openings
        for count in openings:
            message = chat.messages[count] if count < len(chat.messages) else {}
            if count in known or message.get(UNSUPERVISED) or (logged and not has_reply(message)):
                continue
            try:
                prompt = conversation.prompt if count == openings[-1] else with_terms(self.prompt(chat, count), terms)
                reply = self.reply(chat, count, prompt) if logged else None
            except BadRow as reason:  # The row was judged by its last turn.
                if str(reason) not in self._warned:
                    log.warning("An earlier turn of a conversation is left out: %s.", reason)
                self._warned.add(str(reason))
            else:
                yield Turn(prompt, reply, chat.request(count))

    def require_reply(self, conversation: Conversation) -> tuple[tuple[int, ...], set[str]]:
        """Return the last logged reply's ids and what it loses. Raise `BadRow` if there is none to train on."""
        chat = conversation.content
        reply = None
        lost = set[str]()
        if not isinstance(chat, Chat):
            reply = chat[-1].reply
        elif answered := reply_places(chat):
            last = answered[-1]
            prompt = conversation.prompt if last == chat.openings[-1] else self.prompt(chat, last)
            reply, lost = self.audited_reply(chat, last, prompt)
        if reply is None:
            raise BadRow(NO_REPLY, "Name its field in data.fields.reply, or set replies.source=target.")
        if len(reply) < 2:
            raise BadRow("no supervised token: the rendered reply has fewer than two")
        return reply, lost

    def prompt_losses(self, conversation: Conversation) -> set[str]:
        """Return what the tokens of a conversation's prompt lack or repeat."""
        chat = conversation.content
        if not isinstance(chat, Chat):
            return set()
        lost = self._audit.prompt_losses(chat, chat.openings[-1], self._decode(conversation.prompt))
        if lost and self.tokenizer.unk_token_id in conversation.prompt:
            count = chat.openings[-1]
            return self._audit.prompt_losses(chat, count, self.template.prompt(chat, count)) or {UNKNOWN_TEXT}
        return lost

    def follow(self, conversation: Conversation, reply: Sequence[int], warns: bool = True) -> Conversation | None:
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
            prompt = with_terms(self.prompt(chat, len(chat.messages)), terms_of(conversation.prompt))
            return replace(conversation, prompt=prompt, content=chat)
        except BadRow as reason:
            if warns:
                log.warning("A conversation ends early. Its next turn: %s.", reason)
            return None

    @cached_property
    def _warned(self) -> set[str]:
        return set()

    def user_and_system_text(self, conversation: Conversation) -> tuple[list[str], str]:
        """Return the user's turns and the system's text, even for a row that came as ids or already templated."""
        chat = conversation.content
        if isinstance(chat, Chat) and (self.template.applies(chat) or not self._user_turn):
            system = str([m["content"] for m in chat.messages if m["role"] in ("system", "developer")])
            return [m["content"] for m in chat.messages if m["role"] == "user"], system
        text = self.tokenizer.decode(strip_marks(conversation.prompt))
        key = image_key(conversation.prompt)
        if key is not None:  # The same words about another image are another prompt.
            return [f"{key} {text}"], "[]"
        system, *parts = self._user_turn.split(text) if self._user_turn else [text]
        if parts:
            return parts[::2], system
        return [
            chat.messages[0]["content"] if isinstance(chat, Chat) else str(tuple(strip_marks(chat[0].prompt)))
        ], "[]"

    @cached_property
    def _user_turn(self) -> re.Pattern[str] | None:
        opening, closing = self.template.text_between_turns() if self.template.jinja else ("", "")
        for token in self.stop_tokens:  # The first user turn follows no reply.
            opening = opening.rpartition(self.tokenizer.decode([token]) or "\0")[2]
        opening = re.escape(opening.strip())
        closing = re.escape(closing.strip())
        return re.compile(f"{opening}(.*?)(?:{closing}|$)", re.DOTALL) if opening and closing else None

    def _fit_chat(self, chat: Chat) -> Conversation:
        openings = chat.openings
        prompt = cache(partial(self.prompt, chat))

        def fails(count: int) -> bool:
            try:
                return not prompt(count)
            except TooLong:
                return True

        fitting = bisect.bisect_left(openings, True, key=fails) if fails(openings[-1]) else len(openings)
        if not fitting:
            raise self._too_long()
        count = openings[fitting - 1]
        kept = chat if fitting == len(openings) else replace(chat, messages=chat.messages[: count + 1], pending=())
        return Conversation(prompt(count), kept)

    def _fit_ids(self, turns: tuple[Turn, ...]) -> Conversation:
        last = (*turns[-1].prompt, *(turns[-1].reply or ()))
        if not turns[0].prompt:
            raise BadRow("empty prompt")
        if not 0 <= min(last) <= max(last) < self._vocabulary_size:
            raise BadRow("token ids outside the target's vocabulary")
        kept = tuple(turn for turn in turns if len(turn.prompt) <= self.max_tokens)
        if not kept:
            raise self._too_long()
        return Conversation(kept[-1].prompt, kept)

    @cached_property
    def _vocabulary_size(self) -> int:
        return len(self.tokenizer)


def reply_places(chat: Chat) -> list[int]:
    """Return the places of the logged replies that are to be learnt."""
    places = (count for count in chat.openings if count < len(chat.messages))
    return [count for count in places if has_reply(chat.messages[count]) and not chat.messages[count].get(UNSUPERVISED)]


def has_reply(message: Message) -> bool:
    return bool(message.get("content", "").strip() or message.get("tool_calls") or message.get("reasoning"))
