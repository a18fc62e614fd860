"""Decides whether to ship a draft, by the report's findings and by its speedup's interval against a threshold."""

import math
import shlex
from bisect import bisect_left
from collections.abc import Iterator

from scipy.special import stdtrit

from distill.drafters import LOOKUP
from distill.drafters.loading import NATIVE
from distill.findings import OUTPUT_CHANGED
from eval.counts import Change
from eval.outputs import NOT_NUMBERS
from eval.overrides import hydra_text
from eval.report.tables import describe_speculation
from eval.report.view import OUR_LOOP, Record, Report
from eval.result import INCUMBENT, SIBLING
from eval.stats import Estimate

EXIT_CODES = {"ship": 0, "inconclusive": 3, "do_not_ship": 4}  # 1 is an error, and 2 a fault of usage.
_MOST_PROMPTS = 100_000
_TIE = 0.02  # A smaller difference in speed does not repay a change of draft, whatever its interval.
_SLICE_LOSS = 0.05  # No gain elsewhere makes up for losing so much of a slice's accept length.


def verdict(estimate: Estimate, threshold: float = 1.0) -> str:
    """Return `ship` if the whole interval lies above the threshold, `do_not_ship` if below, or else `inconclusive`."""
    if estimate.low is not None and estimate.low > threshold:
        return "ship"
    if estimate.high is not None and estimate.high < threshold:
        return "do_not_ship"
    return "inconclusive"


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


def with_verdict(record: Record, min_speedup: float | None) -> Record:
    """Return the report with its verdict added. A changed threshold needs only this, and no new measurement."""
    report = Report(record)
    threshold = min_speedup or 1.0
    word = _verdict_by_speed(report, threshold)
    more = _prompts_to_settle(report, threshold) if word == "inconclusive" and not report.blocking else None
    if _changes_output(report):
        word = "do_not_ship"
    elif report.blocking and word == "ship":
        word = "inconclusive"
    judged = dict(report, verdict=word, min_speedup=min_speedup, more_prompts=more)
    if report.get(INCUMBENT):
        judged["replace"] = _should_replace(Report(judged))
    return judged


def exit_code(report: Record) -> int:
    """Return the verdict's exit code if the user set `eval.min_speedup`, and otherwise 0."""
    return 0 if report.get("min_speedup") is None else EXIT_CODES[report["verdict"]]


def _changes_output(report: Report) -> bool:
    """Return whether the output with the draft was found to be wrong."""
    return any(finding.name in (OUTPUT_CHANGED, NOT_NUMBERS) for finding in report.blocking)


def _best_speedup(report: Report) -> Estimate:
    """Return the draft's speedup at its best. That is the headline, unless an engine's tuning chose no draft."""
    row = report.top_level["best_draft"] if report.is_tuned else report
    return Estimate(**row["speedup"])


def _verdict_by_speed(report: Report, threshold: float) -> str:
    if report["speedup"] is None:
        return "inconclusive"
    if not report["depth"]:  # The tuning chose no draft, which the test can only put in doubt.
        return "inconclusive" if verdict(_best_speedup(report), max(1, threshold)) == "ship" else "do_not_ship"
    return verdict(Estimate(**report["speedup"]), threshold)


