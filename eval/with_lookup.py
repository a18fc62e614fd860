"""Pairs a draft with prompt lookup, at costs that are measured on this device."""

from dataclasses import replace

from distill import Document
from distill.drafters import Drafter
from distill.drafters.lookup.pair import Costs, WithLookup
from distill.run.origin import origin_of
from eval.costs import pass_costs, round_costs
from eval.measure import Bench

_REPEATS = 9
_CONTEXT = 128  # The tokens before the timed rounds. What they say does not affect the cost.
_LONG_CONTEXT = 2048  # The target's pass is timed again after this many.


def with_lookup(bench: Bench, name: str, draft: Drafter, depth: int) -> WithLookup:
    """Time rounds of one token and of `depth` tokens, and pair the draft that is saved as `name` at those costs."""
    context = tuple(place % bench.target.vocab_size for place in range(_CONTEXT))
    costs = round_costs(replace(bench, min_confidence=0.0), draft, sorted({1, depth}), Document(context, ()), _REPEATS)
    short = costs[0]
    long = costs[-1]
    # A block is drafted whole before its first token is read.
    drafting = (long.draft, 0.0) if long.parallel else (short.draft, (long.draft - short.draft) / max(1, depth - 1))
    widening = long.round - long.draft - long.plain
    # Noise can make a small difference negative, and a free place would never end a chain.
    first, later, width = (max(0.002, round(seconds / long.plain, 3)) for seconds in (*drafting, widening / depth))
    widths = [(_CONTEXT, width)]
    if (length := min(_LONG_CONTEXT, bench.target.pretrained.context_length)) > _CONTEXT:
        near, far = (pass_costs(bench.target, [1, depth + 1], [1], each)[1] for each in (_CONTEXT, length))
        # Only the target's pass grows with the context. The rest of a round, such as sampling, costs what it did.
        step, wide = (far[tokens] - near[tokens] for tokens in (1, depth + 1))
        widths.append((length, max(width, round((widening + wide - step) / depth / (long.plain + max(0, step)), 3))))
    measured = Costs(first, later, width, tuple(widths))
    return WithLookup(draft, bench.target.broadcast(measured), (origin_of(name) or {}).get("lookup_weights", {}))
