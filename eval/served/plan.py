"""Forecasts from an engine's timed rounds whether a draft can pay there."""

from typing import Any

from eval.served.costs import EngineCosts

_WORTH_TRAINING = 1.05
_NOISE = 1.2  # A forecast from one turn per depth can be off by this factor.


def level_plan(concurrency: int, cost: EngineCosts, acceptance: float, tokens: int) -> dict[str, Any]:
    """Return the plan's figures for replies of so many `tokens`, if each token is accepted at the rate `acceptance`."""
    rows: list[dict[str, Any]] = []
    for depth in filter(None, cost.rounds):
        expected = sum(acceptance**n for n in range(depth + 1))
        needed = max(1, cost.break_even(depth, tokens - 1))
        row = {"depth": depth, "round_seconds": concurrency * cost.rounds[depth], "accept_length": expected}
        speedup = cost.speedup_at(depth, expected, tokens - 1)
        rows.append(row | {"break_even": needed if needed < depth + 1 else None, "speedup": speedup})
    best = max(rows, key=lambda row: row["speedup"])
    plain = {"concurrency": concurrency, "plain_seconds": concurrency * cost.rounds[0]}
    return plain | {"depths": rows, "best": best, "can_pay": best["speedup"] >= _WORTH_TRAINING}


def is_close_call(cost: EngineCosts, acceptance: float, tokens: int) -> bool:
    """Return whether noise in these costs could turn the plan's yes into a no, or its no into a yes."""
    speedup = level_plan(1, cost, acceptance, tokens)["best"]["speedup"]
    return bool(1 / _NOISE < speedup / _WORTH_TRAINING < _NOISE)
