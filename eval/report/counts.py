"""Acceptance and time, each figure beside the raw counts that it comes from."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from eval.decode import Decoded
from eval.stats import accept_length, totals


def acceptance(runs: Sequence[Decoded], depth: int) -> dict[str, Any]:
    rounds = [pair for run in runs for pair in zip(run.accepted, run.corrected, strict=True)]
    emitted, sums = Counter(count for run in runs for count in run.rounds), totals(runs)
    per_prompt = [accept_length([run]) if run.rounds else None for run in runs]
    positions = []
    for position in range(1, depth + 1):
        accepted = sum(count >= position for count, _ in rounds)
        tried = accepted + rounds.count((position - 1, True))
        rates = {"conditional": _share(accepted, tried), "cumulative": _share(accepted, len(rounds))}
        positions.append({"position": position, "tried": tried, "accepted": accepted} | rates)
    return {
        "accept_lengths": {
            "per_prompt": per_prompt,
            "mean_of_prompts": fmean(list(filter(None, per_prompt)) or [1.0]),
            "with_prefill_token": _share(sums["tokens"], sums["rounds"]),
        },
        "acceptance_rate": _share(sums["accepted"], sums["proposed"]),
        "positions": positions,
        "histogram": [{"tokens": tokens, "rounds": emitted[tokens]} for tokens in range(1, depth + 2)],
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
