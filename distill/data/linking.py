"""Finds the rows that belong to one conversation: they share its id, or a distinctive turn or a near duplicate of it.

Within a conversation, a turn always stands between the same others. A generic one, such as "yes" or a bot's greeting,
stands between different turns in different rows, and so joins none of them.
"""

import hashlib
import itertools
import re
import unicodedata
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from distill import image_key
from distill.data.conversation import Chat, Conversation, Message
from distill.data.template.renderer import Renderer

Flags = NDArray[np.bool_]
Labels = NDArray[np.int64]

_LONG = 12  # Words. Two people rarely write the same text of this length.
_TELLING = 4  # Words. A shorter turn says too little to identify a conversation by itself.
_NEAR = 2 / 3  # Of the shorter text's rare runs of words.
_USER, _OTHER, _OWN_REPLY = range(3)  # The kinds of a turn in a row. The row's own reply is no part of its prompt.

_COMMON = 20  # What more texts than this share is boilerplate.
_ENDS = 128  # Words compared at each end of a text. Applications put their own text before or after the user's.
_LEAST_SHARED = 3  # Runs, so five words in a row.
_BLOCK = 8192  # Texts whose overlaps are in memory at once.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, where each character is a word.
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[{_UNSPACED}]")
_STAMP = re.compile(r"\d(?:\d{3}-\d\d-\d\dt?|\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:z|[+-]\d\d:?\d\d| ?[ap]m\b)?)")
# A request's id: a UUID, or a long word of letters and digits. An image's name is longer still.
_ID = re.compile(
    r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\w*\d\w*\d)(?=\w*[a-z])(?:[0-9a-f]{8,40}|\w{16,48}))\b", re.A
)
# Words. Longer texts that end alike ask one question about different passages.
_ENDING = 8
_WITH_CONTEXT = 24


class Linked(NamedTuple):
    groups: Labels  # For each row, the number of its conversation.
    generic_openings: Labels  # For each row, how many of the user's turns come before the first distinctive one.


class Wording(NamedTuple):
    """Holds what linking needs of a text."""

    key: int
    length: int
    sketch: bytes


class Said(NamedTuple):
    """Holds what linking needs of a row."""

    kinds: list[int]
    turns: list[Wording]
    system: Wording | None  # Only for a row of one user turn.


