"""Reads sources into distinct conversations, and accounts for every row."""

import hashlib
import itertools
import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from distill import digest, image_key, log, require
from distill.data.conversation import Chat, Conversation
from distill.data.linking import Linker
from distill.data.listing import EVERY_SPLIT
from distill.data.pictures import RowImages
from distill.data.readers import Source, files_of, read_rows
from distill.data.render import NO_REPLY, Renderer
from distill.data.rows import MAX_CHARACTERS, BadRow, batches, require_shallow, size_of, too_large
from distill.data.shapes import Row, parse_row
from distill.data.spool import Spool
from distill.data.survey import Survey
from distill.data.turns import MAX_TEXT, TooLong
from distill.progress import progress

_BATCH = 256
_WARNINGS = 10
_RECORDED = 1000
_UNIQUE_ID = 12  # Characters. A shorter id, such as a row's number, may recur in another source.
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

    sources: Sequence[Source] = ()
    linker: Linker = field(default_factory=Linker)
    conversations: Spool[Conversation] = field(default_factory=Spool)
    entries: list[Entry] = field(default_factory=list)
    requests: "array[int]" = field(default_factory=lambda: array("i"))  # The rows that each entry stands for.
    rejected: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)  # The first bad rows, each with its place and reason.
    shortened: int = 0  # Conversations whose last turns were too long.
    other_splits: list[str] = field(default_factory=list)  # Data files that were passed over for their names.
    too_long: int = 0  # Rows that were rejected or shortened for their length.
    survey: Survey = field(default_factory=Survey)
    with_images: int = 0  # Conversations that have any.

    @property
    def weights(self) -> list[float | None]:
        return [source.weight for source in self.sources]

    def counts(self, excluded: Counter[str] | None = None) -> dict[str, Any]:
        rejected = self.rejected + (excluded or Counter())
        read = len(self.entries) + self.rejected.total()
        counts = {"read": read, "kept": read - rejected.total(), "rejected": dict(rejected)}
        counts |= {"with_images": self.with_images} if self.with_images else {}
        counts |= {"other_splits": self.other_splits} if self.other_splits else {}
        counts |= {"shortened": self.shortened, "too_long": self.too_long, "skipped": self.skipped}
        return counts | self.survey.summary()


class _Kept(NamedTuple):
    conversation: Conversation
    row: Row
    reply: tuple[tuple[int, ...], set[str]] | None  # With logged replies: the last one's ids, and what it loses.


def read_prompts(
    sources: Sequence[Source],
    renderer: Renderer,
    logged: bool = False,
    max_bad_share: float = 0.5,
    linker: Linker | None = None,
) -> Reading:
    """Read the sources' distinct conversations. With `logged`, a row needs a reply, which also tells rows apart.

    Readings that share a `linker` can have conversations in common.
    """
    reading = Reading(sources, Linker() if linker is None else linker)
    known: dict[str, int] = {}
    for number, source in enumerate(sources):
        every = files_of(replace(source, split=EVERY_SPLIT)) or ()
        reading.other_splits += map(str, sorted(set(every) - set(files_of(source) or ())))
        read = 0
        bad = 0
        first = ""
        for place, result in _rendered(source, renderer, logged):
            read += 1
            if isinstance(result, BadRow):
                bad += 1
                first = first or f"{place}: {result}. {result.fix}".strip()
                _reject(reading, place, result)
                if bad == read == _HOPELESS:
                    break
                continue
            key = _key(result.conversation, logged)
            is_shortened = result.conversation.content != result.row.content
            reading.too_long += is_shortened
            reading.survey.add_request(result.row.sampling)
            if key in known:
                reading.rejected["duplicate"] += 1
                reading.requests[known[key]] += not is_shortened  # Shortened, it only looks like an earlier request.
            else:
                known[key] = len(reading.entries)
                reading.shortened += is_shortened
                _keep(reading, result, key=key, source=number, renderer=renderer)
                _examine(place, result, renderer, reading.survey)
        require(read, f"{source.path} holds no rows.")
        fault = f"{bad} of {read} rows are unusable, and data.max_bad_share is {max_bad_share}. The first is {first}"
        require(bad < read and bad <= max_bad_share * read, fault)
    for fault in reading.skipped[:_WARNINGS]:
        log.warning("Skipped %s", fault)
    if (more := reading.rejected.total() - reading.rejected["duplicate"] - _WARNINGS) > 0:
        log.warning("Skipped %d more rows; data.json lists them.", more)
    return reading


