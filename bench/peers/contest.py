"""Decides which trials to run: each peer's search and full run, and ours at the best peer's work and time."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from bench.peers.entries import Entry
from bench.peers.trials import OURS, Outcome, Run, Trial

# The best rate falls with this power of a run's length. Our own recipe derives its rate by the same rule.
LENGTH_POWER = 0.185
_MOST_FURTHER_RATES = 2
_SAME_TIME = 0.95  # A peer that took this share of the best one's time needs no longer run.
_FIRST_SHARE = 6  # The search for the replies that we need begins at this fraction of them.
_FEWEST_REPLIES = 8


@dataclass(frozen=True)
class Search:
    """Holds a peer's trials on the selection replies."""

    entry: Entry
    outcomes: list[Outcome]

    @property
    def best(self) -> Trial:
        return _best(self.outcomes).trial

    @property
    def is_bracketed(self) -> bool:
        """Return whether both a lower and a higher rate than the best were tried at its batch size."""
        rates = [each.trial.rate for each in self.outcomes if each.trial.batch_size == self.best.batch_size]
        return min(rates) < self.best.rate < max(rates)

    def full_trial(self, replies: int) -> Trial:
        rate = self.best.rate * (self.best.replies / replies) ** LENGTH_POWER
        return replace(self.best, replies=replies, rate=float(f"{rate:.2g}"), is_search=False)


@dataclass
class Contest:
    """Holds all results for one kind of draft."""

    kind: str
    searches: list[Search]
    peers: list[Outcome]  # One epoch of each.
    longer: list[Outcome]  # Of the peers that were faster than the best one, in its time.
    equal_steps: Outcome | None = None
    equal_time: Outcome | None = None
    fewer_replies: list[Outcome] = field(default_factory=list)

    @property
    def best(self) -> Outcome:
        """Return the best peer's epoch, which sets the replies, the steps and the time."""
        return _best(self.peers)

    @property
    def best_in_time(self) -> Outcome:
        return _best([*self.peers, *self.longer])


def _best(outcomes: Sequence[Outcome]) -> Outcome:
    return max(outcomes, key=lambda each: each.accept_length)


def search(entry: Entry, run: Run, replies: int) -> Search:
    """Try each rate with each batch size, then further rates while the best is at an end, then the entry's options."""
    first = Trial(entry.side, entry.kind, replies, settings=entry.settings, is_search=True)
    grid = [replace(first, batch_size=size, rate=rate) for size in entry.batch_sizes for rate in entry.rates]
    found = Search(entry, [run(trial) for trial in grid])
    for _ in range(_MOST_FURTHER_RATES):
        if not found.is_bracketed:
            factor = 2 if found.best.rate >= max(entry.rates) else 0.5
            found.outcomes.append(run(replace(found.best, rate=factor * found.best.rate)))
    for option in entry.options:
        found.outcomes.append(run(replace(found.best, settings=found.best.settings | option)))
    return found


def train_peers(entries: Sequence[Entry], run: Run, replies: int, *, search_replies: int = 0) -> Contest:
    """Give each peer one epoch at its best settings. One that is faster than the best peer also gets that one's time.

    One that is slower and worse gets no second run, since less time could only lower its score.
    """
    searches = []
    peers = []
    for entry in entries:
        searches.append(search(entry, run, min(replies, search_replies or entry.search_replies)))
        peers.append(run(searches[-1].full_trial(replies)))
    seconds = _best(peers).seconds
    faster = [each for each in peers if each.seconds < _SAME_TIME * seconds]
    longer = [run(replace(each.trial, steps=round(each.steps * seconds / each.seconds))) for each in faster]
    return Contest(entries[0].kind, searches, peers, longer=longer)


def train_ours(contest: Contest, run: Run) -> None:
    """Add our draft at the best peer's replies and steps, and at its replies and CPU time."""
    best = contest.best
    ours = Trial(OURS, contest.kind, best.trial.replies)
    contest.equal_steps = run(replace(ours, batch_size=best.trial.batch_size))
    contest.equal_time = run(replace(ours, seconds=round(best.seconds, 1)))


def try_fewer_replies(contest: Contest, run: Run) -> None:
    """Add our recipe on ever more or ever fewer replies, until the best peer's accept length lies between two runs."""
    most = contest.best.trial.replies
    replies = max(most // _FIRST_SHARE, min(most, _FEWEST_REPLIES))
    tried = {}
    while replies not in tried:
        tried[replies] = run(Trial(OURS, contest.kind, replies))
        reached = [each.accept_length >= contest.best.accept_length for each in tried.values()]
        if all(reached) and replies // 2 >= _FEWEST_REPLIES:
            replies //= 2
        elif not any(reached):
            replies = min(most, 2 * replies)
    contest.fewer_replies = [tried[count] for count in sorted(tried)]


def replies_needed(outcomes: Sequence[Outcome], accept_length: float) -> float | None:
    """Interpolate, on a log scale, between the runs on either side of an accept length. None if there are no such."""
    for low, high in itertools.pairwise(outcomes):
        if low.accept_length < accept_length <= high.accept_length:
            share = (accept_length - low.accept_length) / (high.accept_length - low.accept_length)
            return low.trial.replies * math.pow(high.trial.replies / low.trial.replies, share)
    return None
