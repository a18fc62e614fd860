"""Reads sources into distinct conversations, and accounts for every row."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from distill import digest, log, require
from distill.data.conversation import Chat, Conversation, Turn
from distill.data.readers import Source, read_rows
from distill.data.render import Renderer
from distill.data.rows import BadRow
from distill.data.shapes import parse
from distill.data.spool import Spool
from distill.progress import progress

_BATCH = 256
_WARNINGS, _RECORDED = 10, 1000
_HOPELESS = 2000  # A source whose first so many rows are all bad is not read to its end.


class Entry(NamedTuple):
    """Holds what splitting needs to know about a conversation."""

    key: str  # A hash of its content.
    history: tuple[int, ...]  # A running hash of its user turns, and lastly of its system prompt.
    source: int
    category: str | None


@dataclass
class Reading:
    """Holds the distinct conversations of some sources, in their order, and counts the rows that were rejected."""

    conversations: Spool[Conversation] = field(default_factory=Spool)
    entries: list[Entry] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)  # The first bad rows, each with its place and reason.
    shortened: int = 0  # Conversations whose last turns were too long.

    def counts(self, excluded: Counter[str] | None = None) -> dict[str, Any]:
        rejected, read = self.rejected + (excluded or Counter()), len(self.entries) + self.rejected.total()
        counts = {"read": read, "kept": read - rejected.total(), "rejected": dict(rejected)}
        return counts | {"shortened": self.shortened, "skipped": self.skipped}


def read_prompts(
    sources: Sequence[Source], renderer: Renderer, logged: bool = False, max_bad_share: float = 0.5
) -> Reading:
    """Read the sources' distinct conversations. With `logged`, a row needs a reply, which also tells rows apart."""
    reading, seen, categories = Reading(), set(), dict[str | None, str | None]()
    for number, source in enumerate(sources):
        read, bad, first = 0, 0, ""
        for place, result, shortened in _rendered(source, renderer, logged):
            read += 1
            if isinstance(result, BadRow):
                bad, first = bad + 1, first or f"{place}: {result}. {result.fix}".strip()
                reading.rejected[str(result)] += 1
                if len(reading.skipped) < _RECORDED:
                    reading.skipped.append(f"{place}: {result}")
                if bad == read == _HOPELESS:
                    break
            elif (key := _key(result, logged)) in seen:
                reading.rejected["duplicate"] += 1
            else:
                seen.add(key)
                category = categories.setdefault(result.category, result.category)  # Rows share one string.
                reading.conversations.append(result)
                reading.entries.append(Entry(key, _history(result, renderer), number, category))
                reading.shortened += shortened
        require(read, f"{source.path} holds no rows.")
        fault = f"{bad} of {read} rows are unusable, and data.max_bad_share is {max_bad_share}. The first is {first}"
        require(bad < read and bad <= max_bad_share * read, fault)
    for fault in reading.skipped[:_WARNINGS]:
        log.warning("Skipped %s", fault)
    if (more := reading.rejected.total() - reading.rejected["duplicate"] - _WARNINGS) > 0:
        log.warning("Skipped %d more rows; data.json lists them.", more)
    if reading.shortened:
        log.warning("%d conversations lose their last turns, which are too long.", reading.shortened)
    return reading


def _rendered(source: Source, renderer: Renderer, logged: bool) -> Iterator[tuple[str, Conversation | BadRow, bool]]:
    """Yield each row's place, its conversation or `BadRow`, and whether the conversation lost turns."""
    limited = itertools.islice(read_rows(source), source.max_rows)
    rows = iter(progress("Reading prompts", limited, unit=" rows", delay=5))
    while batch := list(itertools.islice(rows, _BATCH)):
        parsed = [_parsed(row, source) for _, row in batch]
        results = renderer.conversations([content for content, _ in parsed])
        for (place, _), (content, category), result in zip(batch, parsed, results, strict=True):
            try:
                if isinstance(result, BadRow):
                    raise result
                if logged:
                    renderer.require_reply(result)
                yield place, replace(result, category=category, source=source.label), result.content != content
            except BadRow as reason:
                yield place, reason, False


def _parsed(row: Any, source: Source) -> tuple[Chat | tuple[Turn, ...] | BadRow, str | None]:
    try:
        return parse(row, source.fields)
    except BadRow as reason:
        return reason, None


def _key(conversation: Conversation, logged: bool) -> str:
    content = conversation.content
    if logged:
        return digest([conversation.prompt, ascii(content)])
    pending = content.pending if isinstance(content, Chat) else ()
    return digest([conversation.prompt, pending] if pending else conversation.prompt)


def _history(conversation: Conversation, renderer: Renderer) -> tuple[int, ...]:
    """Hash the user's turns cumulatively, then the system prompt, which logs date. Skip replies, which logs strip."""
    content, running, hashes = conversation.content, hashlib.blake2b(digest_size=8), []
    said, system = renderer.said(conversation)
    # The later steps of an agent's trace differ in their system prompts, yet belong to the same conversation.
    is_continued = isinstance(content, Chat) and len(content.openings) > 1
    for text in (*(" ".join(turn.split()) for turn in said), "[]" if is_continued else system):
        running.update(text.encode(errors="replace") + b"\0")
        hashes.append(int.from_bytes(running.digest()))
    return tuple(hashes)
