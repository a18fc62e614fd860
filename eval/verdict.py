"""Decides whether to ship a draft, by comparing the speedup's interval with a threshold."""

import math
from typing import Any

import numpy as np
from scipy.special import stdtrit

from eval.stats import Estimate

EXIT_CODES = {"ship": 0, "inconclusive": 3, "do_not_ship": 4}  # 1 is an error, and 2 a fault of usage.
_ROUNDING = {"fp32": 1e-2, "bf16": 1.0}  # The largest gap between two logits that rounding can reverse.
_MOST_PROMPTS = 100_000


def verdict(estimate: Estimate, threshold: float = 1.0) -> str:
    """Return `ship` if the whole interval lies above the threshold, `do_not_ship` if below, or else `inconclusive`."""
    if estimate.low is None or estimate.high is None:
        return "inconclusive"
    return "ship" if estimate.low > threshold else "do_not_ship" if estimate.high < threshold else "inconclusive"


def more_prompts(estimate: Estimate, prompts: int, threshold: float = 1.0) -> int | None:
    """Return how many more prompts would settle the verdict four times in five, if the estimate is right.

    Return None if there is no interval to judge by, or no practical number would do.
    """
    if estimate.high is None:
        return None
    spread = math.log(estimate.high / estimate.value) / stdtrit(prompts - 1, 0.975) * math.sqrt(prompts)
    counts = np.arange(prompts, prompts + _MOST_PROMPTS)
    margins = (stdtrit(counts - 1, 0.975) + stdtrit(counts - 1, 0.8)) * spread / np.sqrt(counts)
    enough = margins < abs(math.log(estimate.value / threshold))
    return int(enough.argmax()) if enough.any() else None


def changes_output(report: dict[str, Any]) -> bool:
    """Return whether any greedy output differs from plain decoding's by more than rounding explains."""
    gaps = [difference["logit_gap"] for difference in (report.get("losslessness") or {}).get("differences", ())]
    return any(gap > _ROUNDING[report["runtime"]["precision"]] for gap in gaps)


def with_verdict(report: dict[str, Any], min_speedup: float | None) -> dict[str, Any]:
    """Return the report with its verdict added. A changed threshold needs only this, and no new measurement."""
    estimate, threshold = Estimate(**report["speedup"]), min_speedup or 1.0
    word, more = "do_not_ship" if changes_output(report) else verdict(estimate, threshold), None
    if word == "inconclusive":
        more = more_prompts(estimate, report.get("conversations", report["prompts"]), threshold)
    return report | {"verdict": word, "min_speedup": min_speedup, "more_prompts": more}


def exit_code(report: dict[str, Any]) -> int:
    """Return the verdict's exit code if the user set `eval.min_speedup`, and otherwise 0."""
    return 0 if report.get("min_speedup") is None else EXIT_CODES[report["verdict"]]


def explain_verdict(report: dict[str, Any]) -> str:
    threshold, more = f"{report['min_speedup'] or 1:g}x", report["more_prompts"]
    if report["verdict"] == "ship":
        settings = {
            f"trees of {report.get('nodes')} nodes": report.get("nodes"),
            f"proposals cut at a confidence of {report['min_confidence']:g}": report["min_confidence"],
            "prompt lookup beside the draft": report.get("alone"),
            "block verification": report.get("block_verification") and report["sampling"]["temperature"],
        }
        needs = "".join(f", with {words}" for words, used in settings.items() if used)
        doubt = " But it has trained on test prompts: confirm it on others." * bool(report.get("prompts_trained_on"))
        return f"Ship at depth {report['depth']}{needs}. The whole interval lies above {threshold}.{doubt}"
    if changes_output(report):
        return "Do not ship. An output differs from plain decoding's by more than rounding explains."
    if report["verdict"] == "do_not_ship":
        return f"Do not ship. On this device, the whole interval lies below {threshold}."
    if report["speedup"]["low"] is None:
        return "Inconclusive. An interval takes at least two test prompts (eval.limit)."
    if more is None:
        return f"Inconclusive. The speedup is too close to {threshold} for more prompts to settle it."
    fix = "Raise eval.limit, or bring more in eval.path."
    return f"Inconclusive. The interval includes {threshold}; about {more} more test prompts would settle it. {fix}"
