"""Times decoding on this device, and forecasts the speedup that an accept length would give."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from distill import Document, image_key, unmarked
from distill.data import Conversation
from distill.drafters import Corpus, Drafter, Proposer, Recipe, Shape
from distill.targets import Features, ReplyWriter, Target
from eval.decode import Decoded, Decoding
from eval.measure import Bench

_STEADY_STARTS = 3
_STEADY_REPEATS = 6
_REPLIES = 8  # Written to see how long replies are.
_LONGEST_PASS = 1.0  # Seconds. Larger batches are not tried once a pass takes this long.


@dataclass(frozen=True)
class RoundCost:
    """Holds the seconds that one draft's round takes at one depth, and those of plain decoding, timed interleaved."""

    depth: int
    round: float  # The whole round.
    draft: float  # The draft's part.
    start: float  # What the draft adds to the prefill.
    plain: float  # A step of plain decoding.
    prefill: float
    reply_tokens: float
    parallel: bool = False  # Whether the draft proposes a whole block in one pass.
    min_confidence: float = 0.0

    def drafted(self, accept_length: float) -> float:
        """Estimate the mean tokens proposed per round. `min_confidence` is taken to cut at a steady acceptance rate."""
        if not self.min_confidence:
            return self.depth
        lengths = np.arange(1, self.depth + 1)
        gains = [1 + (self.min_confidence ** (lengths[:length] / length)).sum() for length in lengths]
        return float(np.interp(accept_length, gains, lengths))

    def parts(self, accept_length: float) -> tuple[float, float]:
        """Return the seconds of a mean round in two parts: the draft's, and the rest."""
        share = self.drafted(accept_length) / self.depth
        widening = self.round - self.draft - self.plain
        return self.draft * (1 if self.parallel else share), self.plain + share * widening

    def speedup(self, accept_length: float) -> float:
        later = self.reply_tokens - 1
        rounds = later / accept_length * sum(self.parts(accept_length))
        return (self.prefill + later * self.plain) / (self.prefill + self.start + rounds)

    @property
    def break_even(self) -> float | None:
        """Return the least accept length, to a hundredth, that beats plain decoding; None if the depth allows none."""
        return next((n / 100 for n in range(100, 100 * self.depth + 101) if self.speedup(n / 100) > 1), None)