class Linker:
    """Collects the turns of rows, each distinct turn once, and then joins the rows."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # Of the turns, by a hash of their words.
        self._by_text: dict[int, int] = {}  # That hash by their exact text, which a log repeats in many rows.
        self._unadded: dict[int, Wording] = {}
        self._sketches: list[bytes] = []
        self._lengths = array("i")
        self._turns = array("i")  # Those of all rows, one after another.
        self._kinds = array("b")
        self._counts = array("i")
        self._systems = array("i")  # For a row of one user turn, its system text; otherwise -1.
        self._ids = array("i")
        self._id_numbers: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, conversation: Conversation, said: tuple[list[str], str], conversation_id: str | None = None) -> None:
        """Add a row. `said` is what `Renderer.user_and_system_text` returns for it."""
        self.add_said(self.read(conversation, said), conversation_id)

    def read(self, conversation: Conversation, said: tuple[list[str], str]) -> Said:
        """Do the slow part of `add`. Any linker that has added the same rows so far can take the result."""
        users, system = said
        chat = conversation.content
        turns = list(_message_turns(chat.messages)) if isinstance(chat, Chat) and len(chat.messages) > 1 else []
        turns = turns or [(_USER, text) for text in users]
        is_text = image_key(conversation.prompt) is None  # The same words about another image are another prompt.
        is_opening = sum(kind != _OWN_REPLY for kind, _ in turns) == 1
        return Said(
            kinds=[kind for kind, _ in turns],
            turns=[self._words(text, is_users=kind == _USER, is_text=is_text) for kind, text in turns],
            system=self._words(system, is_users=False, is_text=is_text) if is_opening else None,
        )

    def add_said(self, said: Said, conversation_id: str | None = None) -> None:
        self._turns.extend(map(self._number, said.turns))
        self._kinds.extend(said.kinds)
        self._counts.append(len(said.turns))
        self._systems.append(self._number(said.system) if said.system else -1)
        self._ids.append(self._id_numbers.setdefault(conversation_id, len(self._id_numbers)) if conversation_id else -1)

    def _words(self, text: str, *, is_users: bool, is_text: bool) -> Wording:
        exact = hash((text, is_users, is_text))
        if exact not in self._by_text:
            words = plain_words(text)
            key = self._by_text[exact] = hash_words(words, is_users)
            if key not in self._numbers and key not in self._unadded:
                self._unadded[key] = Wording(key, len(words), _make_sketch(words) if is_users and is_text else b"")
        key = self._by_text[exact]
        return self._unadded.get(key) or Wording(key, 0, b"")  # Of a turn that has its number, the key says all.

    def _number(self, words: Wording) -> int:
        self._unadded.pop(words.key, None)
        number = self._numbers.setdefault(words.key, len(self._numbers))
        if number == len(self._sketches):
            self._sketches.append(words.sketch)
            self._lengths.append(words.length)
        return number

    def link(self) -> Linked:
        """Join the rows into conversations."""
        count = len(self)
        if not count:
            return Linked(np.zeros(0, np.int64), np.zeros(0, np.int64))
        rows = np.repeat(np.arange(count), self._counts)
        turns = np.array(self._turns)
        contained, near = _near_duplicates(self._sketches, (1.0, _NEAR))
        is_distinctive = self._find_distinctive(contained, most_before=2)
        # A looser likeness can make a turn look generic, such as where questions come with one retrieved text.
        is_nearly = is_distinctive if np.array_equal(near, contained) else self._find_distinctive(near, most_before=1)
        is_users = np.array(self._kinds) == _USER
        places = np.arange(len(turns))
        firsts = np.full(count, len(turns))
        lasts = np.zeros(count, np.int64)
        np.minimum.at(firsts, rows[is_users & is_distinctive], places[is_users & is_distinctive])
        np.maximum.at(lasts, rows[is_users & is_distinctive], places[is_users & is_distinctive])
        marks = [(is_distinctive, contained[turns]), (is_nearly, near[turns])]
        groups = self._join(rows, marks)
        if in_giant_conversation(
            groups
        ).any():  # Examples from a pool chain rows together, but none is ever a row's newest turn.
            live = [(kept & np.isin(labels, labels[places >= lasts[rows]]), labels) for kept, labels in marks]
            groups = self._join(rows, [*live, (places == firsts[rows], contained[turns])])
        return Linked(groups, np.bincount(rows[is_users & (places < firsts[rows])], minlength=count))

    def _join(self, rows: Labels, marks: Sequence[tuple[Flags, Labels]]) -> Labels:
        """Join the rows that share an id, or a label on turns that count. `rows` has the row of each turn."""
        pairs = [_pair_rows(rows[counts], labels[counts]) for counts, labels in marks]
        if len(self._id_numbers) >= 3:  # Fewer name a deployment or a user, not conversations.
            ids = np.array(self._ids)
            pairs.append(_pair_rows(np.flatnonzero(ids >= 0), ids[ids >= 0]))
        first, second = np.hstack(pairs)
        return _components(len(self), first, second)

    def telling_hashes(self) -> NDArray[np.uint64]:
        """Return the hash of each user turn that identifies its conversation."""
        if not len(self):
            return np.zeros(0, np.uint64)
        turns = np.array(self._turns, np.int64)
        is_telling = self._find_distinctive(np.arange(len(self._numbers)), most_before=2) & (
            np.array(self._kinds) == _USER
        )
        is_telling &= np.array(self._lengths)[turns] >= _TELLING
        return np.fromiter(self._numbers, np.uint64)[np.unique(turns[is_telling])]

    def _find_distinctive(self, labels: Labels, most_before: int) -> Flags:
        """Return for each turn of each row whether it is distinctive. Turns with one label count as the same.

        A short turn may follow one turn and lead to two, as when a reply is asked for again. A long one may follow
        `most_before`, and lead to a few more.
        """
        size = 2 * len(labels)
        turns = labels[np.array(self._turns, np.int64)]
        rows = np.repeat(np.arange(len(self)), self._counts)
        is_prompt = np.array(self._kinds) != _OWN_REPLY
        is_long = np.zeros(size, bool)
        is_long[labels[np.array(self._lengths) >= _LONG]] = True
        systems = np.array(self._systems, np.int64)
        starts = np.cumsum(self._counts, dtype=np.int64) - self._counts
        # "Summarise it" is generic if it comes under many system texts.
        openings = np.unique(turns[starts[systems >= 0]] * size + labels[systems[systems >= 0]])
        under_systems = np.bincount(openings // size, minlength=size)
        endings = np.setdiff1d(turns, turns[:-1][rows[1:] == rows[:-1]])  # About one for each conversation.
        most_after = np.where(is_long, np.clip(len(endings) // 4, 2, _COMMON), 2)
        is_telling = np.zeros(size, bool)
        is_telling[labels[np.array(self._lengths) >= _TELLING]] = True
        most_systems = np.where(is_telling, max(np.clip(len(endings), 2, _COMMON), len(self) // 20), 2)
        is_generic = under_systems > most_systems
        while True:  # Each pass looks past the generic turns, and so finds the next line of a script.
            kept = np.flatnonzero(~is_generic[turns])
            earlier = kept[:-1]
            later = kept[1:]
            are_next = (rows[earlier] == rows[later]) & (turns[earlier] != turns[later])
            pairs = turns[earlier] * size + turns[later]
            before = np.bincount(_unique(pairs[are_next]) % size, minlength=size)
            after = np.bincount(_unique(pairs[are_next & is_prompt[later]]) // size, minlength=size)
            is_found = (before > np.where(is_long, most_before, 1)) | (after > most_after)
            if not (is_found & ~is_generic).any():
                return ~is_generic[turns]
            is_generic |= is_found


def in_giant_conversation(groups: ArrayLike) -> Flags:
    """Return for each row whether its conversation has over a tenth of the rows, and ten times the usual number."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return sizes[numbers] > max(len(numbers) / 10, 10 * np.median(sizes))


