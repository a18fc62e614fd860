"""Computes accept length, acceptance rates and speedup, as docs/evaluation.md defines them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from eval.decode import Decoded


@dataclass(frozen=True)
class Estimate:
    """Holds a value with its 95% interval. A single prompt gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        return f"{self.value:.2f}x" + ("" if self.low is None else f" ({self.low:.2f} to {self.high:.2f})")

    @property
    def inverse(self) -> "Estimate":
        return Estimate(1 / self.value, self.high and 1 / self.high, self.low and 1 / self.low)

    @property
    def above_one(self) -> bool:
        return self.low is not None and self.low > 1

    @property
    def below_one(self) -> bool:
        return self.high is not None and self.high < 1


def pooled_accept_length(counts: Iterable[tuple[float, float]]) -> float:
    """Return the tokens emitted per round, from pairs of (tokens, rounds). With no round at all it is 1."""
    counts = list(counts)
    all_rounds = sum(rounds for _, rounds in counts)
    return sum(tokens for tokens, _ in counts) / all_rounds if all_rounds else 1.0


def accept_length(runs: Sequence[Decoded]) -> float:
    """Return the accept length of decoded replies, each with its prompt's weight."""
    return pooled_accept_length((run.weight * sum(run.rounds), run.weight * len(run.rounds)) for run in runs)


def totals(runs: Sequence[Decoded]) -> dict[str, Any]:
    seconds = {part: sum(getattr(run, f"{part}_seconds") for run in runs) for part in ("prefill", "draft", "verify")}
    total = sum(run.seconds for run in runs)
    return {
        "tokens": sum(len(run.output_ids) for run in runs),
        "rounds": sum(len(run.rounds) for run in runs),
        "proposed": sum(sum(run.proposed) for run in runs),
        "accepted": sum(sum(run.accepted) for run in runs),
        "seconds": seconds | {"rest": total - sum(seconds.values()), "total": total},
    }


def speedup(baseline: Sequence[Decoded], runs: Sequence[Decoded]) -> Estimate:
    """Return the baseline's wall time per token divided by that of `runs`, prefill included."""
    sides = [_sums(side, lambda run: (run.seconds, len(run.output_ids))) for side in (baseline, runs)]
    return paired_ratio(sides[0], sides[1], _weights(runs))


def cold_speedup(baseline: Sequence[Decoded], runs: Sequence[Decoded]) -> Estimate | None:
    """Return the speedup if every request had read its shared prefix, or None if none was warm."""
    sides = [
        _sums(side, lambda run: (run.seconds + run.prefix_seconds, len(run.output_ids))) for side in (baseline, runs)
    ]
    return paired_ratio(sides[0], sides[1], _weights(runs)) if any(run.prefix_seconds for run in runs) else None


def decode_only_speedup(baseline: Sequence[Decoded], runs: Sequence[Decoded]) -> Estimate | None:
    """Return the speedup without the prefill and its token, or None if on either side no reply has a second token."""
    sides = [_sums(side, lambda run: (run.seconds - run.prefill_seconds, sum(run.rounds))) for side in (baseline, runs)]
    has_tokens = all(any(tokens for _, tokens in side) for side in sides)
    return paired_ratio(sides[0], sides[1], _weights(runs)) if has_tokens else None


def conversations(runs: Sequence[Decoded]) -> list[list[Decoded]]:
    """Group runs by conversation. Its turns are not independent, so intervals count them as one prompt."""
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[index if run.conversation is None else run.conversation].append(run)
    return list(groups.values())


def _sums(runs: Sequence[Decoded], counts: Callable[[Decoded], tuple[float, float]]) -> np.ndarray:
    return np.array([np.dot([run.weight for run in turns], list(map(counts, turns))) for turns in conversations(runs)])


def _weights(runs: Sequence[Decoded]) -> list[float]:
    return [sum(run.weight for run in turns) for turns in conversations(runs)]


def paired_ratio(first: ArrayLike, second: ArrayLike, weights: ArrayLike | None = None) -> Estimate:
    """Estimate the ratio of two pooled rates, each given as a weighted (numerator, denominator) per conversation.

    The interval is a jackknife over conversations on the log of the ratio, with Student's t. Unlike a bootstrap it
    keeps its coverage with a handful of them. Unequal `weights` count as fewer conversations, by Kish's formula.
    """
    table = np.hstack([np.asarray(first, float), np.asarray(second, float)])
    signs = np.array([1, -1, -1, 1])
    count = len(table)
    totals = table.sum(0)
    centre = np.log(totals) @ signs
    without_each = totals - table
    if count < 2 or (without_each <= 0).any():
        return Estimate(float(np.exp(centre)))
    shares = np.ones(count) if weights is None else np.asarray(weights, float)
    freedom = max(1, shares.sum() ** 2 / np.square(shares).sum() - 1)
    margin = stdtrit(freedom, 0.975) * np.sqrt((count - 1) * (np.log(without_each) @ signs).var())
    return Estimate(*(float(np.exp(centre + offset)) for offset in (0, -margin, margin)))


def acceptance(runs: Sequence[Decoded], depth: int) -> dict[str, Any]:
    """Return the report's figures on acceptance: per prompt, per position in the proposal, and as a histogram."""
    rounds = [pair for run in runs for pair in zip(run.accepted, run.corrected, strict=True)]
    emitted = Counter(count for run in runs for count in run.rounds)
    sums = totals(runs)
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
