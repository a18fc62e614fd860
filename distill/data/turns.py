"""Tokenises one turn: its context as a server would build it, and its reply up to the stop token."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distill import Prompt, digest, first_line, unmarked
from distill.data.audit import NO_REASONING, THINKING_OFF, Audit
from distill.data.chat import Template
from distill.data.conversation import CUT_OFF, Chat
from distill.data.pieces import PieceTokenizer
from distill.data.rows import BadRow
from distill.images import Images

_CHARACTERS_PER_TOKEN = 32  # No real text averages more, so longer text is refused without tokenising it.
MAX_TEXT = 4_000_000  # The characters that are tokenised at once. That takes a few hundred bytes for each.
_ENDING = 64  # A prompt's last tokens, which hold the tags of its reasoning.
_NO_END = "end token not rendered"
UNKNOWN_TEXT = "text that the tokenizer does not know"
# What a reply may lose and still be learnt: what is left of it is what the target would write.
_BEARABLE = {NO_REASONING, THINKING_OFF}


class TooLong(BadRow):
    pass


@dataclass(frozen=True)
class TurnRenderer:
    """Tokenises prompts of up to `max_tokens`, and logged replies."""

    template: Template
    max_tokens: int
    stop_tokens: frozenset[int]
    context: int = MAX_TEXT  # The target's, in tokens.
    images: Images | None = None  # None reads text alone.

    @property
    def tokenizer(self) -> Any:
        return self.template.tokenizer

    @property
    def key(self) -> str:
        """Return a hash of the template and its arguments."""
        return digest([self.template.jinja, self.template.options])

    def prompt(self, chat: Chat, count: int) -> Prompt:
        text = self._prompt_text(chat, count)
        names = chat.images(count)
        ids = self._with_images(self.images, text, names) if self.images and names else self._encode(chat, text)
        if not 0 < len(ids) <= self.max_tokens:
            raise self._too_long() if ids else BadRow("empty prompt")
        return ids

    def reply(self, chat: Chat, count: int, prompt: Prompt) -> tuple[int, ...]:
        """Tokenise message `count` as a reply, up to its stop token. A reply that was cut off gets no stop token."""
        return self.audited_reply(chat, count, prompt)[0]

    def audited_reply(self, chat: Chat, count: int, prompt: Prompt) -> tuple[tuple[int, ...], set[str]]:
        """Return `reply` and what it loses. Raise `BadRow` if its text or its calls are not in the tokens, once."""
        message = chat.messages[count]
        calls = chat.messages[count].get("tool_calls")
        if calls and message.get(CUT_OFF) and isinstance(calls[-1]["function"]["arguments"], str):
            raise BadRow("the reply is cut off inside a tool call")
        text = self._within(self.template.reply(chat, count), self.context)
        ids = self.continuation(prompt, text)
        length = self._before_stop(ids)
        ending = self._text(prompt[-_ENDING:])
        lost = self._audit.of_reply(chat, count, ending, self._text(ids[: length + 1]))
        noted = set[str]()
        if lost - _BEARABLE and self.tokenizer.unk_token_id in set(ids[:length]) - self.stop_tokens:
            lost = self._audit.of_reply(chat, count, ending, text)
            noted = {UNKNOWN_TEXT}
        if fatal := sorted(lost - _BEARABLE):
            fix = "The chat template loses it, or a stop token stands inside it. Check data.template."
            raise BadRow(f"{' and '.join(fatal)} in the reply", fix)
        if message.get(CUT_OFF):
            return ids[:length], lost | noted
        end = ids[length : length + 1] or (self._end_of_call if calls else ()) or self.end_of_turn
        return ids[:length] + end, lost | noted | (set() if end else {_NO_END})

    def continuation(self, prompt: Prompt, text: str) -> tuple[int, ...]:
        """Tokenise text as it follows a prompt. Alone, it may gain a leading space; joined, tokens may merge."""
        ending = self.tokenizer.decode(unmarked(prompt[-8:]))
        before = self._plain(ending)
        joint = self._plain(ending + require_utf8(text))
        return joint[len(before) :] if joint[: len(before)] == before else self._plain(text)

    @cached_property
    def end_of_turn(self) -> tuple[int, ...]:
        """Return the stop token that closes a reply, or an empty tuple if the template has none."""
        if not self.template.jinja:
            return () if self.tokenizer.eos_token_id is None else (self.tokenizer.eos_token_id,)
        chat = Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        with suppress(BadRow):  # In some templates, the stop token is the one that opens the next turn.
            return self._first_stop(self.template.reply(chat, 1) + self.template.after_reply(has_call=False))
        return ()

    @property
    def stop_warning(self) -> str | None:
        """Return a warning if the template ends a reply with a special token at which decoding does not stop."""
        ids = self._plain(self.template.after_reply(has_call=False)) if self.template.jinja else ()
        special = [token for token in ids if token in self.tokenizer.added_tokens_decoder]
        if self.end_of_turn or not special:
            return None
        fault = f"The chat template ends a reply with {self._text(special[:1])}, which is no stop token"
        return f"{fault}, so replies may run on. Add {special[0]} to eos_token_id in the generation config."

    @cached_property
    def _end_of_call(self) -> tuple[int, ...]:
        return self._first_stop(self.template.after_reply(has_call=True))

    def _first_stop(self, text: str) -> tuple[int, ...]:
        ids = self._plain(text)
        return ids[self._before_stop(ids) :][:1]

    def _before_stop(self, ids: Sequence[int]) -> int:
        return next((index for index, token in enumerate(ids) if token in self.stop_tokens), len(ids))

    @cached_property
    def _audit(self) -> Audit:
        return Audit(self.template)

    def _encode(self, chat: Chat, text: str) -> Prompt:
        """Tokenise a prompt. A template writes any BOS itself; other text gets the tokenizer's, unless it has one."""
        if not self.template.applies(chat):
            return self._with_bos(text)
        return self._pieces(text) if len(chat.messages) > 1 else self._plain(text)

    @cached_property
    def _pieces(self) -> PieceTokenizer:
        return PieceTokenizer(self.tokenizer)

    @staticmethod
    def _with_images(images: Images, text: str, names: list[str]) -> Prompt:
        try:
            return images.prompt(text, names)
        except (ValueError, IndexError, StopIteration) as error:
            raise BadRow("the target's processor refused it", first_line(error)) from None

    def _with_bos(self, text: str) -> Prompt:
        has_one = text.startswith(self.tokenizer.bos_token or "\0")
        return self._plain(text) if has_one else tuple(self.tokenizer.encode(text, verbose=False))

    def _text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(unmarked(ids), clean_up_tokenization_spaces=False)

    def _plain(self, text: str) -> Prompt:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _prompt_text(self, chat: Chat, count: int) -> str:
        limit = min(_CHARACTERS_PER_TOKEN * self.max_tokens, MAX_TEXT)
        # A template may strip replies, but what the users said is a lower bound that needs no rendering.
        said = sum(len(message["content"]) for message in chat.messages[:count] if message["role"] == "user")
        if said > limit or len(text := self.template.prompt(chat, count)) > limit:
            raise self._too_long()
        return require_utf8(text)

    @staticmethod
    def _within(text: str, tokens: int) -> str:
        if len(text) > min(_CHARACTERS_PER_TOKEN * tokens, MAX_TEXT):
            raise BadRow("a reply that is many times longer than the target's context")
        return text

    def _too_long(self) -> BadRow:
        return TooLong(f"longer than {self.max_tokens} tokens (data.max_prompt_tokens, or the target's context)")


def require_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("not valid UTF-8", "Save the file as UTF-8.") from None
    return text
