"""What decoding costs on this device, and the speedup that an accept length would give.

A draft's cost does not depend on what it has learnt, so an untrained one will do.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import torch

from distill.batch import Document
from distill.drafters.base import Corpus, Drafter, Proposer
from distill.drafters.recipe import Recipe
from distill.proposal import Shape
from distill.runtime.cache import KVCache
from distill.target import Features, Target
from eval.decode import Decoding
from eval.measure import Bench

_LONGEST_PASS = 2.0  # Seconds. Larger batches are not tried once a pass takes this long.


@dataclass(frozen=True)
class RoundCost:
    """In seconds, for one draft at one depth, beside plain decoding in the same interleaved run."""

    depth: int
    round: float  # The whole of it.
    draft: float  # The draft's part.
    start: float  # What the draft adds to the prefill.
    plain: float  # A step of plain decoding.
    prefill: float
    reply_tokens: float

    def speedup(self, accept_length: float) -> float:
        later = self.reply_tokens - 1
        return (self.prefill + later * self.plain) / (self.prefill + self.start + later / accept_length * self.round)

    @property
    def break_even(self) -> float | None:
        """The accept length at which the speedup is 1; None if the depth does not allow as much."""
        saved = self.plain - self.start / max(1.0, self.reply_tokens - 1)
        return self.round / saved if self.round < saved * (self.depth + 1) else None


def corpus_of(target: Target, documents: Sequence[Document], taps: tuple[int, ...]) -> Corpus:
    """A few documents with their features in memory."""

    @functools.cache
    def read(document: Document) -> Features:
        tokens = torch.tensor([document.tokens], device=target.runtime.device)
        return target.read(target.caches.lend(tokens), tokens, [0], taps)

    def features(chosen: Sequence[Document]) -> Features:
        return Features(*(torch.cat(parts, 1)[0] for parts in zip(*map(read, chosen), strict=True)))

    return Corpus(documents, features)


def untrained(recipe: Recipe, target: Target, document: Document) -> Drafter:
    return recipe.build(target, corpus_of(target, [document], recipe.feature_layers(target.source)))


def round_costs(
    bench: Bench, drafts: Mapping[str, Proposer], depths: Sequence[int], document: Document, repeats: int
) -> dict[str, list[RoundCost]]:
    """Real rounds of the decode loop, in the middle of a typical reply."""
    target, prompt = bench.target, document.prompt
    room = max(1, target.source.context_length - (repeats + 1) * sum(depth + 1 for depth in depths) - 1)
    middle, prefills = (prompt + document.reply[: len(document.reply) // 2])[:room], []
    arms: dict[str | None, Proposer | None] = {None: None} | dict(drafts)
    decodings = {name: Decoding(target, middle, bench.sampler(prompt), d, bench.verifier) for name, d in arms.items()}
    for _ in range(min(3, repeats)):
        prefills.append(Decoding(target, prompt, bench.sampler(prompt)).result.seconds)
    seconds, drafting = defaultdict(list), defaultdict(list)
    for _, depth, (name, decoding) in itertools.product(range(repeats + 1), depths, decodings.items()):
        depth, drafted = 0 if name is None else depth, decoding.result.draft_seconds
        seconds[name, depth].append(timed(target, functools.partial(decoding.round, Shape(depth))))
        drafting[name, depth].append(decoding.result.draft_seconds - drafted)
    shared, costs = (median(seconds[None, 0][1:]), median(prefills), len(document.reply)), {}
    for name, draft in drafts.items():
        width = len(draft.feature_layers) * target.config.hidden_size
        taps = torch.randn(len(prompt), width, device=target.runtime.device, dtype=target.runtime.dtype)
        start = min(timed(target, functools.partial(draft.start, [*prompt, prompt[-1]], taps)) for _ in range(2))
        costs[name] = [
            RoundCost(d, median(seconds[name, d][1:]), median(drafting[name, d][1:]), start, *shared) for d in depths
        ]
    return costs


def pass_costs(
    target: Target, widths: Sequence[int], batches: Sequence[int], context: int
) -> dict[int, dict[int, float]]:
    """Seconds for the target to read and score `width` tokens in each of `batch` rows, by batch and width."""
    costs: dict[int, dict[int, float]] = {}
    context = min(context, target.source.context_length - max(widths))
    capacity = context + max(widths)
    for batch in batches:
        if costs and (
            batch > target.rows_that_fit(2 * capacity) or max(costs[max(costs)].values()) > _LONGEST_PASS / 2
        ):
            break
        cache, seconds = KVCache(target.runtime, batch, capacity), defaultdict(list)
        for _, width in itertools.product(range(6 if batch < 16 else 3), widths):
            # Varied tokens, since the experts of a mixture that a pass must read depend on them.
            tokens = torch.randint(target.vocab_size, (batch, width), device=target.runtime.device)
            seconds[width].append(timed(target, functools.partial(_score, target, cache, tokens, context)))
        costs[batch] = {width: median(times[1:]) for width, times in seconds.items()}
    return costs


def _score(target: Target, cache: KVCache, tokens: torch.Tensor, context: int) -> None:
    target.logits(target.read(cache, tokens, [context] * len(tokens)).final)


def stops_paying(
    cost: RoundCost, accept_length: float, passes: dict[int, dict[int, float]], parallel: bool
) -> int | None:
    """The smallest measured batch at which decoding is no faster with the draft; None if there is none.

    Drafts decode one row, so their cost is taken to grow as the target's does at the same width: one token, or
    the whole block if they draft it in `parallel`.
    """
    width = cost.depth + 1
    own = width if parallel else 1
    for batch, seconds in passes.items():
        drafting = cost.draft * seconds[own] / passes[1][own]
        verifying = (cost.round - cost.draft) * seconds[width] / passes[1][width]
        if accept_length * cost.plain * seconds[1] / passes[1][1] <= drafting + verifying:
            return batch
    return None


def timed(target: Target, call: Callable[[], object]) -> float:
    began = target.runtime.clock()
    call()
    return target.runtime.clock() - began
