"""Finds what qualifies a result: in the data, in the settings, and in what an engine served."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch

from distill import Finding, Sampling, UserError, first_line
from distill.data import Renderer, logged_sampling
from distill.findings import UNCHECKED
from distill.run.leaks import seen_prompts
from distill.sampling import NO_PENALTIES
from distill.targets import Pretrained
from eval.likelihood import Scorer
from eval.outputs import ENGINE_ROUNDING, check_outputs
from eval.result import InEngine, Result
from eval.stats import accept_length

_NOTABLE_SHARE = 0.1  # Of the rows that state a setting.
_UNTESTED_SHARE = 0.2  # With more of the traffic left out for its length, the test does not stand for it.
_HARMLESS = ("duplicate", "also a test prompt")
_CHECKED = 64  # Requests at each concurrency.
_TOLERATED_GAP = 0.05
_TOLERATED_LOSS = 0.1  # For a tuned setting, whose draft may be quantised.
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def data_findings(summary: dict[str, Any], sampling: Sampling, is_chosen: bool) -> Iterator[Finding]:
    """Yield the findings in the content of a data.json. `is_chosen` says whether the user set the temperature."""
    tested = summary.get("eval") or summary
    for part in filter(None, (summary, summary.get("eval"))):
        yield from _rejected_row_findings(part, is_tested=part is tested)
        yield from _sampling_findings(part.get("sampling", {}), sampling)
        for kind, found in part.get("lost", {}).items():
            rows = "1 row" if found["count"] == 1 else f"{found['count']} rows"
            fault = f"Not all of the data reaches the model: {kind}, in {rows}."
            yield Finding("lost", f"{fault} The first is {found['row']}.")
    logged = logged_sampling(summary, sampling.temperature).get("temperature", 0)
    if logged > sampling.temperature + 0.1 and not is_chosen:
        fault = f"Most requests have temperature {logged:g}, so the draft's own, which is lower, flatters it."
        yield Finding("sampling_too_cold", f"{fault} Set sampling.temperature.", blocks=True)
    if "eval" in summary and not summary["eval"]:  # The test is held out of the training data.
        yield from _held_out_findings(summary)
    if count := summary.get("trained_on"):
        yield seen_prompts(count)


def _held_out_findings(summary: dict[str, Any]) -> Iterator[Finding]:
    if files := summary.get("other_splits"):
        fault = f"{len(files)} files are not read, since their names mark them as held out. The first is {files[0]}."
        yield Finding("other_splits", f"{fault} Name them in eval.path to test on them, or in a list to train on them.")
    if rows := summary.get("in_giant_conversations"):
        fault = f"{rows} rows belong to conversations too large to hold out, so they are trained on and never tested."
        yield Finding("giant_conversation", f"{fault} If one id stands for many, set data.fields.conversation_id.")


def _rejected_row_findings(part: dict[str, Any], is_tested: bool) -> Iterator[Finding]:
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


def _sampling_findings(logged: dict[str, dict[str, int]], sampling: Sampling) -> Iterator[Finding]:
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
    """Say where the target's defaults or stop tokens make an engine decode otherwise than our loop."""
    for name, value in target.default_penalties.items():
        fault = f"The target's defaults have a {name} of {value}, which engines apply and these figures leave out."
        fix = f"Send {name}={NO_PENALTIES[name]} with your requests, or expect a lower accept length."
        yield Finding("default_penalty", f"{fault} {fix}")
    if renderer and renderer.stop_warning:
        yield Finding("stop_tokens", renderer.stop_warning)


def output_findings(measured: InEngine, sampling: Sampling, load_scorer: Callable[[], Scorer]) -> list[Finding]:
    """Check the engine's outputs at each concurrency against the target's logits. A rival's are checked too."""
    pairs = {}
    for level in measured.levels:
        pairs[f"{measured.engine} at concurrency {level.concurrency}"] = list(level.pairs(level.best))
    level = measured.headline
    for role, served in level.rivals.items():
        where = f"{measured.engine} with the alternative `{role}` at concurrency {level.concurrency}"
        pairs[where] = list(level.pairs(served))
    try:
        scorer = load_scorer()
    except (UserError, torch.OutOfMemoryError) as error:  # A serving host may have no copy of it, or no room for one.
        if all(pair.plain == pair.speculative for own in pairs.values() for pair in own):
            return []
        fault = "The outputs differ from the plain server's, and only the target can show whether they are right."
        return [Finding(UNCHECKED, f"{fault} It did not load: {first_line(error)}", blocks=True)]
    findings = []
    for where, own in pairs.items():
        sample = sorted(dict.fromkeys(own), key=lambda pair: pair.plain == pair.speculative)[:_CHECKED]
        findings += check_outputs(scorer, sampling, sample, rounding=ENGINE_ROUNDING, where=where).findings
    return findings


def repetition_findings(measured: InEngine, target: Pretrained | None) -> Iterator[Finding]:
    """Say where there were too few prompts to fill the engine."""
    if full := [level.concurrency for level in measured.levels if level.repeats_prompts]:
        has_experts = target is not None and any((getattr(target.config, key, 0) or 0) > 1 for key in _EXPERTS)
        effect = " Equal requests use the same experts, which flatters speculation." if has_experts else ""
        fault = f"Prompts had to repeat within a wave to fill concurrency {max(full)}.{effect}"
        fix = f"Test on at least {8 * max(full)} prompts, with eval.limit and eval.path."
        yield Finding("repeated_prompts", f"{fault} {fix}", blocks=has_experts and measured.headline.repeats_prompts)


def count_findings(result: Result) -> Iterator[Finding]:
    """Say where the engine accepts other numbers of tokens than our own loop, or is slower than with no draft."""
    measured = result.engine
    sampling = result.conditions.sampling
    if measured is None:
        return
    level = measured.headline
    theirs = level.accept_length(level.best)
    predicted = accept_length(measured.predicted)
    if measured.predicted and abs(theirs / predicted - 1) > _TOLERATED_GAP:
        cause = "the server's draft, taps, precision and early stopping"
        cause = cause if sampling.greedy else "whether the engine drafts greedily"
        fault = f"The engine's accept length is {theirs / predicted - 1:+.0%} off the prediction."
        yield Finding("accept_length_differs", f"{fault} Check {cause}.")
    speculation = level.best.speculation
    ours = result.own_accept_length
    if speculation and ours:
        is_cut = speculation.min_confidence or speculation.lookup or result.conditions.min_confidence
        if sampling.greedy and not is_cut and theirs < (1 - _TOLERATED_LOSS) * ours:
            fault = f"The engine's accept length is {theirs:.2f}, and that of our loop {ours:.2f}."
            yield Finding("accept_length_differs", f"{fault} Check that serve.model is a copy of the target.")
    if level.cold and theirs < (1 - _TOLERATED_GAP) * (cold := level.cold.accept_length(level.cold.best)):
        fault = (
            f"After a hit in the engine's prefix cache, the accept length is {theirs:.2f}, and otherwise {cold:.2f}."
        )
        yield Finding("accept_length_differs", f"{fault} Its draft may lack the prefix; try a drafter.window.")
    slower = [each for each in measured.levels if each.plain and each.ratio(each.plain, each.chosen).value < 1]
    if slower and not measured.is_tuned:  # A tuned engine's tables show that.
        levels = ", ".join(str(each.concurrency) for each in slower)
        yield Finding("slower", f"Slower than plain decoding at concurrency {levels}.")
