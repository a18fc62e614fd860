"""Computes the report's figures for subsets of the prompts, and those that come from the decoded text."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from distill import loops, pieces, strip_marks
from eval.decode import Decoded
from eval.select import Comparison
from eval.slices import context_bucket, slices_of
from eval.stats import accept_length, acceptance, decode_only_speedup, speedup, totals

_EXAMPLES = 4
_PROMPT_TOKENS = 120


def slices(comparison: Comparison) -> dict[str, list[dict[str, Any]]]:
    """Return the winner's figures by source, category and adapter, where prompts have those, and by context length."""
    runs = comparison.runs[comparison.winner]
    tables = defaultdict(list)
    for (kind, name), part in slices_of(runs).items():
        tables[kind].append({"name": name} | _figures(comparison, part))
    return dict(tables)


def looping_replies(comparison: Comparison) -> dict[str, Any]:
    """Count the replies that loop, which flatters a draft, and give the figures for pairs in which neither does."""
    runs = comparison.runs[comparison.winner]
    repeats = [loops(run.output_ids) for run in runs]
    plain_repeats = [loops(run.output_ids) for run in comparison.baseline]
    clean = [index for index in range(len(runs)) if not (repeats[index] or plain_repeats[index])]
    without = _figures(comparison, clean) if clean else None
    return {"count": sum(repeats), "share": sum(repeats) / len(runs), "without": without}


def rounds_by_context(runs: Sequence[Decoded]) -> list[dict[str, Any]]:
    """Return the accept length by each round's context length, which in a long reply far exceeds the prompt's."""
    rounds = []
    for run in runs:
        context = len(run.prompt_ids) + 1  # With the prefill's token.
        for emitted in run.rounds:
            rounds.append((context, emitted))
            context += emitted
    groups = defaultdict(list)
    for context, emitted in sorted(rounds):
        groups[context_bucket(context)].append(emitted)
    return [{"name": name, "rounds": len(each), "accept_length": fmean(each)} for name, each in groups.items()]


def _figures(comparison: Comparison, part: list[int]) -> dict[str, Any]:
    """Return the winner's figures for the prompts with these indices."""
    all_runs = comparison.runs[comparison.winner]
    runs = [all_runs[index] for index in part]
    baseline = [comparison.baseline[index] for index in part]
    estimate = speedup(baseline, runs)
    decode_only = decode_only_speedup(baseline, runs)
    lookup = comparison.lookup and [comparison.lookup[1][index] for index in part]
    return {
        "prompts": len(part),
        "share": sum(run.weight for run in runs) / sum(run.weight for run in all_runs),
        "accept_length": accept_length(runs),
        "speedup": asdict(estimate),
        "decode_only_speedup": decode_only and asdict(decode_only),
        "slower": estimate.below_one,
        "maybe_slower": estimate.value < 1 and not estimate.below_one,
        "lookup": lookup and {"accept_length": accept_length(lookup), "speedup": asdict(speedup(baseline, lookup))},
        **acceptance(runs, comparison.winner.depth),
        "speculative": totals(runs),
        "baseline": totals(baseline),
    }


def examples(tokenizer: Any, runs: Sequence[Decoded]) -> list[dict[str, Any]]:
    """Return a few example replies, spread evenly over the prompts rather than chosen for their scores."""
    return [_example(tokenizer, run) for run in runs[:: max(1, len(runs) // _EXAMPLES)][:_EXAMPLES]]


def _example(tokenizer: Any, run: Decoded) -> dict[str, Any]:
    kinds = ["own"]
    for emitted, accepted, corrected in zip(run.rounds, run.accepted, run.corrected, strict=True):
        kinds += ["accepted"] * accepted + ["corrected" if corrected else "own"] * (emitted - accepted)
    spans = [(kind, len(list(group))) for kind, group in itertools.groupby(kinds)]
    texts = pieces(tokenizer, run.output_ids, list(itertools.accumulate(size for _, size in spans)))
    ending = tokenizer.decode(strip_marks(run.prompt_ids[-_PROMPT_TOKENS:]))
    return {
        "category": run.category,
        "prompt": f"... {ending}" if len(run.prompt_ids) > _PROMPT_TOKENS else ending,
        "reply": [{"kind": kind, "text": text} for (kind, _), text in zip(spans, texts, strict=True)],
    }