def typical(documents: Sequence[Document], reply_tokens: float) -> Document:
    """Make a document with a prompt of the mean length and a reply of `reply_tokens`. Content does not affect cost."""
    lengths = round(fmean(len(document.prompt) for document in documents)), max(2, round(reply_tokens))
    tokens = itertools.cycle(token for document in documents for token in unmarked(document.prompt + document.reply))
    made = Document(*(tuple(itertools.islice(tokens, length)) for length in lengths))
    with_images = sorted((each.prompt for each in documents if image_key(each.prompt) is not None), key=len)
    # Reading an image costs much, so where most prompts have one, a real prompt stands for them.
    return Document(with_images[len(with_images) // 2], made.reply) if 2 * len(with_images) > len(documents) else made


def typical_documents(
    bench: Bench, conversations: Sequence[Conversation], reply_tokens: int, batch_size: int | None
) -> list[Document]:
    """Return a typical test document and a typical training document, whose replies have separate length limits."""
    prompts = [c.prompt for c in conversations]
    limits = (bench.max_new_tokens, reply_tokens)
    writer = ReplyWriter(bench.target, bench.sampling, max(limits), bench.seed, batch_size)
    lengths = [len(document.reply) for document, _ in writer.write(prompts[:_REPLIES])]
    bare = [Document(prompt, ()) for prompt in prompts]
    return [typical(bare, fmean(min(length, limit) for length in lengths)) for limit in limits]


def corpus_of(target: Target, documents: Sequence[Document], taps: tuple[int, ...]) -> Corpus:
    """Build a corpus of a few documents, whose features are computed once and kept in memory."""

    @functools.cache
    def read(document: Document) -> Features:
        return target.features_of(target.new_cache(), document, taps)

    def features(chosen: Sequence[Document]) -> Features:
        return Features(*(torch.cat(parts) for parts in zip(*map(read, chosen), strict=True)))

    return Corpus(documents, features)


def untrained(recipe: Recipe, target: Target, document: Document) -> Drafter:
    """Build an untrained draft to time. A draft's cost does not depend on what it has learnt."""
    return recipe.build(target, corpus_of(target, [document], recipe.feature_layers(target.pretrained)))


def round_costs(
    bench: Bench, draft: Proposer, depths: Sequence[int], document: Document, repeats: int
) -> list[RoundCost]:
    """Time real rounds of the decode loop at each depth, with uncut chains, from the middle of the document's reply."""
    target = bench.target
    sampler = bench.sampler(document.prompt)
    context = target.pretrained.context_length
    each_repeat = sum(depth + 1 for depth in depths)
    prompt = document.prompt[: context - 1]  # A target with learnt positions cannot go past its context.
    repeats = max(1, min(repeats, (context - 2) // each_repeat - 1))
    room = max(1, context - (repeats + 1) * each_repeat - 1)
    middle = (prompt + document.reply[: len(document.reply) // 2])[:room]
    plain, drafted = (Decoding(target, middle, sampler, each, bench.verifier) for each in (None, draft))
    seconds = defaultdict(list)
    drafting = defaultdict(list)
    for _, depth in itertools.product(range(repeats + 1), depths):  # The first repeat is a warm-up.
        seconds[0].append(timed(target, functools.partial(plain.round, Shape(0))))
        before = drafted.result.draft_seconds
        seconds[depth].append(timed(target, functools.partial(drafted.round, Shape(depth))))
        drafting[depth].append(drafted.result.draft_seconds - before)
    prefill = median(Decoding(target, prompt, sampler).result.seconds for _ in range(max(1, repeats // 5)))
    taps = target.embedding.weight.new_ones(len(prompt), len(draft.feature_layers) * target.config.hidden_size)
    start = min(timed(target, functools.partial(draft.start, [*unmarked(prompt), prompt[-1]], taps)) for _ in range(2))
    plain_step = median(seconds[0][1:])
    parallel = isinstance(draft, Drafter) and draft.parallel
    shared = start, plain_step, prefill, len(document.reply), parallel, bench.min_confidence
    return [RoundCost(depth, median(seconds[depth][1:]), median(drafting[depth][1:]), *shared) for depth in depths]


def steady_speedups(bench: Bench, draft: Proposer, runs: Sequence[tuple[int, int, Sequence[Decoded]]]) -> list[float]:
    """Return the speedup of each depth, tree size and its replies, as their rounds times the cost of such a round.

    The shapes take turns round by round, and the median of each over the plain step beside it is not moved by a
    machine's changing speed.
    """
    target = bench.target
    replies = runs[0][2]
    document = typical(
        [Document(tuple(each.prompt_ids), tuple(each.output_ids)) for each in replies], bench.max_new_tokens
    )
    shapes = sorted({(1, 0), *((depth, 0) for depth, _, _ in runs), *((depth, nodes) for depth, nodes, _ in runs)})
    room = max(1, target.pretrained.context_length - _STEADY_REPEATS * sum(max(shape) + 1 for shape in shapes) - 1)
    middle = (document.prompt + document.reply[: len(document.reply) // 2])[:room]
    ratios = defaultdict(list)
    steps = []
    for _ in range(_STEADY_STARTS):  # Starting anew keeps the context near its mean length.
        plain, drafted = (Decoding(target, middle, bench.sampler(middle), d, bench.verifier) for d in (None, draft))
        for depth, nodes in shapes * _STEADY_REPEATS:
            steps.append(timed(target, functools.partial(plain.round, Shape(0))))
            seconds = timed(target, functools.partial(drafted.round, Shape(depth, nodes=nodes)))
            ratios[depth, nodes].append(seconds / steps[-1])
    costs = {shape: median(each) for shape, each in ratios.items()}  # In plain steps.
    chains = {0: 1.0} | {depth: cost for (depth, nodes), cost in costs.items() if not nodes}
    prefill = median(each.prefill_seconds for *_, own in runs for each in own) / median(steps)

    def speedup(depth: int, nodes: int, own: Sequence[Decoded]) -> float:
        proposed = [count for each in own for count in each.proposed]
        rounds = (
            len(proposed) * costs[depth, nodes]
            if nodes
            else np.interp(proposed, list(chains), list(chains.values())).sum()
        )
        return float((len(own) * prefill + sum(sum(each.rounds) for each in own)) / (len(own) * prefill + rounds))

    return target.broadcast([speedup(*each) for each in runs])


def pass_costs(
    target: Target, widths: Sequence[int], batches: Sequence[int], context: int
) -> dict[int, dict[int, float]]:
    """Time the target's pass over `width` tokens in each of `batch` rows. Return the seconds by batch and width."""
    costs: dict[int, dict[int, float]] = {}
    context = min(context, target.pretrained.context_length - max(widths))
    capacity = context + max(widths)
    for batch in batches:
        if costs and (batch > target.rows_that_fit(2 * capacity) or max(costs[max(costs)].values()) > _LONGEST_PASS):
            break
        cache = target.new_cache(batch, capacity)
        seconds = defaultdict(list)
        if target.is_general:  # This cache has to hold the context, and to roll back even a pass of one token.
            target.prefill(cache, [0] * context)
            cache.select(torch.zeros(batch, dtype=torch.long, device=target.runtime.device))
            cache.rewind(context, 2)
        for _, width in itertools.product(range(6 if batch < 16 else 3), widths):
            # Varied tokens, since the experts of a mixture that a pass must read depend on them.
            tokens = torch.randint(target.vocab_size, (batch, width), device=target.runtime.device)
            seconds[width].append(timed(target, functools.partial(_score, target, cache, tokens, context)))
        costs[batch] = target.broadcast({width: median(times[1:]) for width, times in seconds.items()})
    return costs


def _score(target: Target, cache: Any, tokens: torch.Tensor, context: int) -> None:
    target.logits(target.forward(cache, tokens, [context] * len(tokens)).final)


def stops_paying(cost: RoundCost, accept_length: float, passes: dict[int, dict[int, float]]) -> int | None:
    """Return the smallest measured batch size at which the draft gives no speedup, or None if there is none.

    Drafts decode one row, so their cost is taken to grow as the target's does at the same width.
    """
    width = cost.depth + 1
    draft, rest = cost.parts(accept_length)
    own = width if cost.parallel else 1
    for batch, seconds in passes.items():
        drafting = draft * seconds[own] / passes[1][own]
        verifying = rest * seconds[width] / passes[1][width]
        if accept_length * cost.plain * seconds[1] / passes[1][1] <= drafting + verifying:
            return batch
    return None


def timed(target: Target, call: Callable[[], object]) -> float:
    began = target.runtime.clock()
    call()
    return target.runtime.clock() - began
