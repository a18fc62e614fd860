"""Lists the turns to learn from, each once, and groups those that share a history."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple

from distill import Dialogue, Document, Prompt, image_key, terms_of, without_terms
from distill.data import Chat, Conversation, Renderer, Turn, has_reply


class Group(NamedTuple):
    turns: list[Turn]
    waiting: Conversation | None  # Its conversation, if that has user turns that wait for the model's own reply.
    number: int  # The index of its first conversation.
    is_later: bool = False  # Whether it continues a group of an earlier wave.


class _Opening(NamedTuple):
    """Identifies a turn before it is rendered."""

    messages: int  # How many precede it.
    history: int  # A hash of what was said before it, which later rows of a log repeat even if they strip reasoning.
    exact: int  # A hash of all that its prompt and its logged reply are rendered from.


class Turns:
    """Lists the turns to learn from. Each counts once, although logs repeat a conversation's history in every row."""

    def __init__(self, renderer: Renderer, held_out: Container[int], shares: bool = False) -> None:
        """With `shares`, the turns of a conversation, and of the rows that continue it, make one dialogue."""
        self.renderer = renderer
        self._held_out = held_out
        self.shares = shares

    def groups(
        self, conversations: Sequence[Conversation], logged: bool = False, merges: bool = True
    ) -> Iterator[Group]:
        # A row's own response goes before its copies in later rows' history, which may have lost their reasoning.
        answered = {_identity(c.prompt) for c in conversations if _ends_in_reply(c)} if logged else ()
        continued = _rows_by_dialogue(conversations) if self.shares and merges else {}
        later = set(itertools.chain(*(rows[1:] for rows in continued.values())))
        passes = Counter[int]()
        seen = set[int]()
        rendered = set[tuple[int, int]]()

        def new_turns(conversation: Conversation, number: int) -> Iterator[Turn]:
            openings = _openings(conversation)
            context = hash((number, _kind(conversation.prompt)))
            known = {each.messages for each in openings[:-1] if (each.exact, context) in rendered}
            rendered.update((each.exact, context) for each in openings if len(openings) > 1)
            for turn in self.renderer.turns(conversation, logged, known):
                prompt = _identity(turn.prompt)
                key = hash((prompt, logged and turn.reply, number))
                is_copy = turn.prompt != conversation.prompt
                is_held_out = hash(without_terms(turn.prompt)) in self._held_out
                if not (key in seen or is_held_out or (is_copy and prompt in answered)):
                    seen.add(key)
                    yield turn

        for first in (index for index in range(len(conversations)) if index not in later):
            by_pass = defaultdict[int, list[Turn]](list)
            waiting = None
            for conversation in (conversations[index] for index in continued.get(first, [first])):
                row = hash(repr(conversation))
                passes[row] += 1  # A weighted source repeats whole rows, on purpose.
                by_pass[passes[row]] += new_turns(conversation, passes[row])
                waiting = conversation if pending_turns(conversation) else None
            yield from (Group(turns, waiting, first, is_later=not merges) for turns in by_pass.values())

    def documents(self, turns: Sequence[Document]) -> list[Document]:
        """Return what is stored and trained on for a group's turns: one dialogue, or else each turn."""
        turns = [turn for turn in turns if turn.anchors]
        kinds = {_kind(turn.prompt) for turn in turns}
        joins = self.shares and len(kinds) == 1 and all(image_key(turn.prompt) is None for turn in turns)
        return [Dialogue.from_turns(turns)] if joins else turns


def _kind(prompt: Prompt) -> Hashable:
    """Return the terms that change a reply's tokens. The others only say where it ends, and vary by the request."""
    terms = terms_of(prompt)
    return terms.adapter, terms.grammar


def _identity(prompt: Prompt) -> int:
    return hash((without_terms(prompt), _kind(prompt)))


def _rows_by_dialogue(conversations: Sequence[Conversation]) -> dict[int, list[int]]:
    """Find the rows that a longer one continues. Return all rows of each such conversation, by the first of them."""
    longest: dict[int, tuple[int, int]] = {}  # For a history: the turns and the last history of its longest sequel.
    lasts = []
    for conversation in conversations:
        openings = [] if pending_turns(conversation) else [each.history for each in _openings(conversation)]
        lasts.append(openings[-1] if openings else None)
        for history in openings[:-1]:
            if len(openings) > longest.get(history, (0,))[0]:
                longest[history] = len(openings), openings[-1]
    ends = {end for _, end in longest.values()}
    rows = defaultdict(list)
    for index, last in enumerate(lasts):
        if last is not None and (last in longest or last in ends):
            rows[longest[last][1] if last in longest else last].append(index)
    return {own[0]: own for own in rows.values() if len(own) > 1}


def _openings(conversation: Conversation) -> list[_Opening]:
    chat = conversation.content
    if not isinstance(chat, Chat):
        return []
    said = [hash(repr((chat.tools, chat.options)))]
    exact = [hash(repr((chat.tools, chat.options, chat.raw)))]
    for message in chat.messages:
        said.append(hash((said[-1], message["role"], message["content"], repr(message.get("tool_calls")))))
        exact.append(hash((exact[-1], repr(message))))
    return [_Opening(count, said[count], exact[min(count + 1, len(exact) - 1)]) for count in chat.openings]


def _ends_in_reply(conversation: Conversation) -> bool:
    chat = conversation.content
    return isinstance(chat, Chat) and chat.messages[-1]["role"] == "assistant" and has_reply(chat.messages[-1])


def pending_turns(conversation: Conversation) -> int:
    return len(conversation.content.pending) if isinstance(conversation.content, Chat) else 0