def _reject(reading: Reading, place: str, reason: BadRow) -> None:
    reading.rejected[str(reason)] += 1
    reading.too_long += isinstance(reason, TooLong)
    if len(reading.skipped) < _RECORDED:
        reading.skipped.append(f"{place}: {reason}")


def _keep(reading: Reading, kept: _Kept, *, key: str, source: int, renderer: Renderer) -> None:
    conversation = kept.conversation
    category = conversation.category and sys.intern(conversation.category)
    reading.conversations.append(conversation)
    said = renderer.said(conversation)
    reading.entries.append(Entry(key, _history(conversation, *said), source, category))
    reading.requests.append(1)
    name = kept.row.conversation
    if name and len(name) < _UNIQUE_ID:
        name = f"{reading.sources[source].path} {reading.sources[source].split} {name}"
    reading.linker.add(conversation, said, name)
    has_later = isinstance(conversation.content, Chat) and conversation.content.has_pending_images
    reading.with_images += has_later or image_key(conversation.prompt) is not None


def _examine(place: str, kept: _Kept, renderer: Renderer, survey: Survey) -> None:
    lost = survey.add_prompt(kept.conversation, renderer) | kept.row.lost
    if kept.reply:
        survey.replies.append(len(kept.reply[0]))
        lost |= {*kept.reply[1], *survey.earlier_losses(kept.conversation, renderer)}
    else:
        survey.add_unused_reply(kept.conversation, renderer)
    survey.add_losses(place, lost)


def _rendered(source: Source, renderer: Renderer, logged: bool) -> Iterator[tuple[str, _Kept | BadRow]]:
    """Yield each row's place, with its conversation or the reason why it has none."""
    limited = progress("Reading prompts", itertools.islice(read_rows(source), source.max_rows), unit=" rows", delay=5)
    parsed = ((place, *_parsed(row, place, source, renderer)) for place, row in limited)
    for batch in batches(parsed, _BATCH, MAX_TEXT, lambda item: item[2]):
        results = renderer.conversations([row if isinstance(row, BadRow) else row.content for _, row, _ in batch])
        for (place, row, _), result in zip(batch, results, strict=True):
            try:
                if isinstance(row, BadRow):
                    raise row
                if isinstance(result, BadRow):
                    raise result
                reply = renderer.require_reply(result) if logged else None
                yield place, _Kept(replace(result, category=row.category, source=source.label), row, reply)
            except BadRow as reason:
                cause = isinstance(row, Row) and str(reason) == NO_REPLY and row.reply_fault
                yield place, cause or reason


def _parsed(value: Any, place: str, source: Source, renderer: Renderer) -> tuple[Row | BadRow, int]:
    """Return what a row holds, and its size in characters."""
    images = renderer.images and RowImages(renderer.images, Path(place.rpartition(":")[0]).parent, source.fields)
    try:
        if images:
            require_shallow(value)
            value = images.taken_from(value)
        row = parse_row(value, source.fields)
        if images and images.has_columns:
            row = row._replace(content=images.placed_in(row.content))
        if (size := size_of(value)) > MAX_CHARACTERS:  # Parquet and the hub have no lines that would bound it.
            raise too_large()
    except BadRow as reason:
        return reason.with_traceback(None), 0  # Its frames would keep the row in memory.
    content = renderer.split_if_templated(row.content)
    return content if isinstance(content, BadRow) else row._replace(content=content), size


def _key(conversation: Conversation, logged: bool) -> str:
    content = conversation.content
    if logged:
        return digest([conversation.prompt, ascii(content)])
    pending = content.pending if isinstance(content, Chat) else ()
    return digest([conversation.prompt, pending] if pending else conversation.prompt)


def _history(conversation: Conversation, said: Sequence[str], system: str) -> tuple[int, ...]:
    """Hash the user's turns cumulatively, then the system prompt, which logs date. Skip replies, which logs strip."""
    content = conversation.content
    running = hashlib.blake2b(digest_size=8)
    hashes = []
    # The later steps of an agent's trace differ in their system prompts, yet belong to the same conversation.
    is_continued = isinstance(content, Chat) and len(content.openings) > 1
    for text in (*(" ".join(turn.split()) for turn in said), "[]" if is_continued else system):
        running.update(text.encode(errors="replace") + b"\0")
        hashes.append(int.from_bytes(running.digest()))
    return tuple(hashes)
