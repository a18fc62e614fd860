"""Chooses a draft and the shape of its proposals by measured speedup."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from distill import Document
from distill.drafters import LOOKUP, Proposer, Shape
from distill.drafters.lookup import Lookup
from eval.costs import RoundCosts, loop_costs
from eval.decode import Decoded
from eval.measure import Bench, Decoder, Prompts
from eval.replay import Round
from eval.stats import accept_length, cold_speedup, decode_only_speedup, speedup, totals
from eval.typical import typical_document

_CLOSE = 1.1  # A speedup lead of this ratio wins outright, since with few prompts an interval separates nothing.
STARTS = 3
REPEATS = 6  # Of each timed round, from each start.


class Candidate(NamedTuple):
    draft: str
    depth: int
    nodes: int = 0  # The size of a tree; 0 means a chain.

    @property
    def shape(self) -> Shape:
        return Shape(self.depth, nodes=self.nodes)


def list_candidates(draft: str, depths: Sequence[int], nodes: Sequence[int]) -> list[Candidate]:
    """Return a draft at each depth and tree size. Prompt lookup proposes only chains."""
    sizes = [0] if draft == LOOKUP else nodes
    return [Candidate(draft, depth, size) for size in sizes for depth in depths]


def paired_chains(draft: str, depths: Sequence[int], lookup_depth: int) -> list[Candidate]:
    """Return a draft's chains with lookup. The pair ends them by their cost, so its deepest is as deep as lookup's."""
    *shallower, deepest = sorted(depths)
    return list_candidates(draft, [*shallower, max(deepest, lookup_depth)], [0])


@dataclass(frozen=True)
class Lineup:
    """Says what a comparison times beside plain decoding: each draft at each depth and tree size, and some others."""

    drafts: Mapping[str, Proposer]
    depths: Sequence[int]
    nodes: Sequence[int] = (0,)
    lookup: bool = False  # Whether prompt lookup is timed too.
    lookup_depth: int = 0  # How deep prompt lookup and the pairs may go, if that is beyond `depths`.
    # Drafts together with lookup. They take the place of those drafts' chains, but not of their trees.
    pairs: Mapping[str, Proposer] = field(default_factory=dict)
    rivals: Mapping[str, Mapping[Candidate, Proposer]] = field(default_factory=dict)  # By role.

    @property
    def candidates(self) -> list[Candidate]:
        return [each for name in self.drafts for each in list_candidates(name, self.depths, self.nodes)]

    @property
    def paired(self) -> list[Candidate]:
        return [each for name in self.pairs for each in paired_chains(name, self.depths, self.lookup_depth)]

    @property
    def lookup_candidate(self) -> Candidate | None:
        is_timed = self.lookup and LOOKUP not in self.drafts
        return Candidate(LOOKUP, max(self.lookup_depth, *self.depths)) if is_timed else None

    def decoders(self, bench: Bench) -> dict[Hashable, Decoder]:
        """Return all that is to be timed, with plain decoding first."""
        decoders: dict[Hashable, Decoder] = {None: bench.decoder()}
        for each in self.candidates:
            decoders[each] = bench.decoder(self.drafts[each.draft], each.depth, each.nodes)
        for each in self.paired:
            decoders[LOOKUP, each] = bench.decoder(self.pairs[each.draft], each.depth)
        if lookup := self.lookup_candidate:
            decoders[lookup] = bench.decoder(Lookup(), lookup.depth)
        for role, rival in self.rivals.items():
            for each, draft in rival.items():
                decoders[role, each] = bench.decoder(draft, each.depth, each.nodes)
        return decoders


@dataclass(frozen=True)
class Comparison:
    """Holds the timed runs of the baseline and of each draft in each shape, all on the same prompts."""

    baseline: list[Decoded]
    runs: dict[Candidate, list[Decoded]]
    lookup: tuple[Candidate, list[Decoded]] | None = None  # Prompt lookup, timed for reference. It cannot win.
    alone: "Comparison | None" = None  # If the chains in `runs` are with lookup: the same drafts without it.
    rivals: dict[str, dict[Candidate, list[Decoded]]] = field(default_factory=dict)  # By role. They cannot win either.
    steady: dict[Candidate, float] = field(default_factory=dict)  # Speedups that count in place of the timed ones.

    def rank_by_round_costs(self, bench: Bench, draft: Proposer) -> "Comparison":
        """Rank one run's checkpoints by their exact rounds times a round's cost, which is steadier than wall time.

        All of them cost the same, so `draft` is any one.
        """
        replies = [Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in self.baseline]
        document = typical_document(replies, bench.max_new_tokens)
        # A cut chain costs what a shorter one does.
        depths = sorted({1, *(candidate.depth for candidate in self.runs)})
        prefix = int(fmean(run.prefix_tokens for run in self.baseline))
        trees = list(dict.fromkeys(candidate.shape for candidate in self.runs if candidate.nodes))
        costs = loop_costs(
            bench, draft, depths, document=document, repeats=REPEATS, trees=trees, starts=STARTS, prefix=prefix
        )
        return self.rank_by({candidate.draft: costs for candidate in self.runs})

    def rank_by(self, costs: Mapping[str, RoundCosts]) -> "Comparison":
        """Rank the candidates by their exact rounds at the costs of their drafts."""
        steady = {}
        for candidate, runs in self.runs.items():
            rounds = [map(Round, run.proposed, run.rounds) for run in runs]
            tree = candidate.shape if candidate.nodes else None
            steady[candidate] = costs[candidate.draft].counted_speedup(rounds, tree)
        return replace(self, steady=steady)

    @property
    def winner(self) -> Candidate:
        return self._best(list(self.runs))

    def ranking(self) -> list[dict[str, Any]]:
        """Return a row for each draft in its best shape, the winner first."""
        left = list(self.runs)
        rows = list[dict[str, Any]]()
        while left:
            best = self._best(left)
            if rows:
                rows.append(self._row_against_winner(best, self.runs[best]))
            else:
                rows.append(self._row(best, self.runs[best]) | {"against_winner": None})
            left = [candidate for candidate in left if candidate.draft != best.draft]
        return rows

    def table(self) -> list[dict[str, Any]]:
        steady = {candidate: {"steady": value} for candidate, value in self.steady.items()}
        return [self._row(candidate, runs) | steady.get(candidate, {}) for candidate, runs in self.runs.items()]

    def lookup_row(self) -> dict[str, Any] | None:
        if self.lookup is None:
            return None
        candidate, runs = self.lookup
        return self._row_against_winner(candidate, runs)

    def rival_rows(self) -> dict[str, dict[str, Any]]:
        """Return a row for each rival in its fastest shape, by its role."""
        rows = {}
        for role, runs in self.rivals.items():
            best = Comparison(self.baseline, runs).winner
            rows[role] = self._row_against_winner(best, runs[best])
        return rows

    def alone_row(self) -> dict[str, Any] | None:
        """Return the row of the winning draft without lookup, in its best shape, if the winner is with lookup."""
        if self.alone is None or self.winner.draft == LOOKUP or self.winner.nodes:
            return None
        best = self.alone._best([candidate for candidate in self.alone.runs if candidate.draft == self.winner.draft])
        return self._row_against_winner(best, self.alone.runs[best])

    def _best(self, candidates: list[Candidate]) -> Candidate:
        """Pick the fastest. Accept length breaks a tie within one shape only: a deeper chain always accepts more."""
        if self.steady:
            return max(candidates, key=self.steady.__getitem__)
        fastest, *others = sorted(candidates, key=lambda candidate: -speedup(self.baseline, self.runs[candidate]).value)
        alike = [other for other in others if other.shape == fastest.shape]
        leads = {other: speedup(self.runs[other], self.runs[fastest]) for other in alike}
        close = [other for other, lead in leads.items() if lead.low and not lead.above_one and lead.value < _CLOSE]
        return max([fastest, *close], key=lambda candidate: accept_length(self.runs[candidate]))

    def _row_against_winner(self, candidate: Candidate, runs: list[Decoded]) -> dict[str, Any]:
        return self._row(candidate, runs) | {"against_winner": asdict(speedup(self.runs[self.winner], runs))}

    def _row(self, candidate: Candidate, runs: list[Decoded]) -> dict[str, Any]:
        decode_only = decode_only_speedup(self.baseline, runs)
        cold = cold_speedup(self.baseline, runs)
        return candidate._asdict() | {
            "accept_length": accept_length(runs),
            "speedup": asdict(speedup(self.baseline, runs)),
            "cold_speedup": cold and asdict(cold),
            "decode_only_speedup": decode_only and asdict(decode_only),
            "speculative": totals(runs),
        }


def compare(bench: Bench, lineup: Lineup, prompts: Prompts, label: str) -> Comparison:
    """Time plain decoding and the whole lineup, interleaved on the same prompts."""
    return comparison_of(lineup, bench.time(lineup.decoders(bench), prompts, label))


def comparison_of(lineup: Lineup, runs: Mapping[Hashable, list[Decoded]]) -> Comparison:
    """Sort the runs of a lineup's decoders into a comparison."""
    lookup = lineup.lookup_candidate
    alone = Comparison(
        baseline=runs[None],
        runs={each: runs[each] for each in lineup.candidates},
        lookup=(lookup, runs[lookup]) if lookup else None,
        rivals={role: {each: runs[role, each] for each in rival} for role, rival in lineup.rivals.items()},
    )
    if not lineup.paired:
        return alone
    unpaired = {each: runs[each] for each in lineup.candidates if each.nodes or each.draft not in lineup.pairs}
    return replace(alone, runs={each: runs[LOOKUP, each] for each in lineup.paired} | unpaired, alone=alone)
