"""Finds what qualifies an engine's figures: a changed output, repeated prompts, or counts unlike our own."""

from collections.abc import Callable, Iterator

import torch

from distill import Finding, Sampling, UserError, first_line
from distill.findings import UNCHECKED
from distill.targets import Pretrained, Target
from eval.outputs import ENGINE_ROUNDING, check_outputs
from eval.result import InEngine, Result
from eval.stats import accept_length

_CHECKED = 64  # Requests at each concurrency.
_TOLERATED_GAP = 0.05
_TOLERATED_LOSS = 0.1  # For a tuned setting, whose draft may be quantised.
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def output_findings(measured: InEngine, sampling: Sampling, load_target: Callable[[], Target]) -> list[Finding]:
    """Check the engine's outputs at each concurrency against the target's logits. A rival's are checked too."""
    compared = [(level, level.best, measured.engine) for level in measured.levels]
    for role, served in measured.headline.rivals.items():
        compared.append((measured.headline, served, f"{measured.engine} with the alternative `{role}`"))
    pairs = {
        f"{name} at concurrency {level.concurrency}": list(level.pairs(served)) for level, served, name in compared
    }
    try:
        target = load_target()
    except (UserError, torch.OutOfMemoryError) as error:  # A serving host may have no copy of it, or no room for one.
        if all(pair.plain == pair.speculative for own in pairs.values() for pair in own):
            return []
        fault = "The outputs differ from the plain server's, and only the target can show whether they are right."
        return [Finding(UNCHECKED, f"{fault} It did not load: {first_line(error)}", blocks=True)]
    findings = []
    for where, own in pairs.items():
        sample = sorted(dict.fromkeys(own), key=lambda pair: pair.plain == pair.speculative)[:_CHECKED]
        findings += check_outputs(target, sampling, sample, ENGINE_ROUNDING, where).findings
    return findings


def load_findings(measured: InEngine, target: Pretrained | None) -> Iterator[Finding]:
    """Say where there were too few prompts to fill the engine."""
    if full := [level.concurrency for level in measured.levels if level.repeats]:
        has_experts = target is not None and any((getattr(target.config, key, 0) or 0) > 1 for key in _EXPERTS)
        effect = " Equal requests use the same experts, which flatters speculation." if has_experts else ""
        fault = f"Prompts had to repeat within a wave to fill concurrency {max(full)}.{effect}"
        fix = f"Test on at least {8 * max(full)} prompts, with eval.limit and eval.path."
        yield Finding("repeated_prompts", f"{fault} {fix}", blocks=has_experts and measured.headline.repeats)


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
    if (speculation := level.best.speculation) and (ours := result.own_accept_length):
        is_cut = speculation.min_confidence or speculation.lookup or result.conditions.min_confidence
        if sampling.greedy and not is_cut and theirs < (1 - _TOLERATED_LOSS) * ours:
            fault = f"The engine's accept length is {theirs:.2f}, and that of our loop {ours:.2f}."
            yield Finding("accept_length_differs", f"{fault} Check that serve.model is a copy of the target.")
    slower = [each for each in measured.levels if each.plain and each.ratio(each.plain, each.chosen).value < 1]
    if slower and measured.tuning is None:  # A tuned engine's tables show that.
        levels = ", ".join(str(each.concurrency) for each in slower)
        yield Finding("slower", f"Slower than plain decoding at concurrency {levels}.")
