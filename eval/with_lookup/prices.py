"""Derives from the round costs what one more token adds to a round, which tells the pair where to end a chain."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from distill import Document
from distill.drafters import Drafter
from eval.costs import RoundCosts, loop_costs, pass_costs
from eval.measure import Bench

_REPEATS = 9
_CONTEXT = 128  # The tokens before the timed rounds. What they say does not affect the cost.
_LONG_CONTEXT = 2048  # The target's pass is timed again after this many.
_LEAST = 0.002  # Noise can make a small difference negative, and a free place would never end a chain.


@dataclass(frozen=True)
class Prices:
    """Holds what one token adds to a round, in plain decoding steps."""

    first: float  # Drafting the first token.
    later: float  # Drafting each later one.
    width: float  # Verifying a token.
    # Pairs of a context's length and `width` there, which grows because each verified token attends to the context.
    widths: tuple[tuple[int, float], ...] = ()

    def at_context(self, tokens: int) -> "Prices":
        """Return the prices after so many tokens. Beyond the lengths in `widths`, the nearest one holds."""
        if not self.widths:
            return self
        lengths, widths = zip(*self.widths, strict=True)
        return replace(self, width=float(np.interp(tokens, lengths, widths)))


def measure_prices(bench: Bench, draft: Drafter, depth: int) -> Prices:
    """Time rounds of one token and of `depth` tokens after a short context, and the target's pass after a long one."""
    target = bench.target
    document = Document(tuple(place % target.vocab_size for place in range(_CONTEXT)), ())
    short = loop_costs(bench, draft, sorted({1, depth}), document=document, repeats=_REPEATS)
    costs = {_CONTEXT: short}
    length = min(_LONG_CONTEXT, target.pretrained.context_length)
    if length > _CONTEXT:
        # Only the target's pass grows with the context. The rest of a round, such as sampling, costs what it did.
        near = pass_costs(target, [1, depth + 1], batches=[1], context=_CONTEXT)[1]
        far = pass_costs(target, [1, depth + 1], batches=[1], context=length)[1]
        step = short.plain + max(0, far[1] - near[1])
        widening = short.widening(depth) + (far[depth + 1] - far[1]) - (near[depth + 1] - near[1])
        costs[length] = replace(short, plain=step, rounds={depth: short.drafting[depth] + step + widening})
    return derive_prices(costs, depth)


def derive_prices(costs: Mapping[int, RoundCosts], depth: int) -> Prices:
    """Return the prices in chains of up to `depth` tokens, from the round costs by the length of the context."""
    short = costs[min(costs)]
    if short.parallel:  # A block is drafted whole before its first token is read.
        first = short.drafting[depth]
        later = 0.0
    else:
        first = short.drafting[1]
        later = (short.drafting[depth] - first) / max(1, depth - 1)
    width = _round_price(short.widening(depth) / depth / short.plain)
    widths = {length: _round_price(each.widening(depth) / depth / each.plain) for length, each in costs.items()}
    return Prices(
        first=_round_price(first / short.plain),
        later=_round_price(later / short.plain),
        width=width,
        widths=tuple((length, max(width, widths[length])) for length in sorted(costs)),
    )


def _round_price(steps: float) -> float:
    return max(_LEAST, round(steps, 3))
