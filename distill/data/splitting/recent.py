"""Samples and splits the recent rows of a log that keeps growing."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

from distill import digest, require, without_terms
from distill.data.conversation import Conversation
from distill.data.linking import in_giant_conversation
from distill.data.prompts import Reading
from distill.data.splitting.splits import (
    Data,
    IsSeen,
    Limits,
    Pool,
    Splits,
    conversation_ids,
    held_out_count,
    mix,
    summarise,
)
from distill.data.spool import View


class Logs:
    """Holds all rows of the logs, each with the number of its conversation."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.groups = conversation_ids(reading.entries, reading.linker)

    def count_conversations(self, rows: Iterable[int]) -> int:
        return len({self.groups[row] for row in rows})

    def sample(self, rows: Sequence[int], limit: int | None, is_seen: IsSeen) -> list[Conversation]:
        """Return prompts that stand for the traffic in these rows, and that the draft has not seen."""
        pool = Pool(self.reading, self.groups, rows)
        return pool.conversations(pool.test(self._in_order(rows), limit, is_seen)[0])

    def split(self, recent: Sequence[int], limits: Limits, *, is_seen: IsSeen, old_share: float, seed: int) -> Data:
        """Hold out recent conversations, and train on the other `recent` rows, mixed with a share of older ones."""
        reading = self.reading
        recent = self._in_order(recent)
        tested, selected = self._hold_out(recent, limits, is_seen)
        held = tested | selected
        pool = Pool(reading, self.groups, recent)
        test, selection = (
            pool.sample([row for row in recent if self.groups[row] in groups], limit)
            for groups, limit in ((tested, limits.test), (selected, limits.selection))
        )
        is_recent = set(recent)
        new = [row for row in recent if self.groups[row] not in held]
        old = [row for row, group in enumerate(self.groups) if row not in is_recent and group not in held]
        training = self._mix(new, old, limit=limits.training, old_share=old_share, seed=seed)
        held_out = View(reading.conversations, [row for row, group in enumerate(self.groups) if group in held])
        splits = Splits(
            training=View(reading.conversations, training),
            selection=pool.conversations(selection),
            test=pool.conversations(test),
            held_out=frozenset(hash(without_terms(each.prompt)) for each in held_out),
        )
        counts = reading.counts() | {"conversations": len(set(self.groups)), "recent": len(recent)}
        key = digest([[reading.entries[row].key for row in part] for part in (training, selection)])
        return Data(splits, summarise(counts, splits), key)

    def _in_order(self, rows: Iterable[int]) -> list[int]:
        """Order rows by their conversations, whose numbers say nothing of their time or content."""
        return sorted(rows, key=lambda row: (self.groups[row], self.reading.entries[row].key))

    def _hold_out(self, recent: Sequence[int], limits: Limits, is_seen: IsSeen) -> tuple[set[int], set[int]]:
        """Choose the conversations for the test and for selection. Few have to give a larger share than in a run."""
        candidates = list(dict.fromkeys(self.groups[row] for row in recent))
        count = len(candidates)
        require(count >= 3, f"The logs hold {count} distinct conversations, and splitting takes at least 3.")
        tested = max(held_out_count(count), min(limits.test or count, count // 5))
        selected = max(1, min(limits.selection or count, count // 10))
        rows = defaultdict(list)
        for row in itertools.compress(itertools.count(), ~in_giant_conversation(self.groups)):
            rows[self.groups[row]].append(row)
        ordinary = [group for group in candidates if group in rows]
        unseen = (group for group in ordinary if not any(map(is_seen, View(self.reading.conversations, rows[group]))))
        test = set(itertools.islice(unseen, tested)) or set(ordinary[:tested])  # The report then says that it leaks.
        rest = itertools.chain(unseen, ordinary)
        return test, set(itertools.islice((group for group in rest if group not in test), selected))

    def _mix(self, new: Sequence[int], old: list[int], *, limit: int | None, old_share: float, seed: int) -> list[int]:
        """Return the training rows, shuffled so that a budget that stops early keeps the shares."""
        rng = random.Random(f"mix {seed}")
        rng.shuffle(old)
        entries = self.reading.entries
        weights = self.reading.weights
        room = limit and max(1, limit - min(len(old), round(old_share * limit)))
        rows = mix(new, entries, weights=weights, limit=room)
        if wanted := min(len(old), round(len(rows) * old_share / (1 - old_share))):
            rows += mix(old, entries, weights=weights, limit=wanted)
        rng.shuffle(rows)
        return rows[:limit]
