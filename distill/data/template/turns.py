"""Tokenises one turn: its context as a server would build it, and its reply up to the stop token."""

import functools
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distill import Prompt, digest, first_line, strip_marks
from distill.data.conversation import CUT_OFF, Chat
from distill.data.rows.terms import TermsReader
from distill.data.template.audit import NO_REASONING, THINKING_OFF, Audit
from distill.data.template.text import Template
from distill.data.values import BadRow
from distill.images import Images

_CHARACTERS_PER_TOKEN = 32  # No real text averages more, so longer text is refused without tokenising it.
MAX_TEXT = 4_000_000  # The characters that are tokenised at once. That takes a few hundred bytes for each.
_ENDING = 64  # A prompt's last tokens, which hold the tags of its reasoning.
_NO_END = "end token not rendered"
UNKNOWN_TEXT = "text that the tokenizer does not know"
# What a reply may lose and still be learnt: what is left of it is what the target would write.
_BEARABLE = {NO_REASONING, THINKING_OFF}

_CACHED_PIECES = 1 << 14  # Pieces: enough for the chats that a log has open at one time.


class TooLong(BadRow):
    """Marks a row whose prompt has too many tokens."""


class PieceTokenizer:
    """Tokenises a chat piece by piece, so that the history that its turns repeat goes through the tokenizer once.

    It cuts text before added tokens. The tokenizer does so too before anything else, so the ids are the same.
    """

    def __init__(self, tokenizer: Any) -> None:
        added = list(tokenizer.added_tokens_decoder.values())
        longest_first = sorted((token.content for token in added), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Any other added token depends on the text before it.
        self._cuts = {
            t.content for t in added if not (t.lstrip or t.single_word or t.normalized or t.content[0].isspace())
        }
        self._ids = functools.lru_cache(_CACHED_PIECES)(
            lambda text: tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        )

    def __call__(self, text: str) -> Prompt:
        cuts = [0, *(match.start() for match in self._added.finditer(text) if match[0] in self._cuts), len(text)]
        return tuple(itertools.chain(*(self._ids(text[start:end]) for start, end in itertools.pairwise(cuts))))


@dataclass(frozen=True)
class TurnRenderer:
    """Tokenises prompts of up to `max_tokens`, and logged replies."""

    template: Template
    max_tokens: int
    stop_tokens: frozenset[int]
    context: int = MAX_TEXT  # The target's, in tokens.
    images: Images | None = None  # None reads text alone.
    terms: TermsReader | None = None  # None reads only the prompt of a request.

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
        ids = _encode_with_images(self.images, text, names) if self.images and names else self._encode(chat, text)
        if not 0 < len(ids) <= self.max_tokens:
            raise self._too_long() if ids else BadRow("empty prompt")
        return ids

    def reply(self, chat: Chat, count: int, prompt: Prompt) -> tuple[int, ...]:
        """Tokenise message `count` as a reply, up to its stop token. A reply that was cut off gets no stop token."""
        return self.audited_reply(chat, count, prompt)[0]

    def audited_reply(self, chat: Chat, count: int, prompt: Prompt) -> tuple[tuple[int, ...], set[str]]:
        """Return `reply` and what it loses. Raise `BadRow` if its text or its calls are not in the tokens, once."""
        message = chat.messages[count]
        calls = message.get("tool_calls")
        if calls and message.get(CUT_OFF) and isinstance(calls[-1]["function"]["arguments"], str):
            raise BadRow("the reply is cut off inside a tool call")
        text = require_short(self.template.reply(chat, count), self.context)
        ids = self.continuation(prompt, text)
        length = self._length_before_stop(ids)
        ending = self._decode(prompt[-_ENDING:])
        lost = self._audit.reply_losses(chat, count, ending=ending, text=self._decode(ids[: length + 1]))
        noted = set[str]()
        if lost - _BEARABLE and self.tokenizer.unk_token_id in set(ids[:length]) - self.stop_tokens:
            lost = self._audit.reply_losses(chat, count, ending=ending, text=text)
            noted = {UNKNOWN_TEXT}
        if fatal := sorted(lost - _BEARABLE):
            fix = "The chat template loses it, or a stop token stands inside it. Check data.template."
            raise BadRow(f"{' and '.join(fatal)} in the reply", fix)
        if message.get(CUT_OFF):
            return ids[:length], lost | noted
        end = ids[length : length + 1] or (self._end_of_call if calls else ()) or self.end_of_turn
        if not end:
            noted.add(_NO_END)
        return ids[:length] + end, lost | noted

    def continuation(self, prompt: Prompt, text: str) -> tuple[int, ...]:
        """Tokenise text as it follows a prompt. Alone, it may gain a leading space; joined, tokens may merge."""
        ending = self.tokenizer.decode(strip_marks(prompt[-8:]))
        before = self._encode_plain(ending)
        joint = self._encode_plain(ending + require_utf8(text))
        return joint[len(before) :] if joint[: len(before)] == before else self._encode_plain(text)

    @cached_property
    def end_of_turn(self) -> tuple[int, ...]:
        """Return the stop token that closes a reply, or an empty tuple if the template has none."""
        if not self.template.jinja:
            return () if self.tokenizer.eos_token_id is None else (self.tokenizer.eos_token_id,)
        chat = Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        with suppress(BadRow):  # In some templates, the stop token is the one that opens the next turn.
            return self._first_stop(self.template.reply(chat, 1) + self.template.text_after_reply(has_call=False))
        return ()

    @property
    def stop_warning(self) -> str | None:
        """Return a warning if the template ends a reply with a special token at which decoding does not stop."""
        ids = self._encode_plain(self.template.text_after_reply(has_call=False)) if self.template.jinja else ()
        special = [token for token in ids if token in self.tokenizer.added_tokens_decoder]
        if self.end_of_turn or not special:
            return None
        fault = f"The chat template ends a reply with {self._decode(special[:1])}, which is no stop token"
        return f"{fault}, so replies may run on. Add {special[0]} to eos_token_id in the generation config."

    @cached_property
    def _end_of_call(self) -> tuple[int, ...]:
        return self._first_stop(self.template.text_after_reply(has_call=True))

    def _first_stop(self, text: str) -> tuple[int, ...]:
        ids = self._encode_plain(text)
        return ids[self._length_before_stop(ids) :][:1]

    def _length_before_stop(self, ids: Sequence[int]) -> int:
        return next((index for index, token in enumerate(ids) if token in self.stop_tokens), len(ids))

    @cached_property
    def _audit(self) -> Audit:
        return Audit(self.template)

    def _encode(self, chat: Chat, text: str) -> Prompt:
        """Tokenise a prompt. A template writes any BOS itself; other text gets the tokenizer's, unless it has one."""
        if not self.template.applies(chat):
            return self._encode_with_bos(text)
        return self._pieces(text) if len(chat.messages) > 1 else self._encode_plain(text)

    @cached_property
    def _pieces(self) -> PieceTokenizer:
        return PieceTokenizer(self.tokenizer)

    def _encode_with_bos(self, text: str) -> Prompt:
        has_one = text.startswith(self.tokenizer.bos_token or "\0")
        return self._encode_plain(text) if has_one else tuple(self.tokenizer.encode(text, verbose=False))

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(strip_marks(ids), clean_up_tokenization_spaces=False)

    def _encode_plain(self, text: str) -> Prompt:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _prompt_text(self, chat: Chat, count: int) -> str:
        limit = min(_CHARACTERS_PER_TOKEN * self.max_tokens, MAX_TEXT)
        # A template may strip replies, but what the users said is a lower bound that needs no rendering.
        said = sum(len(message["content"]) for message in chat.messages[:count] if message["role"] == "user")
        if said > limit:
            raise self._too_long()
        text = self.template.prompt(chat, count)
        if len(text) > limit:
            raise self._too_long()
        return require_utf8(text)

    def _too_long(self) -> BadRow:
        return TooLong(f"longer than {self.max_tokens} tokens (data.max_prompt_tokens, or the target's context)")


def _encode_with_images(images: Images, text: str, names: list[str]) -> Prompt:
    try:
        return images.prompt(text, names)
    except (ValueError, IndexError, StopIteration) as error:
        raise BadRow("the target's processor refused it", first_line(error)) from None


def require_short(text: str, tokens: int) -> str:
    if len(text) > min(_CHARACTERS_PER_TOKEN * tokens, MAX_TEXT):
        raise BadRow("a reply that is many times longer than the target's context")
    return text


def require_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("not valid UTF-8", "Save the file as UTF-8.") from None
    return text
