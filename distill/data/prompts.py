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

from distill import digest, image_key, log, require, terms_of
from distill.data.conversation import Chat, Conversation
from distill.data.files.listing import EVERY_SPLIT
from distill.data.files.sources import Source, read_rows, source_files
from distill.data.linking import Linker, Said
from distill.data.rows.images import RowImages
from distill.data.rows.parse import Row, parse_row
from distill.data.spool import Spool
from distill.data.survey import Survey, prompt_losses
from distill.data.team import Team
from distill.data.template.renderer import NO_REPLY, Renderer
from distill.data.template.turns import MAX_TEXT, TooLong
from distill.data.values import MAX_CHARACTERS, BadRow, batches, count_characters, too_large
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
        if self.with_images:
            counts["with_images"] = self.with_images
        if self.other_splits:
            counts["other_splits"] = self.other_splits
        counts |= {"shortened": self.shortened, "too_long": self.too_long, "skipped": self.skipped}
        return counts | self.survey.summary()


class _Parsed(NamedTuple):
    place: str
    row: Row | BadRow
    characters: int


class _Kept(NamedTuple):
    conversation: Conversation
    row: Row
    reply: tuple[tuple[int, ...], set[str]] | None  # With logged replies: the last one's ids, and what it loses.
    lost: frozenset[str]  # Of its request.


class _Examined(NamedTuple):
    """Holds all that a reading keeps of a new conversation."""

    packed: bytes  # The conversation, as a `Spool` stores it.
    history: tuple[int, ...]
    category: str | None
    said: Said
    name: str | None  # The id that the row gives its conversation.
    has_images: bool
    lost: frozenset[str]
    prompt_tokens: int
    reply_tokens: int
    is_sample: bool  # Whether the reply was tokenised only for its length.


class _Usable(NamedTuple):
    key: str
    is_shortened: bool
    sampling: dict[str, float]
    examined: _Examined | None  # None for a row that is known to repeat an earlier one.


_Result = tuple[str, _Usable | BadRow]  # With the row's place.


def read_prompts(
    sources: Sequence[Source],
    renderer: Renderer,
    logged: bool = False,
    max_bad_share: float = 0.5,
    linker: Linker | None = None,
    team: Team | None = None,
) -> Reading:
    """Read the sources' distinct conversations. With `logged`, a row needs a reply, which also tells rows apart.

    Readings that share a `linker` can have conversations in common. The members of a `team` each render a share of
    the rows, and all get the reading that one would make alone.
    """
    reading = Reading(sources, Linker() if linker is None else linker)
    reader = _Reader(reading, renderer, logged, team=team or Team())
    for number in range(len(sources)):
        reader.read_source(number, max_bad_share)
    for fault in reading.skipped[:_WARNINGS]:
        log.warning("Skipped %s", fault)
    more = reading.rejected.total() - reading.rejected["duplicate"] - _WARNINGS
    if more > 0:
        log.warning("Skipped %d more rows; data.json lists them.", more)
    return reading


