"""Describes one training run and its result, and stores the results."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from distill import digest, read_json, write_json
from eval.stats import Estimate, paired_ratio, pooled_accept_length

DEPTH = 7
OURS = "Draftsmith"
EAGLE3 = "eagle3"
BLOCK = "block"


@dataclass(frozen=True)
class Trial:
    """Names a training run. Where ours leaves a field at 0, the recipe derives it."""

    side: str  # OURS, or a peer's name.
    kind: str  # EAGLE3 or BLOCK.
    replies: int
    batch_size: int = 0  # With it, and with neither `steps` nor `seconds`, the run is one epoch.
    rate: float = 0.0
    settings: dict[str, Any] = field(default_factory=dict)  # A peer's own keys, where they leave its defaults.
    steps: int = 0
    seconds: float = 0.0  # Of CPU time.
    is_search: bool = False  # It is scored on the selection replies, and not on the test's.


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    steps: int
    seconds: float  # Of CPU time, for building the draft and training it.
    counts: list[tuple[int, float]]  # Per held-out reply: its tokens after the first, and the rounds that emit them.
    accuracy: float  # The share of right first tokens on a few of those replies, in our replay.
    own_accuracy: float | None = None  # The same by a peer's own count.

    @property
    def accept_length(self) -> float:
        return pooled_accept_length(self.counts)

    @property
    def interval(self) -> Estimate:
        """Return the accept length with its 95% interval."""
        return paired_ratio(self.counts, [(1, 1)] * len(self.counts))

    def accepted_over(self, other: "Outcome") -> Estimate | None:
        """Return the ratio of accepted draft tokens per round, or None if either draft had none accepted."""
        if min(self.accept_length, other.accept_length) <= 1:
            return None
        ours, theirs = ([(tokens - rounds, rounds) for tokens, rounds in each.counts] for each in (self, other))
        return paired_ratio(ours, theirs)


Run = Callable[[Trial], Outcome]


@dataclass(frozen=True)
class Results:
    """Keeps a file for each finished trial, so that none is run twice."""

    folder: Path
    context: Callable[[Trial], Any]  # All else that a trial's result depends on, as JSON can hold it.
    run: Callable[[Trial, Path], Outcome]  # The path is where it may keep its state, if it has to pause.

    def __call__(self, trial: Trial) -> Outcome:
        path = self.folder / f"{trial.side}-{trial.kind}-{digest([asdict(trial), self.context(trial)])}.json"
        if not path.exists():
            paused = path.with_suffix(".paused")
            write_json(path, asdict(self.run(trial, paused)))
            paused.unlink(missing_ok=True)
        stored = read_json(path)
        stored.update(trial=trial, counts=list(map(tuple, stored["counts"])))
        return Outcome(**stored)
