"""The same figures on parts of the prompts, since an average can hide where a draft does harm."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from distill.repetition import loops
from eval.decode import Decoded
from eval.report import counts
from eval.select import Race
from eval.stats import accept_length, decode_only_speedup, speedup, totals

_SHORT = 128  # Tokens of context in the first bucket; each later one is twice as wide.


def slices(race: Race) -> dict[str, list[dict[str, Any]]]:
    """By each label that the prompts have, and by the length of their context."""
    runs = race.runs[race.winner]
    by_length = sorted(range(len(runs)), key=lambda index: len(runs[index].prompt_ids))
    kinds: dict[str, tuple[Sequence[int], Callable[[Decoded], str | None]]] = {
        "source": (range(len(runs)), lambda run: run.source),
        "category": (range(len(runs)), lambda run: run.category),
        "context": (by_length, lambda run: _bucket(len(run.prompt_ids))),
    }
    tables = {}
    for kind, (order, label) in kinds.items():
        groups = defaultdict(list)
        for index in order:
            groups[label(runs[index])].append(index)
        if any(groups):
            tables[kind] = [{"name": name or "(none)"} | _figures(race, part) for name, part in groups.items()]
    return tables


def looping(race: Race) -> dict[str, Any]:
    """Repetition is easy to draft, so it flatters a draft. A pair is left out if either reply loops."""
    runs = race.runs[race.winner]
    repeats = [loops(run.output_ids) for run in runs]
    clean = [index for index, plain in enumerate(race.baseline) if not (repeats[index] or loops(plain.output_ids))]
    return {
        "count": sum(repeats),
        "share": sum(repeats) / len(runs),
        "without": _figures(race, clean) if clean else None,
    }


def by_reach(runs: Sequence[Decoded]) -> list[dict[str, Any]]:
    """Accept length by the context of each round, which a long reply carries far past its prompt's."""
    rounds = [
        pair
        for run in runs
        for pair in zip(itertools.accumulate(run.rounds, initial=len(run.prompt_ids) + 1), run.rounds, strict=False)
    ]
    groups = {
        name: [count for _, count in group]
        for name, group in itertools.groupby(sorted(rounds), lambda pair: _bucket(pair[0]))
    }
    return [
        {"name": name, "rounds": len(each), "accept_length": sum(each) / len(each)} for name, each in groups.items()
    ]


def _bucket(length: int) -> str:
    low = 1 << (length.bit_length() - 1)
    return f"under {_SHORT} tokens" if length < _SHORT else f"{low} to {2 * low - 1} tokens"


def _figures(race: Race, part: list[int]) -> dict[str, Any]:
    baseline, runs = ([side[index] for index in part] for side in (race.baseline, race.runs[race.winner]))
    estimate, decode_only = speedup(baseline, runs), decode_only_speedup(baseline, runs)
    lookup = race.lookup and [race.lookup[1][index] for index in part]
    return {
        "prompts": len(part),
        "accept_length": accept_length(runs),
        "speedup": asdict(estimate),
        "decode_only_speedup": decode_only and asdict(decode_only),
        "slower": estimate.below_one,
        "maybe_slower": estimate.value < 1 and not estimate.below_one,
        "lookup": lookup and {"accept_length": accept_length(lookup), "speedup": asdict(speedup(baseline, lookup))},
        **counts.acceptance(runs, race.winner.depth),
        "speculative": totals(runs),
        "baseline": totals(baseline),
    }
