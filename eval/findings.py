"""Finds what in the data and the settings makes a result differ from that on the user's own traffic."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from distill import Finding, Sampling
from distill.data import Renderer
from distill.data.survey import logged_sampling
from distill.run.leaks import seen_prompts
from distill.sampling import NO_PENALTIES
from distill.targets import Pretrained

_NOTABLE_SHARE = 0.1  # Of the rows that state a setting.
_UNTESTED_SHARE = 0.2  # With more of the traffic left out for its length, the test does not stand for it.
_HARMLESS = ("duplicate", "also a test prompt")


def data_findings(summary: dict[str, Any], sampling: Sampling, is_chosen: bool) -> Iterator[Finding]:
    """Yield the findings in the content of a data.json. `is_chosen` says whether the user set the temperature."""
    tested = summary.get("eval") or summary
    for part in filter(None, (summary, summary.get("eval"))):
        yield from _left_out(part, is_tested=part is tested)
        yield from _other_sampling(part.get("sampling", {}), sampling)
        for kind, found in part.get("lost", {}).items():
            rows = "1 row" if found["count"] == 1 else f"{found['count']} rows"
            yield Finding(
                "lost", f"Not all of the data reaches the model: {kind}, in {rows}. The first is {found['row']}."
            )
    logged = logged_sampling(summary, sampling.temperature).get("temperature", 0)
    if logged > sampling.temperature + 0.1 and not is_chosen:
        fault = f"Most requests have temperature {logged:g}, so the draft's own, which is lower, flatters it."
        yield Finding("sampling_too_cold", f"{fault} Set sampling.temperature.", blocks=True)
    if "eval" in summary and not summary["eval"]:  # The test is held out of the training data.
        yield from _untested(summary)
    if count := summary.get("trained_on"):
        yield seen_prompts(count)


def _untested(summary: dict[str, Any]) -> Iterator[Finding]:
    if files := summary.get("other_splits"):
        fault = f"{len(files)} files are not read, since their names mark them as held out. The first is {files[0]}."
        yield Finding("other_splits", f"{fault} Name them in eval.path to test on them, or in a list to train on them.")
    if rows := summary.get("in_giant_conversations"):
        fault = f"{rows} rows belong to conversations too large to hold out, so they are trained on and never tested."
        yield Finding("giant_conversation", f"{fault} If one id stands for many, set data.fields.conversation_id.")


def _left_out(part: dict[str, Any], is_tested: bool) -> Iterator[Finding]:
    rejected: dict[str, int] = {reason: rows for reason, rows in part["rejected"].items() if reason not in _HARMLESS}
    dropped = sum(rows for reason, rows in rejected.items() if reason.startswith("longer than"))
    kind = "the data" if is_tested else "the training data"
    if count := part.get("too_long", dropped + part.get("shortened", 0)):
        share = count / part["read"]
        fault = f"{count} of {part['read']} rows of {kind} ({share:.0%}) are too long, and are left out or shortened."
        effect = " The figures hold only for the rest, and long prompts gain less." if is_tested else ""
        text = f"{fault}{effect} Raise data.max_prompt_tokens, if the target's context allows."
        yield Finding("too_long", text, blocks=is_tested and share > _UNTESTED_SHARE)
    if count := sum(rejected.values()) - dropped:
        yield Finding("bad_rows", f"{count} of {part['read']} rows of {kind} cannot be used; data.json says why.")


def _other_sampling(logged: dict[str, dict[str, int]], sampling: Sampling) -> Iterator[Finding]:
    ours = NO_PENALTIES | ({"temperature": 0} if sampling.greedy else asdict(sampling) | {"min_p": 0})
    for name in sorted(logged.keys() & ours.keys()):
        same = (ours[name], -1) if name == "top_k" and not sampling.top_k else (ours[name],)  # -1 also means none.
        others = {value: rows for value, rows in logged[name].items() if float(value) not in same}
        if sum(others.values()) >= _NOTABLE_SHARE * sum(logged[name].values()):
            value = max(others, key=others.__getitem__)
            fix = f"Set sampling.{name}={value}." if name in asdict(sampling) else "Draftsmith does not apply it."
            fault = f"The logs have {name} {value} in {others[value]} rows, and this run has {ours[name]:g}."
            yield Finding("other_sampling", f"{fault} {fix}")


def target_findings(target: Pretrained, renderer: Renderer | None) -> Iterator[Finding]:
    for name, value in target.default_penalties.items():
        fault = f"The target's defaults have a {name} of {value}, which engines apply and these figures leave out."
        fix = f"Send {name}={NO_PENALTIES[name]} with your requests, or expect a lower accept length."
        yield Finding("default_penalty", f"{fault} {fix}")
    if renderer and (warning := renderer.stop_warning):
        yield Finding("stop_tokens", warning)
