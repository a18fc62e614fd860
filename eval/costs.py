"""Models what rounds cost, which gives a draft's speedup, and times those costs in our own loop."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
import torch

from distill import Document, Prompt, image_key, strip_marks
from distill.drafters import Drafter, Proposer, Shape
from distill.marks import unconstrained
from distill.targets import Target
from eval.decode import PLAIN, Decoding
from eval.measure import Bench
from eval.replay import Round

_LONGEST_PASS = 1.0  # Seconds. Larger batches are not tried once a pass takes this long.

PassCosts = dict[int, dict[int, float]]  # The seconds of the target's pass, by batch size and then by tokens in a row.


@dataclass(frozen=True)
class RoundCosts:
    """Holds the seconds that one request costs, with one draft and without, in our loop or in an engine.

    A reply costs its prefill, which yields its first token, and the rounds that emit the others.
    """

    plain: float  # A step of plain decoding.
    rounds: Mapping[int, float]  # A round with a whole chain, by ascending depth.
    plain_prefill: float
    prefill: float  # With the draft.
    # Only our own loop gives the rest.
    drafting: Mapping[int, float] = field(default_factory=dict)  # The draft's part of `rounds`.
    trees: Mapping[Shape, float] = field(default_factory=dict)  # A round with a tree.
    parallel: bool = False  # Whether the draft proposes a whole block in one pass.
    min_confidence: float = 0.0

    def speedup(self, depth: int, accept_length: float, reply_tokens: float) -> float:
        """Forecast the speedup, prefill included, of chains of a timed depth that reach this accept length."""
        tokens = reply_tokens - 1
        rounds = tokens / accept_length * self.mean_round(depth, accept_length)
        return (self.plain_prefill + tokens * self.plain) / (self.prefill + rounds)

    def break_even(self, depth: int, reply_tokens: float) -> float | None:
        """Return the accept length above which chains of a timed depth beat plain decoding, or None if none can."""
        tokens = reply_tokens - 1
        allowed = self.plain_prefill + tokens * self.plain - self.prefill  # Seconds, for all of a reply's rounds.
        # The gain is linear in the accept length between these points, so where it is 0 follows from two of them.
        lengths = [1, *self._cut_accept_lengths(depth), depth + 1]
        gains = [length * allowed - tokens * self.mean_round(depth, length) for length in lengths]
        if gains[0] > 0:
            return 1.0
        for (low, loss), (high, gain) in itertools.pairwise(zip(lengths, gains, strict=True)):
            if gain > 0:
                return low + (high - low) * loss / (loss - gain)
        return None

    def counted_speedup(self, replies: Iterable[Iterable[Round]], tree: Shape | None = None) -> float:
        """Forecast the speedup, prefill included, of replies that take these rounds: chains, or else a timed `tree`."""
        depths = [0, *self.rounds]
        seconds = [self.plain, *self.rounds.values()]
        # No depth adds less to a round than the draft's own step, which is what a dropped token costs.
        draft_step = max(0.0, float(min(np.diff(seconds) / np.diff(depths))))
        plain = drafted = 0.0
        for rounds in replies:
            plain += self.plain_prefill
            drafted += self.prefill
            for each in rounds:
                cost = self.trees[tree] if tree else float(np.interp(each.proposed, depths, seconds))
                if each.is_cut:
                    cost += draft_step
                plain += each.chance * each.emitted * self.plain
                drafted += each.chance * cost
        return plain / drafted if drafted else 1.0

    def mean_round(self, depth: int, accept_length: float) -> float:
        """Return the seconds of a mean round. It is cheaper than a whole one if `min_confidence` cuts its chain."""
        return sum(self._split_round(depth, accept_length)) if self.min_confidence else self.rounds[depth]

    def widening(self, depth: int) -> float:
        """Return the seconds by which verifying a whole chain exceeds a plain step."""
        return self.rounds[depth] - self.drafting[depth] - self.plain

    def stops_paying(self, depth: int, accept_length: float, passes: PassCosts) -> int | None:
        """Return the smallest batch size in `passes` at which the draft gives no speedup, or None if there is none.

        Drafts decode one row, so their cost is taken to grow as the target's does at the same width.
        """
        drafting, verifying = self._split_round(depth, accept_length)
        draft_width = depth + 1 if self.parallel else 1
        for batch, seconds in passes.items():
            growth = {width: seconds[width] / passes[1][width] for width in (1, depth + 1)}
            cost = drafting * growth[draft_width] + verifying * growth[depth + 1]
            if accept_length * self.plain * growth[1] <= cost:
                return batch
        return None

    def record(self, depth: int) -> dict[str, float]:
        """Return the `seconds` that plan.json gives for one depth."""
        return {
            "round": self.rounds[depth],
            "draft": self.drafting[depth],
            "start": self.prefill - self.plain_prefill,
            "plain": self.plain,
            "prefill": self.plain_prefill,
        }

    def _split_round(self, depth: int, accept_length: float) -> tuple[float, float]:
        """Return the seconds of a mean round in two parts: the draft's, and the rest."""
        share = 1.0  # Of the whole chain.
        if self.min_confidence:
            share = float(np.interp(accept_length, self._cut_accept_lengths(depth), range(1, depth + 1))) / depth
        drafting = self.drafting[depth] if self.parallel else share * self.drafting[depth]
        return drafting, self.plain + share * self.widening(depth)

    def _cut_accept_lengths(self, depth: int) -> list[float]:
        """Return the accept lengths at which `min_confidence` cuts after 1 to `depth` tokens, at a steady rate."""
        rates = {length: self.min_confidence ** (1 / length) for length in range(1, depth + 1)}
        return [sum(rate**place for place in range(length + 1)) for length, rate in rates.items()]


