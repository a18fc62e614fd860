"""Pairs a draft with prompt lookup, for `eval.with_lookup`. None of it runs unless that is set."""

from collections.abc import Iterable

from distill import Prompt
from distill.drafters import Drafter
from eval.measure import Bench
from eval.with_lookup.calibration import calibrate, find_weights
from eval.with_lookup.pair import WithLookup
from eval.with_lookup.prices import measure_prices

__all__ = ["WithLookup", "calibrate", "pair_with_lookup"]


def pair_with_lookup(
    bench: Bench, name: str, draft: Drafter, depth: int, *, tested: Iterable[Prompt] = ()
) -> WithLookup:
    """Pair the draft that is saved as `name` with lookup, for chains of up to `depth` tokens on this device.

    A draft with no stored calibration gets one from its run's selection prompts, other than those to be `tested`.
    """
    weights = find_weights(bench, name, depth, tested=tested)
    return WithLookup(draft, measure_prices(bench, draft, depth), weights)
