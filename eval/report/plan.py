"""A plan's tables and sentences."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eval.report.words import Table

CANNOT_PAY = (
    "No accept length could pay: even with every token accepted, a round of this draft costs more than it saves. "
    "Choose a cheaper draft (fewer layers, a smaller drafter.vocab_size); `draftsmith plan` compares the families."
)


def plan_tables(plan: dict[str, Any]) -> Iterator[Table]:
    passes = defaultdict[int, dict[int, float]](dict)
    for row in plan["passes"]:
        passes[row["batch"]][row["width"]] = row["seconds"]
    rows = [
        [str(batch), *(f"{1e3 * seconds:.1f}" for seconds in by_width.values())] for batch, by_width in passes.items()
    ]
    yield Table("The target's pass, in ms, by tokens per row", ["Batch", *map(str, passes[1])], rows)

    lengths = [f"At {length:g}" for length in plan["accept_lengths"]]
    speedups = Table(
        "Speedup by accept length, at batch size 1",
        ["Draft", "Depth", "Draft, ms", "Round, ms", "Break-even", *lengths],
        [],
    )
    batches = Table("The batch size at which speculation stops paying", ["Draft", "Depth", *lengths], [])
    for row in plan["drafts"]:
        name, at = [row["drafter"], str(row["depth"])], {each["accept_length"]: each for each in row["at"]}
        forecasts = [at.get(length) for length in plan["accept_lengths"]]
        costs = [f"{1e3 * row['seconds'][part]:.1f}" for part in ("draft", "round")]
        even = "never" if row["break_even"] is None else f"{row['break_even']:.2f}"
        speedups.rows.append([*name, *costs, even, *(f"{f['speedup']:.2f}x" if f else "" for f in forecasts)])
        batches.rows.append([*name, *(str(f["stops_paying"] or f"over {max(passes)}") if f else "" for f in forecasts)])
    yield from (speedups, batches)


def plan_lines(plan: dict[str, Any], folder: Path) -> Iterator[str]:
    run, own = plan["run"], plan["drafter"]
    yield (
        f"For prompts of {plan['prompt_tokens']} tokens and replies of {plan['reply_tokens']}, on "
        f"{plan['runtime']['device']}. {own} has the run's settings, and the others their defaults."
    )
    if plan["min_confidence"]:
        yield "Rounds are timed with whole chains. The speedups allow for chains that eval.min_confidence cuts short."
    yield from (f"{name} is left out: {reason}" for name, reason in plan["refused"].items())
    stages = ", ".join(f"{stage} {_duration(seconds)}" for stage, seconds in run["seconds"].items())
    yield f"Training {own} on {run['prompts']} prompts for {run['steps']} steps, on this one device, would take about:"
    yield f"  Time: {_duration(sum(run['seconds'].values()))} ({stages})"
    yield f"  Memory: {run['memory_bytes'] / 1e9:.1f} GB"
    disk = sum(run["disk_bytes"].values())
    yield f"  Disk: {disk / 1e9:.1f} GB, of which features {run['disk_bytes']['features'] / 1e9:.1f}"
    if disk > run["free_disk_bytes"]:
        yield f"Warning: only {run['free_disk_bytes'] / 1e9:.1f} GB are free. Move cache.dir, or set features.mode."
    if all(row["break_even"] is None for row in plan["drafts"] if row["drafter"] == own):
        yield f"Warning: {CANNOT_PAY}"
    yield f"Plan: {folder / 'plan.json'}"


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:.1f} h"
    )