def hash_words(words: Sequence[str], is_users: bool = True) -> int:
    """Hash a turn's words. Drafts store these hashes, so the function must not change."""
    text = " ".join(words).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8, person=b"user" if is_users else b"other").digest())


def assign_groups(prompts: Sequence[Conversation], renderer: Renderer) -> list[Conversation]:
    """Give each prompt the number of its conversation, for prompts that were stored without it."""
    linker = Linker()
    for prompt in prompts:
        linker.add(prompt, renderer.user_and_system_text(prompt))
    return [replace(each, group=group) for each, group in zip(prompts, linker.link().groups.tolist(), strict=True)]


def _message_turns(messages: Sequence[Message]) -> Iterator[tuple[int, str]]:
    """Yield the kind and the text of each turn. System text belongs to the application, so it is none."""
    for message, following in itertools.zip_longest(messages, messages[1:]):
        if message["role"] == "user":
            yield _USER, message["content"]
        elif message["role"] not in ("system", "developer"):
            is_own = following is None and message["role"] == "assistant"
            yield _OWN_REPLY if is_own else _OTHER, f"{message['content']} {message.get('tool_calls') or ''}"


def _pair_rows(rows: Labels, marks: Labels) -> Labels:
    """Return [2, pairs]: each of the rows, with one row that stands for all that have the same mark."""
    standing = np.zeros(marks.max(initial=0) + 1, np.int64)
    standing[marks] = rows
    return np.stack([rows, standing[marks]])


def _unique(values: Labels) -> Labels:
    """Do as `np.unique`, whose hash table is many times slower than a sort on millions of distinct values."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]


def plain_words(text: str) -> list[str]:
    """Return a text's words, without letter case, punctuation, ids, dates and times of day."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return _WORD.findall(_STAMP.sub(" ", _ID.sub(" ", folded))) or folded.split()


def _make_sketch(words: Sequence[str]) -> bytes:
    """Return what `_near_duplicates` needs of a text: a hash of each word near its ends."""
    ends = words if len(words) <= 2 * _ENDS else [*words[:_ENDS], *words[-_ENDS:]]
    return array("I", [zlib.crc32(word.encode(errors="replace")) for word in ends]).tobytes()


