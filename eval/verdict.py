"""Decides whether to ship a draft, by the report's findings and by its speedup's interval against a threshold."""

import math
import shlex
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from scipy.special import stdtrit

from distill.drafters import LOOKUP
from distill.drafters.loading import NATIVE
from distill.engines.base import hydra_text
from distill.findings import OUTPUT_CHANGED
from distill.run.upgrade import with_findings
from eval.outputs import NOT_NUMBERS
from eval.stats import Estimate

EXIT_CODES = {"ship": 0, "inconclusive": 3, "do_not_ship": 4}  # 1 is an error, and 2 a fault of usage.
_MOST_PROMPTS = 100_000
_TIE = 0.02  # A smaller difference in speed does not repay a change of draft, whatever its interval.
# Their rows in a report.
SIBLING = "sibling"
INCUMBENT = "incumbent"
OUR_LOOP = {"engine": "draftsmith", "concurrency": 1}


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

    def settles(count: int) -> bool:
        margin = (stdtrit(count - 1, 0.975) + stdtrit(count - 1, 0.8)) * spread / math.sqrt(count)
        return bool(margin < abs(math.log(estimate.value / threshold)))

    more = bisect_left(range(prompts, prompts + _MOST_PROMPTS), True, key=settles)
    return more if more < _MOST_PROMPTS else None