def loop_costs(
    bench: Bench,
    draft: Proposer,
    depths: Sequence[int],
    document: Document,
    *,
    repeats: int,
    trees: Sequence[Shape] = (),
    starts: int = 1,
    prefix: int = 0,
) -> RoundCosts:
    """Time real rounds of the decode loop, with whole chains and any `trees`, from the middle of the document's reply.

    Each round is measured against the plain step before it, so that a machine's changing speed favours no shape. Each
    of several `starts` goes back to the middle, which keeps the context near its mean length. The prompt shares its
    first `prefix` tokens.
    """
    target = bench.target
    context = target.pretrained.context_length  # A target with learnt positions cannot go past it.
    chains = {depth: Shape(depth) for depth in sorted(depths)}
    shapes = [*chains.values(), *trees]
    tokens_per_repeat = sum(max(shape.depth, shape.nodes) + 1 for shape in shapes)
    repeats = max(1, min(repeats, (context - 2) // tokens_per_repeat - 1))
    room = max(1, context - (repeats + 1) * tokens_per_repeat - 1)
    # These rounds go on past the end of a reply, so they keep only its adapter.
    prompt = unconstrained(document.prompt[: context - 1])
    middle = (prompt + document.reply[: len(document.reply) // 2])[:room]
    sampler = bench.sampler(document.prompt)
    warm = bench.warm_start(min(prefix, len(prompt) - 1, len(middle) - 1)) if image_key(prompt) is None else None

    steps = []
    rounds = defaultdict(list)  # In plain steps, like `drafting`.
    drafting = defaultdict(list)
    for _ in range(starts):
        plain = Decoding(target, middle, sampler, verifier=bench.verifier, warm=warm)
        drafted = Decoding(target, middle, sampler, draft=draft, verifier=bench.verifier, warm=warm)
        for repeat, shape in itertools.product(range(repeats + 1), shapes):
            step = time_call(target, functools.partial(plain.round, PLAIN))
            before = drafted.result.draft_seconds
            seconds = time_call(target, functools.partial(drafted.round, shape))
            if repeat > 0:  # The first is a warm-up.
                steps.append(step)
                rounds[shape].append(seconds / step)
                drafting[shape].append((drafted.result.draft_seconds - before) / step)

    step = median(steps)
    if warm:  # So narrow a prefill may record a CUDA graph.
        Decoding(target, prompt, sampler, warm=warm)
    prefill = median(Decoding(target, prompt, sampler, warm=warm).result.seconds for _ in range(max(1, repeats // 5)))
    costs = RoundCosts(
        plain=step,
        rounds={depth: step * median(rounds[shape]) for depth, shape in chains.items()},
        plain_prefill=prefill,
        prefill=prefill + _time_draft_prefill(target, draft, prompt[warm.length if warm else 0 :]),
        drafting={depth: step * median(drafting[shape]) for depth, shape in chains.items()},
        trees={shape: step * median(rounds[shape]) for shape in trees},
        parallel=isinstance(draft, Drafter) and draft.parallel,
        min_confidence=bench.min_confidence,
    )
    return target.broadcast(costs)


def _time_draft_prefill(target: Target, draft: Proposer, prompt: Prompt) -> float:
    taps = target.embedding.weight.new_ones(len(prompt), len(draft.feature_layers) * target.config.hidden_size)
    start = functools.partial(draft.start, strip_marks([*prompt, prompt[-1]]), taps)
    return min(time_call(target, start) for _ in range(2))


def pass_costs(target: Target, widths: Sequence[int], batches: Sequence[int], context: int) -> PassCosts:
    """Time the target's pass over `width` tokens in each of `batch` rows, after so many tokens of `context`."""
    costs: PassCosts = {}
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
            seconds[width].append(time_call(target, functools.partial(_score, target, cache, tokens, context)))
        costs[batch] = target.broadcast({width: median(times[1:]) for width, times in seconds.items()})
    return costs


def _score(target: Target, cache: Any, tokens: torch.Tensor, context: int) -> None:
    target.logits(target.forward(cache, tokens, [context] * len(tokens)).final)


def time_call(target: Target, call: Callable[[], object]) -> float:
    """Return the seconds that a call takes on the target's device."""
    began = target.runtime.clock()
    call()
    return target.runtime.clock() - began
