"""Defines what a draft learns from: a prompt with its reply, or all turns of a dialogue with their history once."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from distill.files import digest
from distill.marks import Grammar, strip_marks, terms_of, with_terms, without_terms


def shared_length(*sequences: Sequence[object]) -> int:
    """Count the leading items that all the sequences have in common."""
    rows = list(map(tuple, sequences))
    ends = range(1, 1 + min(map(len, rows), default=0))
    return bisect.bisect_left(ends, True, key=lambda end: any(row[:end] != rows[0][:end] for row in rows[1:]))


class Rows(NamedTuple):
    """Names some consecutive places in a document's tokens."""

    document: "Document"
    places: range


@dataclass(frozen=True)
class Document:
    """Holds one prompt and its reply, as token ids."""

    prompt: tuple[int, ...]
    reply: tuple[int, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        """Return the tokens that the target read: the prompt, and all of the reply but its last token."""
        return tuple(strip_marks(self.prompt)) + self.reply[:-1]

    @property
    def marked_tokens(self) -> tuple[int, ...]:
        """Return `tokens` with the prompt's marks, by which the target finds its images and its adapter."""
        return self.prompt + self.reply[:-1]

    @property
    def anchors(self) -> Sequence[int]:
        """Return the positions that a round can start from: each reply token that has a successor."""
        return self.spans[0]

    @property
    def key(self) -> str:
        return digest([self.prompt, self.reply])

    @property
    def labels(self) -> Sequence[int]:
        """Return the token that follows each of `tokens`."""
        return strip_marks(self.prompt + self.reply)[1:]

    @property
    def length(self) -> int:
        return sum(rows for _, rows in self.segments)

    @property
    def segments(self) -> list[tuple[int, int]]:
        """Return the runs of `tokens`, each as its first position and its length. All but the first are branches."""
        return [(0, len(self.prompt) + max(0, len(self.reply) - 1))]

    @property
    def spans(self) -> list[range]:
        """Return the anchors of each reply, as ascending places in `tokens`."""
        return [range(len(self.prompt), len(self.prompt) + len(self.reply) - 1)]

    @property
    def grammars(self) -> list[Grammar | None]:
        """Return the grammar of each reply, in the order of `spans`."""
        return [terms_of(self.prompt).grammar] * len(self.spans)

    @property
    def sources(self) -> list[Rows]:
        """Return the rows of a corpus's documents that make up this one."""
        return [Rows(self, range(self.length))]

    def turns(self) -> Iterator["Document"]:
        yield self

    def whole(self) -> "Document":
        """Return the document itself. A corpus on disk also gives outlines, which have only the sizes until then."""
        return self


class EarlierTurn(NamedTuple):
    """Holds a turn's prompt and reply as the first `shared` tokens of a dialogue's trunk, followed by `tail`."""

    shared: int
    tail: tuple[int, ...]
    prompt_length: int


@dataclass(frozen=True)
class Dialogue(Document):
    """Holds several turns. The longest is the trunk, and what another does not share with it is a branch.

    `tokens` are the trunk's, and then each branch's. A branch sees the trunk up to its fork, and itself. All turns
    have the trunk's adapter and grammar.
    """

    earlier: tuple[EarlierTurn, ...] = ()  # Those without a tail come first, in their order in the trunk.

    @classmethod
    def from_turns(cls, turns: Sequence[Document]) -> Document:
        """Join the turns of a conversation into a dialogue. A single turn is returned as it is."""
        *others, last = sorted(turns, key=lambda turn: len(turn.prompt))
        trunk = without_terms(last.prompt) + last.reply
        inside = []
        branches = []
        free = 0
        for turn in others:
            text = without_terms(turn.prompt) + turn.reply
            start = len(turn.prompt)
            if free <= start and len(text) <= len(last.prompt) and trunk[: len(text)] == text:
                inside.append(EarlierTurn(len(text), (), start))
                free = len(text)
            else:  # A draft pairs each row with the token after it, so the last shared row is repeated too.
                fork = max(0, shared_length(text[:start], trunk) - 1)
                branches.append(EarlierTurn(fork, text[fork:], start))
        return cls(last.prompt, last.reply, (*inside, *branches)) if others else last

    @property
    def tokens(self) -> tuple[int, ...]:
        return (*super().tokens, *(token for turn in self.earlier for token in turn.tail[:-1]))

    @property
    def labels(self) -> Sequence[int]:
        return [*super().labels, *(token for turn in self.earlier for token in turn.tail[1:])]

    @property
    def segments(self) -> list[tuple[int, int]]:
        return [*super().segments, *((turn.shared, len(turn.tail) - 1) for turn in self.earlier if turn.tail)]

    @property
    def spans(self) -> list[range]:
        spans = [*(range(t.prompt_length, t.shared - 1) for t in self.earlier if not t.tail), *super().spans]
        for turn in (turn for turn in self.earlier if turn.tail):
            row = spans[-1].stop
            spans.append(range(row + turn.prompt_length - turn.shared, row + len(turn.tail) - 1))
        return spans

    @property
    def anchors(self) -> Sequence[int]:
        return list(itertools.chain(*self.spans))

    @property
    def key(self) -> str:
        return digest([self.prompt, self.reply, self.earlier])

    def turns(self) -> Iterator[Document]:
        trunk = self.prompt + self.reply
        for turn in self.earlier:
            text = trunk[: turn.shared] + turn.tail
            yield Document(with_terms(text[: turn.prompt_length], terms_of(self.prompt)), text[turn.prompt_length :])
        yield Document(self.prompt, self.reply)


class Tally(NamedTuple):
    """Holds what is known of a corpus as a whole, so that a stored one need not be read for it."""

    prompts: Counter[int]  # How often each token occurs in them.
    replies: Counter[int]
    tokens: int
    longest: int  # The tokens of the longest turn.
    turns: int


@runtime_checkable
class Tallied(Protocol):
    """Declares a sequence of documents that may know its own tally."""

    @property
    def tally(self) -> Tally | None: ...


def tally(documents: Sequence[Document]) -> Tally:
    """Count the tokens and turns of a corpus, unless it knows them."""
    if isinstance(documents, Tallied) and documents.tally:
        return documents.tally
    prompts = Counter[int]()
    replies = Counter[int]()
    tokens = 0
    longest = 0
    turns = 0
    for document in documents:
        prompt = strip_marks(document.prompt)
        prompts.update(prompt)
        replies.update(document.reply)
        for turn in document.earlier if isinstance(document, Dialogue) else ():
            start = turn.prompt_length - turn.shared
            prompts.update(turn.tail[: max(0, start)])
            replies.update(turn.tail[start:] if turn.tail else prompt[turn.prompt_length : turn.shared])
        tokens += document.length
        longest = max(longest, *map(sum, document.segments))
        turns += len(document.spans)
    return Tally(prompts=prompts, replies=replies, tokens=tokens, longest=longest, turns=turns)