def blocking(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the findings that make the report's figures untrue."""
    return [finding for finding in with_findings(report)["findings"] if finding["blocks"]]


def changes_output(report: dict[str, Any]) -> bool:
    """Return whether the output with the draft was found to be wrong."""
    return any(finding["name"] in (OUTPUT_CHANGED, NOT_NUMBERS) for finding in blocking(report))


def with_verdict(report: dict[str, Any], min_speedup: float | None) -> dict[str, Any]:
    """Return the report with its verdict added. A changed threshold needs only this, and no new measurement."""
    report = with_findings(report)
    threshold = min_speedup or 1.0
    word = _by_speed(report, threshold)
    more = _more_prompts(report, threshold) if word == "inconclusive" and not blocking(report) else None
    if changes_output(report):
        word = "do_not_ship"
    elif blocking(report) and word == "ship":
        word = "inconclusive"
    judged = {"verdict": word, "min_speedup": min_speedup, "more_prompts": more}
    replace = {"replace": _replace(report)} if report.get(INCUMBENT) else {}
    return report | judged | replace


def _by_speed(report: dict[str, Any], threshold: float) -> str:
    if report["speedup"] is None:
        return "inconclusive"
    if not report["depth"]:  # The tuning chose no draft, which the test can only put in doubt.
        return "inconclusive" if verdict(_best_draft(report), max(1, threshold)) == "ship" else "do_not_ship"
    return verdict(Estimate(**report["speedup"]), threshold)


def _more_prompts(report: dict[str, Any], threshold: float) -> int | None:
    if report["speedup"] is None or not report["depth"]:
        return None
    estimate = Estimate(**report["speedup"])
    conversations = report.get("conversations", report["prompts"])
    if "loop" not in report:
        return more_prompts(estimate, conversations, threshold)
    level = report["concurrency"][-1]  # An engine's interval is over waves of requests.
    count = level.get("independent_waves", level["waves"])
    waves = more_prompts(estimate, count, threshold)
    return waves and int((count + waves) * level["requests"] // count - report["prompts"])


def _best_draft(report: dict[str, Any]) -> Estimate:
    return Estimate(**report["concurrency"][-1]["best_draft"]["speedup"])


def _replace(report: dict[str, Any]) -> str:
    """Return whether the draft should replace the incumbent: `yes`, `no`, or for a tie `inconclusive`."""
    gain = Estimate(**report[INCUMBENT]["against_winner"]).inverse
    if changes_output(report) or _neither_pays(report):
        return "no"
    if report[INCUMBENT].get("is_same") or abs(gain.value - 1) < _TIE:
        return "inconclusive"
    if gain.below_one:
        return "no"
    return "yes" if gain.above_one and not blocking(report) else "inconclusive"


def _neither_pays(report: dict[str, Any]) -> bool:
    """Return whether the draft at its best and the incumbent were both no faster than plain decoding."""
    ours = _best_draft(report).value if "loop" in report else report["speedup"]["value"]
    return bool(max(ours, report[INCUMBENT]["speedup"]["value"]) <= 1)


def exit_code(report: dict[str, Any]) -> int:
    """Return the verdict's exit code if the user set `eval.min_speedup`, and otherwise 0."""
    return 0 if report.get("min_speedup") is None else EXIT_CODES[report["verdict"]]


def explain_verdict(report: dict[str, Any], place: str | None = None) -> str:
    """Explain the verdict, how the alternatives compare, and what it holds for. A command names the draft `place`."""
    if report["speedup"] is None and not blocking(report):
        if "per_prompt" in report:
            return "Inconclusive. A speedup needs a second server with no draft: serve.baseline_url."
        fix = "Repeat the command with serve.launch=true, or measure two servers of yours with `draftsmith engine`."
        return f"Inconclusive. Nothing was timed and no depth was chosen, since only your engine has the target. {fix}"
    if blocking(report) and (changes_output(report) or report["verdict"] == "inconclusive"):
        word = "Do not ship." if changes_output(report) else "Inconclusive, since the figures cannot be trusted."
        kept = ["Keep the incumbent."] if report.get(INCUMBENT) else []
        return " ".join([word, blocking(report)[0]["text"], *kept])
    return " ".join([_judgement(report), *_alternatives(report), *_scope(report, place)])


def describe_speculation(row: dict[str, Any]) -> str:
    """Put a setting of an engine into words."""
    settings = row["speculation"]
    parts = {
        f"depth {row['depth']}": True,
        f"cut at {settings['min_confidence']:g}": settings["min_confidence"],
        f"lookup from {settings['lookup']} tokens": settings["lookup"],
        f"draft in {settings['dtype']}": settings["dtype"],
        "sampled drafts": settings["samples"],
        "block verification": settings["verifies_blocks"],
    }
    return ", ".join(words for words, used in parts.items() if used) if row["depth"] else "no draft"


def _judgement(report: dict[str, Any]) -> str:
    threshold = f"{report['min_speedup'] or 1:g}x"
    more = report["more_prompts"]
    scope = report.get("verdict_for")
    where = "" if scope in (None, OUR_LOOP) else f" in {scope['engine']} at concurrency {scope['concurrency']}"
    if report["verdict"] == "ship":
        settings = {
            f"trees of {report.get('nodes')} nodes": report.get("nodes"),
            f"proposals cut at a confidence of {report['min_confidence']:g}": report["min_confidence"],
            "prompt lookup beside the draft": report.get("alone"),
            "block verification": report.get("block_verification") and report["sampling"]["temperature"],
        }
        shape = f"depth {report['depth']}" + "".join(f", with {words}" for words, used in settings.items() if used)
        shape = describe_speculation(report) if "loop" in report else shape
        return f"Ship at {shape}. The whole interval{where} lies above {threshold}."
    if not report["depth"]:
        best = _best_draft(report)
        found = f"The tuning{where} found no setting that pays. On the test prompts, its best gave {best}"
        if report["verdict"] == "inconclusive":
            fix = "run `draftsmith eval` on this draft with eval.path and a higher select.limit and select.timed_limit"
            return f"Inconclusive. {found}. To tune on more prompts, {fix}."
        return f"Do not ship. {found}."
    if report["verdict"] == "do_not_ship":
        return f"Do not ship. On this device, the whole interval{where} lies below {threshold}."
    if report["speedup"]["low"] is None:
        return "Inconclusive. An interval takes at least two test prompts (eval.limit), from different conversations."
    if more is None:
        return f"Inconclusive. The speedup{where} is too close to {threshold} for more prompts to settle it."
    fix = f"about {more} more test prompts would settle it. Raise eval.limit, or bring more in eval.path."
    return f"Inconclusive. The interval{where} includes {threshold}; {fix}"


def _alternatives(report: dict[str, Any]) -> Iterator[str]:
    for role, name in ((LOOKUP, "Prompt lookup"), (SIBLING, "The untrained sibling")):
        row = report.get(role)
        if row and row["speedup"]["value"] > 1 and not (against := Estimate(**row["against_winner"])).below_one:
            rank = "better" if against.above_one else "as good, as far as these prompts can tell"
            yield f"{name} needs no training and is {rank}: it ran at {against} of this draft's speed."
    if (row := report.get(NATIVE)) and row["draft"] != report["draft"]:
        lead = Estimate(**row["against_winner"]).inverse
        rank = "beats" if lead.above_one else "is slower than" if lead.below_one else "cannot be told from"
        yield f"This draft {rank} the target's native head, which needs no training: it ran at {lead} of its speed."
    if word := report.get("replace"):
        gain = f"this draft ran at {Estimate(**report[INCUMBENT]['against_winner']).inverse} of its speed."
        kept = (
            "Serve no draft, since the incumbent does not pay either" if _neither_pays(report) else "Keep the incumbent"
        )
        choices = {"yes": "Replace the incumbent", "no": kept}
        yield f"{choices.get(word, 'It is a tie with the incumbent')}: {gain}"


def _scope(report: dict[str, Any], place: str | None) -> Iterator[str]:
    if report.get("with_images"):  # No engine is sent images here.
        yield "This is for Draftsmith's own loop at batch size 1. Time it in your engine with a load test of your own."
    elif report.get("verdict_for", OUR_LOOP) == OUR_LOOP:
        draft = f"draft={hydra_text(place or report.get('draft', 'YOUR_DRAFT'))}"
        usual = [*["eval.path=YOUR_PROMPTS"] * ("checkpoint" not in report), "serve.engine=vllm"]
        command = shlex.join(["draftsmith", "eval", draft, "serve.launch=true", *report.get("confirm_with", usual)])
        yield f"This is for Draftsmith's own loop at batch size 1. Confirm it in your engine, at your load: {command}"