class _Reader:
    """Fills a `Reading`, one source after another. The slow work on a row changes nothing, so any member can do it."""

    def __init__(self, reading: Reading, renderer: Renderer, logged: bool, *, team: Team) -> None:
        self.team = team
        self.reading = reading
        self.renderer = renderer
        self.logged = logged
        self._known: dict[str, int] = {}  # The index of each entry, by its key.

    def read_source(self, number: int, max_bad_share: float) -> None:
        source = self.reading.sources[number]
        every = source_files(replace(source, split=EVERY_SPLIT)) or ()
        self.reading.other_splits += map(str, sorted(set(every) - set(source_files(source) or ())))
        read = 0
        bad = 0
        first = ""
        for place, result in self.team.merge(self._render_rows(source), size=_size):
            read += 1
            if not isinstance(result, BadRow):
                self._add(result, place, number)
                continue
            bad += 1
            first = first or f"{place}: {result}. {result.fix}".strip()
            self._reject(result, place)
            if bad == read == _HOPELESS:
                break
        require(read, f"{source.path} holds no rows.")
        fault = f"{bad} of {read} rows are unusable, and data.max_bad_share is {max_bad_share}. The first is {first}"
        require(bad < read and bad <= max_bad_share * read, fault)

    def _render_rows(self, source: Source) -> Iterator[_Result]:
        """Yield for this member's rows their conversation, or the reason why they have none."""
        rows = progress("Reading prompts", itertools.islice(read_rows(source), source.max_rows), unit=" rows", delay=5)
        parsed = (self._parse(value, place, source) for place, value in self.team.share(rows))
        for batch in batches(parsed, count=_BATCH, budget=MAX_TEXT, size=lambda each: each.characters):
            contents = [each.row if isinstance(each.row, BadRow) else each.row.content for each in batch]
            for each, conversation in zip(batch, self.renderer.conversations(contents), strict=True):
                kept = self._complete(each.row, conversation, source)
                yield each.place, kept if isinstance(kept, BadRow) else self._describe(kept)

    def _parse(self, value: Any, place: str, source: Source) -> _Parsed:
        store = self.renderer.images
        images = RowImages(store, Path(place.rpartition(":")[0]).parent, source.fields.get("images")) if store else None
        try:
            row = parse_row(value, source.fields, images)
            characters = count_characters(value) - (images.characters if images else 0)
            if characters > MAX_CHARACTERS:  # Parquet and the hub have no lines that would bound it.
                raise too_large()
        except BadRow as reason:
            return _Parsed(place, reason.with_traceback(None), 0)  # Its frames would keep the row in memory.
        content = self.renderer.split_if_templated(row.content)
        return _Parsed(place, content if isinstance(content, BadRow) else row._replace(content=content), characters)

    def _complete(self, row: Row | BadRow, conversation: Conversation | BadRow, source: Source) -> _Kept | BadRow:
        """Give a rendered row its terms and its slice, and its logged reply if it needs one."""
        if isinstance(row, BadRow):
            return row
        if isinstance(conversation, BadRow):
            return conversation
        try:
            conversation, lost = self.renderer.apply_terms(conversation, row)
            reply = self.renderer.require_reply(conversation) if self.logged else None
        except BadRow as reason:
            return row.reply_fault if row.reply_fault and str(reason) == NO_REPLY else reason
        return _Kept(replace(conversation, category=row.category, source=source.label), row, reply, lost=lost)

    def _describe(self, kept: _Kept) -> _Usable:
        key = _key(kept.conversation, self.logged)
        return _Usable(
            key=key,
            is_shortened=kept.conversation.content != kept.row.content,
            sampling=kept.row.sampling,
            examined=None if key in self._known else self._examine(kept),
        )

    def _examine(self, kept: _Kept) -> _Examined:
        survey = self.reading.survey
        conversation = kept.conversation
        is_chat = isinstance(conversation.content, Chat)
        has_later = isinstance(conversation.content, Chat) and conversation.content.has_pending_images
        users, system = self.renderer.user_and_system_text(conversation)
        lost = prompt_losses(conversation, self.renderer) | kept.lost
        if kept.reply:
            lost |= {*kept.reply[1], *survey.earlier_losses(conversation, self.renderer)}
        return _Examined(
            packed=Spool.pack(conversation),
            history=_history(conversation, users, system),
            category=_slice_name(conversation),
            said=self.reading.linker.read(conversation, (users, system)),
            name=kept.row.conversation,
            has_images=has_later or image_key(conversation.prompt) is not None,
            lost=frozenset(lost),
            prompt_tokens=len(conversation.prompt),
            reply_tokens=len(kept.reply[0]) if kept.reply else survey.measure_unused_reply(conversation, self.renderer),
            is_sample=is_chat and not kept.reply,
        )

    def _reject(self, reason: BadRow, place: str) -> None:
        self.reading.rejected[str(reason)] += 1
        self.reading.too_long += isinstance(reason, TooLong)
        if len(self.reading.skipped) < _RECORDED:
            self.reading.skipped.append(f"{place}: {reason}")

    def _add(self, row: _Usable, place: str, source: int) -> None:
        """Count a usable row, and keep it unless it repeats an earlier one."""
        reading = self.reading
        reading.too_long += row.is_shortened
        reading.survey.add_request(row.sampling)
        if row.examined is None or row.key in self._known:
            reading.rejected["duplicate"] += 1
            if not row.is_shortened:  # Shortened, it only looks like an earlier request.
                reading.requests[self._known[row.key]] += 1
            return
        self._known[row.key] = len(reading.entries)
        reading.shortened += row.is_shortened
        self._keep(row.examined, row.key, source)
        reading.survey.add_losses(place, row.examined.lost)

    def _keep(self, row: _Examined, key: str, source: int) -> None:
        reading = self.reading
        category = row.category and sys.intern(row.category)
        reading.conversations.append_packed(row.packed)
        reading.entries.append(Entry(key=key, history=row.history, source=source, category=category))
        reading.requests.append(1)
        name = row.name
        if name and len(name) < _UNIQUE_ID:
            name = f"{reading.sources[source].path} {reading.sources[source].split} {name}"
        reading.linker.add_said(row.said, name)
        reading.with_images += row.has_images
        reading.survey.add_lengths(row.prompt_tokens, row.reply_tokens, row.is_sample)


def _slice_name(conversation: Conversation) -> str | None:
    """Return the name of the slice over which held-out prompts are spread, within a source."""
    adapter = terms_of(conversation.prompt).adapter
    return f"{adapter}/{conversation.category}" if adapter else conversation.category


def _size(result: _Result) -> int:
    _, row = result
    return 0 if isinstance(row, BadRow) or row.examined is None else len(row.examined.packed)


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
