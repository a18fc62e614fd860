"""Chooses a draft and the shape of its proposals by measured speedup."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from distill.drafters import LOOKUP, Proposer
from distill.drafters.lookup.proposer import Lookup
from eval.costs import steady_speedups
from eval.decode import Decoded
from eval.measure import Bench, Decoder, Prompts
from eval.stats import accept_length, decode_only_speedup, speedup, totals

_CLOSE = 1.1  # A speedup lead of this ratio wins outright, since with few prompts an interval separates nothing.


class Candidate(NamedTuple):
    draft: str
    depth: int
    nodes: int = 0  # The size of a tree; 0 means a chain.


def candidates_of(draft: str, depths: Sequence[int], nodes: Sequence[int]) -> list[Candidate]:
    return [Candidate(draft, depth, size) for size in ((0,) if draft == LOOKUP else nodes) for depth in depths]


def paired_chains(draft: str, depths: Sequence[int], lookup_depth: int) -> list[Candidate]:
    """Return a draft's chains with lookup. The pair ends them by their cost, so its deepest is as deep as lookup's."""
    *shallower, deepest = sorted(depths)
    return candidates_of(draft, [*shallower, max(deepest, lookup_depth)], [0])


@dataclass(frozen=True)
class Comparison:
    """Holds the timed runs of the baseline and of each draft in each shape, all on the same prompts."""

    baseline: list[Decoded]
    runs: dict[Candidate, list[Decoded]]
    lookup: tuple[Candidate, list[Decoded]] | None = None  # Prompt lookup, timed for reference. It cannot win.
    alone: "Comparison | None" = None  # If the chains in `runs` are with lookup: the same drafts without it.
    rivals: dict[str, dict[Candidate, list[Decoded]]] = field(default_factory=dict)  # By role. They cannot win either.
    steady: dict[Candidate, float] = field(default_factory=dict)  # Speedups that count in place of the timed ones.

    @classmethod
    def run(
        cls,
        bench: Bench,
        drafts: Mapping[str, Proposer],
        depths: Sequence[int],
        prompts: Prompts,
        label: str,
        nodes: Sequence[int] = (0,),
        lookup: bool = False,
        pairs: Mapping[str, Proposer] | None = None,
        rivals: Mapping[str, Mapping[Candidate, Proposer]] | None = None,
        lookup_depth: int = 0,
    ) -> "Comparison":
        """Time plain decoding and each draft at each depth and tree size. `lookup` adds prompt lookup beside them.

        `pairs` holds drafts together with lookup. They take the place of those drafts' chains, but not of their trees.
        """
        candidates = [each for name in drafts for each in candidates_of(name, depths, nodes)]
        pairs = pairs or {}
        decoders: dict[Hashable, Decoder] = {None: bench.decoder()}
        for candidate in candidates:
            decoders[candidate] = bench.decoder(drafts[candidate.draft], candidate.depth, candidate.nodes)
        chains = [each for name in pairs for each in paired_chains(name, depths, lookup_depth)]
        decoders |= {(LOOKUP, each): bench.decoder(pairs[each.draft], each.depth) for each in chains}
        free = Candidate(LOOKUP, max(lookup_depth, *depths)) if lookup and LOOKUP not in drafts else None
        if free:
            decoders[free] = bench.decoder(Lookup(), free.depth)
        others = [(role, shape, draft) for role, own in (rivals or {}).items() for shape, draft in own.items()]
        decoders |= {(role, shape): bench.decoder(draft, shape.depth, shape.nodes) for role, shape, draft in others}
        runs = bench.time(decoders, prompts, label)
        alone = cls(runs[None], {candidate: runs[candidate] for candidate in candidates}, free and (free, runs[free]))
        alone.rivals.update({role: {shape: runs[role, shape] for shape in own} for role, own in (rivals or {}).items()})
        if not pairs:
            return alone
        unpaired = {each: runs[each] for each in candidates if each.nodes or each.draft not in pairs}
        return replace(alone, runs={each: runs[LOOKUP, each] for each in chains} | unpaired, alone=alone)

    def by_round_costs(self, bench: Bench, drafts: Mapping[str, Proposer]) -> "Comparison":
        """Rank one run's checkpoints by their exact rounds times a round's cost, which is steadier than wall time."""
        runs = {candidate: (candidate.depth, candidate.nodes, each) for candidate, each in self.runs.items()}
        speedups = steady_speedups(bench, next(iter(drafts.values())), list(runs.values()))
        return replace(self, steady=dict(zip(runs, speedups, strict=True)))

    @property
    def winner(self) -> Candidate:
        return self._best(list(self.runs))

    def ranking(self) -> list[dict[str, Any]]:
        """Return a row for each draft in its best shape, the winner first."""
        left = list(self.runs)
        rows = list[dict[str, Any]]()
        while left:
            best = self._best(left)
            against = self._against_winner(self.runs[best]) if rows else None
            rows.append(self._row(best, self.runs[best]) | {"against_winner": against})
            left = [candidate for candidate in left if candidate.draft != best.draft]
        return rows

    def table(self) -> list[dict[str, Any]]:
        steady = {candidate: {"steady": value} for candidate, value in self.steady.items()}
        return [self._row(candidate, runs) | steady.get(candidate, {}) for candidate, runs in self.runs.items()]

    def lookup_row(self) -> dict[str, Any] | None:
        return self.lookup and self._row(*self.lookup) | {"against_winner": self._against_winner(self.lookup[1])}

    def rival_rows(self) -> dict[str, dict[str, Any]]:
        """Return a row for each rival in its fastest shape, by its role."""
        best = {role: (replace(self, runs=runs, steady={}).winner, runs) for role, runs in self.rivals.items()}
        return {
            role: self._row(shape, runs[shape]) | {"against_winner": self._against_winner(runs[shape])}
            for role, (shape, runs) in best.items()
        }

    def alone_row(self) -> dict[str, Any] | None:
        """Return the row of the winning draft without lookup, in its best shape, if the winner is with lookup."""
        if self.alone is None or self.winner.draft == LOOKUP or self.winner.nodes:
            return None
        best = self.alone._best([candidate for candidate in self.alone.runs if candidate.draft == self.winner.draft])
        runs = self.alone.runs[best]
        return self._row(best, runs) | {"against_winner": self._against_winner(runs)}

    def _best(self, candidates: list[Candidate]) -> Candidate:
        """Pick the fastest. Accept length breaks a tie within one shape only: a deeper chain always accepts more."""
        if self.steady:
            return max(candidates, key=self.steady.__getitem__)
        fastest, *others = sorted(candidates, key=lambda candidate: -speedup(self.baseline, self.runs[candidate]).value)
        leads = {other: speedup(self.runs[other], self.runs[fastest]) for other in others if other[1:] == fastest[1:]}
        close = [other for other, lead in leads.items() if lead.low and not lead.above_one and lead.value < _CLOSE]
        return max([fastest, *close], key=lambda candidate: accept_length(self.runs[candidate]))

    def _against_winner(self, runs: list[Decoded]) -> dict[str, Any]:
        return asdict(speedup(self.runs[self.winner], runs))

    def _row(self, candidate: Candidate, runs: list[Decoded]) -> dict[str, Any]:
        decode_only = decode_only_speedup(self.baseline, runs)
        return candidate._asdict() | {
            "accept_length": accept_length(runs),
            "speedup": asdict(speedup(self.baseline, runs)),
            "decode_only_speedup": decode_only and asdict(decode_only),
            "speculative": totals(runs),
        }
