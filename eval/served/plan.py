"""Forecasts from an engine's timed rounds whether a draft can pay there."""

from collections.abc import Mapping
from typing import Any

from eval.served.costs import EngineCosts

_WORTH_TRAINING = 1.05


def engine_plan(engine: str, costs: Mapping[int, EngineCosts], acceptance: float, tokens: int) -> dict[str, Any]:
    """Return the plan's figures for replies of so many `tokens`, if each token is accepted at the rate `acceptance`."""

    def level(concurrency: int, cost: EngineCosts) -> dict[str, Any]:
        rows: list[dict[str, Any]] = []
        for depth in filter(None, cost.rounds):
            expected, needed = sum(acceptance**n for n in range(depth + 1)), max(1, cost.break_even(depth, tokens - 1))
            row = {"depth": depth, "round_seconds": concurrency * cost.rounds[depth], "accept_length": expected}
            speedup = cost.speedup_at(depth, expected, tokens - 1)
            rows.append(row | {"break_even": needed if needed < depth + 1 else None, "speedup": speedup})
        best = max(rows, key=lambda row: row["speedup"])
        plain = {"concurrency": concurrency, "plain_seconds": concurrency * cost.rounds[0]}
        return plain | {"depths": rows, "best": best, "can_pay": best["speedup"] >= _WORTH_TRAINING}

    return {"engine": engine, "acceptance": acceptance, "concurrency": [level(*each) for each in costs.items()]}
