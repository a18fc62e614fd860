"""Words plan.json as tables and lines for the terminal."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eval.report.tables import Table, ratio

Plan = dict[str, Any]

CANNOT_PAY = (
    "No accept length could pay: even with every token accepted, a round of this draft costs more than it saves. "
    "Choose a cheaper draft (fewer layers, a smaller drafter.vocab_size); `draftsmith plan` compares the families."
)


def plan_tables(plan: Plan) -> Iterator[Table]:
    yield _passes_table(plan["passes"])
    yield from _draft_tables(plan)
    if plan.get("free"):
        columns = ["Draft", "Depth", "Accept length", "Speedup"]
        rows = [
            [row["draft"], str(row["depth"]), f"{row['accept_length']:.2f}", ratio(row["speedup"])]
            for row in plan["free"]
        ]
        yield Table("What needs no training, measured on a few prompts", columns, rows)
    if "served" in plan:
        yield _engine_table(plan["served"])


def _passes_table(passes: list[dict[str, Any]]) -> Table:
    by_batch = defaultdict[int, dict[int, str]](dict)
    for row in passes:
        by_batch[row["batch"]][row["width"]] = _milliseconds(row["seconds"])
    rows = [[str(batch), *by_width.values()] for batch, by_width in by_batch.items()]
    return Table("The target's pass, in ms, by tokens per row", ["Batch", *map(str, by_batch[1])], rows)


def _draft_tables(plan: Plan) -> tuple[Table, Table]:
    """Return each draft's speedup at each accept length, and the batch size at which that ends."""
    lengths = [f"At {length:g}" for length in plan["accept_lengths"]]
    columns = ["Draft", "Depth", "Draft, ms", "Round, ms", "Break-even", *lengths]
    speedups = Table("Speedup by accept length, in Draftsmith's own loop at batch size 1", columns, [])
    batches = Table("The batch size at which speculation stops paying", ["Draft", "Depth", *lengths], [])
    beyond = f"over {max(row['batch'] for row in plan['passes'])}"
    for row in plan["drafts"]:
        name = [row["drafter"], str(row["depth"])]
        costs = [_milliseconds(row["seconds"]["draft"]), _milliseconds(row["seconds"]["round"]), _break_even(row)]
        by_length = {each["accept_length"]: each for each in row["at"]}
        forecasts = [by_length.get(length) for length in plan["accept_lengths"]]
        speedups.rows.append([*name, *costs, *(f"{each['speedup']:.2f}x" if each else "" for each in forecasts)])
        batches.rows.append([*name, *(str(each["stops_paying"] or beyond) if each else "" for each in forecasts)])
    return speedups, batches


def _engine_table(served: Plan) -> Table:
    columns = ["Concurrency", "Depth", "Round, ms", "Plain steps", "Break-even", "Expected", "Speedup"]
    rows = [
        [
            str(level["concurrency"]),
            str(row["depth"]),
            _milliseconds(row["round_seconds"]),
            f"{row['round_seconds'] / level['plain_seconds']:.2f}",
            _break_even(row),
            f"{row['accept_length']:.2f}",
            f"{row['speedup']:.2f}x",
        ]
        for level in served["concurrency"]
        for row in level["depths"]
    ]
    return Table(f"Rounds in {served['engine']}: their cost, and accept lengths and speedups", columns, rows)


def plan_lines(plan: Plan, folder: Path) -> Iterator[str]:
    drafter = plan["drafter"]
    yield (
        f"For prompts of {plan['prompt_tokens']} tokens and replies of {plan['reply_tokens']}, on "
        f"{plan['runtime']['device']}. {drafter} has the run's settings, and the others their defaults."
    )
    if plan["min_confidence"]:
        yield "Rounds are timed with whole chains. The speedups allow for chains that eval.min_confidence cuts short."
    for name, reason in plan["refused"].items():
        yield f"{name} is left out: {reason}"
    yield from _run_lines(plan["run"], drafter)
    if all(row["break_even"] is None for row in plan["drafts"] if row["drafter"] == drafter):
        yield f"Warning: {CANNOT_PAY}"
    yield f"Plan: {folder / 'plan.json'}"
    if "served" in plan:
        yield _engine_answer(plan["served"])
    else:
        fix = "To time your engine at your load, add: serve.launch=true serve.engine=<name> serve.concurrency=[<n>]"
        yield f"These speedups are for Draftsmith's own loop at batch size 1. {fix}"


def _run_lines(run: Plan, drafter: str) -> Iterator[str]:
    """Say what the training run would take."""
    size = f"{run['prompts']} prompts for {run['steps']} steps"
    yield f"Training {drafter} on {size}, on this one device, would take about:"
    stages = ", ".join(f"{stage} {_duration(seconds)}" for stage, seconds in run["seconds"].items())
    yield f"  Time: {_duration(sum(run['seconds'].values()))} ({stages})"
    if run.get("unused_share"):
        yield f"Warning: {unused_replies(run['unused_share'])}"
    yield f"  Memory: {run['memory_bytes'] / 1e9:.1f} GB"
    disk = sum(run["disk_bytes"].values())
    yield f"  Disk: {disk / 1e9:.1f} GB, of which features {run['disk_bytes']['features'] / 1e9:.1f}"
    if disk > run["free_disk_bytes"]:
        yield f"Warning: only {run['free_disk_bytes'] / 1e9:.1f} GB are free. Move cache.dir, or set features.mode."


def _engine_answer(served: Plan) -> str:
    """Say whether a draft can pay at the highest concurrency, at what depth, and with what accept length."""
    level = served["concurrency"][-1]
    row = level["best"]
    where = f"In {served['engine']} at concurrency {level['concurrency']}"
    if row["break_even"] is None:
        needs = f"even at its best depth, {row['depth']}, it would need an accept length above {row['depth'] + 1}"
        return f"{where}, this draft cannot pay: {needs}, which is the most that this depth allows."
    needs = f"it needs an accept length above {row['break_even']:.2f}"
    expected = f"a good draft's {row['accept_length']:.2f} would give {row['speedup']:.2f}x"
    if level["can_pay"]:
        return f"{where}, this draft can pay, best at depth {row['depth']}: {needs}, and {expected}."
    return f"{where}, this draft is not likely to pay: at its best depth, {row['depth']}, {needs}, and {expected}."


def unused_replies(share: float) -> str:
    return f"Training would end before it has used {share:.0%} of the replies. Set run.minutes, or lower data.limit."


def _break_even(row: dict[str, Any]) -> str:
    return "never" if row["break_even"] is None else f"{row['break_even']:.2f}"


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.1f}"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
