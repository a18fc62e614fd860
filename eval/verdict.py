"""Whether to ship: the speedup's interval against a threshold."""

import math
from typing import Any

import numpy as np
from scipy.special import stdtrit

from eval.stats import Estimate

EXIT_CODES = {"ship": 0, "inconclusive": 3, "do_not_ship": 4}  # 1 is an error, and 2 a fault of usage.
_MOST_PROMPTS = 100_000


def verdict(estimate: Estimate, threshold: float = 1.0) -> str:
    if estimate.low is None or estimate.high is None:
        return "inconclusive"
    return "ship" if estimate.low > threshold else "do_not_ship" if estimate.high < threshold else "inconclusive"


def more_prompts(estimate: Estimate, prompts: int, threshold: float = 1.0) -> int | None:
    """How many more would narrow the interval past the threshold, if the estimate and the spread held.

    None where there is no interval to judge by, or no practical number would do.
    """
    if estimate.high is None:
        return None
    spread = math.log(estimate.high / estimate.value) / stdtrit(prompts - 1, 0.975) * math.sqrt(prompts)
    counts = np.arange(prompts, prompts + _MOST_PROMPTS)
    enough = stdtrit(counts - 1, 0.975) * spread / np.sqrt(counts) < abs(math.log(estimate.value / threshold))
    return int(enough.argmax()) if enough.any() else None


def judged(report: dict[str, Any], min_speedup: float | None) -> dict[str, Any]:
    """The report with its verdict, which needs no new measurement when the threshold changes."""
    estimate, threshold = Estimate(**report["speedup"]), min_speedup or 1.0
    word, more = verdict(estimate, threshold), None
    if word == "inconclusive":
        more = more_prompts(estimate, report.get("conversations", report["prompts"]), threshold)
    return report | {"verdict": word, "min_speedup": min_speedup, "more_prompts": more}


def exit_code(report: dict[str, Any]) -> int:
    return 0 if report["min_speedup"] is None else EXIT_CODES[report["verdict"]]


def explained(report: dict[str, Any]) -> str:
    threshold, more = f"{report['min_speedup'] or 1:g}x", report["more_prompts"]
    if report["verdict"] == "ship":
        tree = f", with trees of {report['nodes']} nodes" if report.get("nodes") else ""
        return f"Ship at depth {report['depth']}{tree}. The whole interval lies above {threshold}."
    if report["verdict"] == "do_not_ship":
        return f"Do not ship. On this device, the whole interval lies below {threshold}."
    if report["speedup"]["low"] is None:
        return "Inconclusive. An interval takes at least two test prompts (eval.limit)."
    if more is None:
        return f"Inconclusive. The speedup is too close to {threshold} for more prompts to settle it."
    return (
        f"Inconclusive. The interval includes {threshold}; about {more} more test prompts (eval.limit) would settle it."
    )