def _prompts_to_settle(report: Report, threshold: float) -> int | None:
    if report["speedup"] is None or not report["depth"]:
        return None
    estimate = Estimate(**report["speedup"])
    if not report.is_tuned:
        return more_prompts(estimate, report.get("conversations", report["prompts"]), threshold)
    level = report.top_level  # Its interval is over waves of requests.
    waves = level.get("independent_waves") or level["waves"]
    more_waves = more_prompts(estimate, waves, threshold)
    return more_waves and int((waves + more_waves) * level["requests"] // waves - report["prompts"])


def _lead_over(rival: Record) -> Estimate:
    """Return the draft's speed over that of a rival."""
    return Estimate(**rival["against_winner"]).inverse


def _counted_changes(report: Report) -> list[Change]:
    """Return the accept lengths beside those of an incumbent whose rounds cost the same; none for any other."""
    return list(map(Change.from_record, report[INCUMBENT].get("by_counts", ())))


def _should_replace(report: Report) -> str:
    """Return whether the draft should replace the incumbent: `yes`, `no`, or for a tie `inconclusive`."""
    changes = _counted_changes(report)
    lead = changes[0].ratio if changes else _lead_over(report[INCUMBENT])
    if _changes_output(report) or _neither_pays(report) or any(each.is_drop(_SLICE_LOSS) for each in changes):
        return "no"
    if report[INCUMBENT].get("is_same") or abs(lead.value - 1) < _TIE:
        return "inconclusive"
    if lead.below_one:
        return "no"
    return "yes" if lead.above_one and not report.blocking else "inconclusive"


def _neither_pays(report: Report) -> bool:
    """Return whether the draft at its best and the incumbent were both no faster than plain decoding."""
    fastest = max(_best_speedup(report).value, report[INCUMBENT]["speedup"]["value"])
    return bool(fastest <= min(1, report.get("min_speedup") or 1))


def explain_verdict(record: Record, place: str | None = None) -> str:
    """Explain the verdict, how the alternatives compare, and what it holds for. A command names the draft `place`."""
    text, command = verdict_and_command(Report(record), place)
    return f"{text}: {command}" if command else text


def verdict_and_command(report: Report, place: str | None = None) -> tuple[str, str | None]:
    """Return the verdict's explanation, and apart from it any command that it ends by introducing."""
    if text := _explain_lack_of_figures(report):
        return text, None
    sentences = [_explain_interval(report), *_compare_alternatives(report)]
    command = None
    scope = "This is for Draftsmith's own loop at batch size 1."
    if report.get("with_images"):  # No engine is sent images here.
        sentences.append(f"{scope} Time it in your engine with a load test of your own.")
    elif report.get("verdict_for", OUR_LOOP) == OUR_LOOP:
        sentences.append(f"{scope} Confirm it in your engine, at your load")
        command = _confirming_command(report, place)
    return " ".join(sentences), command


def explain_speed(report: Report) -> str:
    """Explain the verdict alone."""
    return _explain_lack_of_figures(report) or _explain_interval(report)


def _explain_lack_of_figures(report: Report) -> str | None:
    """Explain a verdict that does not follow from a speedup, since there is none or it cannot be trusted."""
    if report.blocking:
        if not _changes_output(report) and report["verdict"] != "inconclusive":
            return None
        word = "Do not ship." if _changes_output(report) else "Inconclusive, since the figures cannot be trusted."
        text = f"{word} {report.blocking[0].text}"
        return f"{text} Keep the incumbent." if report.get(INCUMBENT) else text
    if report["speedup"] is not None:
        return None
    if report.is_of_running_servers:
        return "Inconclusive. A speedup needs a second server with no draft: serve.baseline_url."
    fix = "Repeat the command with serve.launch=true, or measure two servers of yours with `draftsmith engine`."
    return f"Inconclusive. Nothing was timed and no depth was chosen, since only your engine has the target. {fix}"


def _explain_interval(report: Report) -> str:
    threshold = f"{report['min_speedup'] or 1:g}x"
    scope = report.get("verdict_for", OUR_LOOP)
    where = "" if scope == OUR_LOOP else f" in {scope['engine']} at concurrency {scope['concurrency']}"
    if report["verdict"] == "ship":
        return f"Ship at {_describe_winner(report)}. The whole interval{where} lies above {threshold}."
    if not report["depth"]:
        best = _best_speedup(report)
        found = f"The tuning{where} found no setting that pays. On the test prompts, its best gave {best}"
        if report["verdict"] == "inconclusive":
            fix = "run `draftsmith eval` on this draft with eval.path and a higher select.limit and select.timed_limit"
            return f"Inconclusive. {found}. To tune on more prompts, {fix}."
        return f"Do not ship. {found}."
    if report["verdict"] == "do_not_ship":
        return f"Do not ship. On this device, the whole interval{where} lies below {threshold}."
    if report["speedup"]["low"] is None:
        return "Inconclusive. An interval takes at least two test prompts (eval.limit), from different conversations."
    if report["more_prompts"] is None:
        return f"Inconclusive. The speedup{where} is too close to {threshold} for more prompts to settle it."
    need = f"about {report['more_prompts']} more test prompts would settle it"
    fix = "Raise eval.limit, or bring more in eval.path."
    return f"Inconclusive. The interval{where} includes {threshold}; {need}. {fix}"


def _describe_winner(report: Report) -> str:
    if report.is_tuned:
        return describe_speculation(report)
    settings = {
        f"trees of {report.get('nodes')} nodes": report.get("nodes"),
        f"proposals cut at a confidence of {report['min_confidence']:g}": report["min_confidence"],
        "prompt lookup beside the draft": report.get("alone"),
        "block verification": report.get("block_verification") and report["sampling"]["temperature"],
    }
    return f"depth {report['depth']}" + "".join(f", with {words}" for words, used in settings.items() if used)


def _compare_alternatives(report: Report) -> Iterator[str]:
    rivals = report.rivals
    for role, name in ((LOOKUP, "Prompt lookup"), (SIBLING, "The untrained sibling")):
        if role not in rivals:
            continue
        against = Estimate(**rivals[role]["against_winner"])
        if rivals[role]["speedup"]["value"] > 1 and not against.below_one:
            rank = "better" if against.above_one else "as good, as far as these prompts can tell"
            yield f"{name} needs no training and is {rank}: it ran at {against} of this draft's speed."
    if NATIVE in rivals and rivals[NATIVE]["draft"] != report["draft"]:
        lead = _lead_over(rivals[NATIVE])
        rank = {"ship": "beats", "do_not_ship": "is slower than", "inconclusive": "cannot be told from"}[verdict(lead)]
        yield f"This draft {rank} the target's native head, which needs no training: it ran at {lead} of its speed."
    if report.get("replace"):
        yield explain_replacement(report)


def explain_replacement(report: Report) -> str:
    """Say whether the draft should replace the incumbent, and by which figure."""
    advice = _advise_on_incumbent(report)
    changes = _counted_changes(report)
    if not changes:
        return f"{advice}: this draft ran at {_lead_over(report[INCUMBENT])} of its speed."
    worse = "".join(f" It is clearly worse on {each}." for each in changes[1:] if each.is_drop(_SLICE_LOSS))
    return f"{advice}: a round costs the same, and this draft has {changes[0].ratio} of its accept length.{worse}"


def _advise_on_incumbent(report: Report) -> str:
    if report["replace"] == "yes":
        return "Replace the incumbent"
    if report["replace"] == "inconclusive":
        return "It is a tie with the incumbent"
    return "Serve no draft, since the incumbent does not pay either" if _neither_pays(report) else "Keep the incumbent"


def _confirming_command(report: Report, place: str | None) -> str:
    """Return the command that repeats the test in an engine."""
    usual = ["serve.engine=vllm"]
    if "checkpoint" not in report:  # Only a training run keeps its prompts.
        usual.insert(0, "eval.path=YOUR_PROMPTS")
    draft = hydra_text(place or report.get("draft", "YOUR_DRAFT"))
    return shlex.join(["draftsmith", "eval", f"draft={draft}", "serve.launch=true", *report.get("confirm_with", usual)])
