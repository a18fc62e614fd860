"""Chooses a checkpoint and a depth by measured speedup."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from distill.data.prompts import Prompt
from distill.drafters.base import Proposer
from eval.decode import Decoded
from eval.measure import Arm, Bench
from eval.stats import accept_length, speedup


class Candidate(NamedTuple):
    draft: str
    depth: int


@dataclass(frozen=True)
class Race:
    """Drafts at several depths against the baseline, on the same prompts."""

    baseline: list[Decoded]
    runs: dict[Candidate, list[Decoded]]

    @classmethod
    def run(
        cls, bench: Bench, drafts: Mapping[str, Proposer], depths: Sequence[int], prompts: Sequence[Prompt], label: str
    ) -> "Race":
        candidates = [Candidate(name, depth) for name in drafts for depth in depths]
        arms: dict[Candidate | None, Arm] = {None: bench.arm()}
        for candidate in candidates:
            arms[candidate] = bench.arm(drafts[candidate.draft], candidate.depth)
        runs = bench.time(arms, prompts, label)
        return cls(runs[None], {candidate: runs[candidate] for candidate in candidates})

    @property
    def winner(self) -> Candidate:
        """The fastest; where the paired interval cannot separate others from it, the highest accept length."""
        by_speed = sorted(self.runs, key=lambda candidate: -speedup(self.baseline, self.runs[candidate]).value)
        fastest, *others = by_speed
        close = [other for other in others if not speedup(self.runs[other], self.runs[fastest]).above_one]
        return max([fastest, *close], key=lambda candidate: accept_length(self.runs[candidate]))

    def table(self) -> list[dict[str, Any]]:
        return [
            candidate._asdict()
            | {"accept_length": accept_length(runs), "speedup": asdict(speedup(self.baseline, runs))}
            for candidate, runs in self.runs.items()
        ]