def _near_duplicates(sketches: Sequence[bytes], shares: Sequence[float]) -> list[Labels]:
    """Label the texts once for each of the `shares`. Two get one label if one has that share of the other's runs.

    At the lowest share, so do long texts with the same rare ending.

    It compares runs of three words, in time linear in the words, and first drops the runs that many texts share.
    MinHash would be smaller, but it takes all texts that fill one template for duplicates, and does not see a question
    inside a longer text.
    """
    count = len(sketches)
    runs, sizes = _rare_runs(sketches)
    by_run = runs.T.tocsr()
    found = [np.zeros((3, 0))]
    for start in range(0, count, _BLOCK):
        shared = (runs[start : start + _BLOCK] @ by_run).tocoo()
        first = shared.row + start
        share = shared.data / np.minimum(sizes[first], sizes[shared.col])
        is_close = (first < shared.col) & (shared.data >= _LEAST_SHARED) & (share >= min(shares))
        found.append(np.stack([first, shared.col, share])[:, is_close])
    pairs = np.hstack([*found, _alike_endings(sketches, min(shares))])
    labellings = []
    for least in shares:
        first, second = pairs[:2, pairs[2] >= least].astype(np.int64)
        labels = _components(count, first, second)
        # A long chain of texts that each resemble the next comes from a template.
        labellings.append(np.where(np.bincount(labels)[labels] > _COMMON, count + np.arange(count), labels))
    return labellings


def _alike_endings(sketches: Sequence[bytes], share: float) -> NDArray[np.float64]:
    """Return [3, pairs]: two texts that end in the same words as only a few do, and `share`."""
    size = array("I").itemsize
    endings = defaultdict[bytes, list[int]](list)
    for index, sketch in enumerate(sketches):
        if len(sketch) >= _WITH_CONTEXT * size:
            endings[sketch[-_ENDING * size :]].append(index)
    most = _most_sharing(sketches)
    pairs = [(own[0], other, share) for own in endings.values() if len(own) <= most for other in own[1:]]
    return np.array(pairs).reshape(-1, 3).T


def _most_sharing(sketches: Sequence[bytes]) -> int:
    """Return how many texts may share words that are no boilerplate."""
    return min(_COMMON, max(3, sum(map(bool, sketches)) // 4))


def _components(count: int, first: Labels, second: Labels) -> Labels:
    """Label `count` items, so that those connected by the pairs of `first` and `second` share a label."""
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _rare_runs(sketches: Sequence[bytes]) -> tuple[sparse.csr_array, Labels]:
    """Return [texts, runs], marking the runs that a few texts share, and each text's number of rare runs."""
    count = len(sketches)
    keys = np.concatenate([_runs(sketches[start : start + _BLOCK], start) for start in range(0, count, _BLOCK)])
    keys.sort()
    keys = keys[np.diff(keys, prepend=~keys[:1]) != 0]
    texts = keys.astype(np.uint32)
    keys >>= np.uint64(32)
    spans = np.diff(np.flatnonzero(np.r_[True, keys[1:] != keys[:-1], True])) if len(keys) else np.zeros(0, int)
    is_rare = spans <= _most_sharing(sketches)
    is_shared = is_rare & (spans > 1)
    sizes = np.bincount(texts[np.repeat(is_rare, spans)], minlength=count)
    rows = texts[np.repeat(is_shared, spans)].astype(np.int64)
    ends = np.r_[0, spans[is_shared].cumsum()]
    return sparse.csc_array((np.ones(len(rows), np.int32), rows, ends), (count, len(ends) - 1)).tocsr(), sizes


def _runs(sketches: Sequence[bytes], first: int) -> NDArray[np.uint64]:
    """Return a number for each run of three words: its hash in the upper half, and its text's index in the lower."""
    words = np.frombuffer(b"".join(sketches), np.uint32)
    lengths = [len(sketch) // words.itemsize for sketch in sketches]
    texts = np.repeat(np.arange(first, first + len(sketches), dtype=np.uint64), lengths)
    hashes = words[:-2] * np.uint32(0x9E3779B1) + words[1:-1] * np.uint32(0x85EBCA77) + words[2:]
    return (hashes.astype(np.uint64) << np.uint64(32) | texts[2:])[texts[:-2] == texts[2:]]
