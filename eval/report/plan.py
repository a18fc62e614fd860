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
    yield from run_tables(plan)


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
    size = f"{plan['run']['replies']} replies for {plan['run']['steps']} steps"
    yield f"Training {drafter} on {size}, on this one device, would take about:"
    yield from _run_lines(plan["run"])
    if not plan["fits"]:
        fix = "A plan on paper finds a command that fits: dry_run=true plan.device=<GPU> plan.devices=<count>"
        yield f"Warning: it does not fit. {_shortfall(plan)} {fix}"
    if all(row["break_even"] is None for row in plan["drafts"] if row["drafter"] == drafter):
        yield f"Warning: {CANNOT_PAY}"
    yield f"Plan: {folder / 'plan.json'}"
    if "served" in plan:
        yield _engine_answer(plan["served"])
    else:
        fix = "To time your engine at your load, add: serve.launch=true serve.engine=<name> serve.concurrency=[<n>]"
        yield f"These speedups are for Draftsmith's own loop at batch size 1. {fix}"


def run_tables(plan: Plan) -> Iterator[Table]:
    """Yield the derived recipe, and each stage's memory and time."""
    if plan["recipe"]:
        rows = [[key, str(value).lower(), plan["reasons"][key]] for key, value in sorted(plan["recipe"].items())]
        yield Table("The derived recipe; any key that you set replaces its value", ["Key", "Value", "Reason"], rows)
    rows = [
        [name, f"{stage['memory_gb']:.1f}", _duration(3600 * stage["hours"])] for name, stage in plan["stages"].items()
    ]
    title = "The stages, modelled" if plan.get("modelled") else "The stages, forecast"
    yield Table(title, ["Stage", "Memory of a device, GB", "Time"], rows)


def paper_lines(plan: Plan, folder: Path) -> Iterator[str]:
    """Say what a job would take on some GPUs, and give the command that fits."""
    run = plan["run"]
    yield (
        f"Modelled, not measured: {plan['target']} on {_gpus(plan)}, with {run['replies']:,} replies to prompts of "
        f"{plan['prompt_tokens']} tokens, each of {plan['reply_tokens']} tokens, and {run['steps']:,} steps."
    )
    yield f"  GPUs{' that it would need' if plan['roles']['fault'] else ''}: {_roles(plan)}"
    yield from _run_lines(run)
    yield from plan["notes"]
    yield f"Plan: {folder / 'plan.json'}"
    if plan["fits"]:
        yield f"It fits. To run it:\n  {plan['command']}"
        return
    yield f"It does not fit. {plan['roles']['fault'] or _shortfall(plan)}"
    if fix := plan["fix"]:
        seconds = 3600 * sum(stage["hours"] for stage in fix["stages"].values())
        yield f"With {' '.join(fix['overrides'])} it fits on {_gpus(fix)}, and takes {_duration(seconds)} (modelled)."
        yield f"To see that plan:\n  {fix['plan_command']}"
        yield f"To run it:\n  {fix['command']}"
    else:
        yield "No GPU that the plan knows has room for it. Choose a smaller draft, or shorter prompts and replies."


def _gpus(plan: Plan) -> str:
    return f"{plan['devices']} x {plan['device']}"


def _roles(plan: Plan) -> str:
    roles = plan["roles"]
    training = f"{roles['nodes'] * roles['ranks']} for training"
    if plan["features"] == "engine":
        writing = f"{roles['writers']} x {roles['server_devices']} in vLLM for the replies"
        return f"{writing}; then {roles['readers']} x {roles['server_devices']} for the features, and {training}"
    origins = {"cache": "cached features", "online": "features computed online", "server": "features from your server"}
    return f"{training}, with {origins[plan['features']]}"


def _shortfall(plan: Plan) -> str:
    name, stage = max(plan["stages"].items(), key=lambda item: item[1]["memory_gb"])
    room = plan["run"]["room_bytes"] / 1e9
    return f"The stage {name} needs {stage['memory_gb']:.1f} GB, and a device has room for {room:.1f}."


def _run_lines(run: Plan) -> Iterator[str]:
    """Say what the training run would take in all."""
    yield f"  Time: {_duration(sum(run['seconds'].values()))}"
    if run.get("unused_share"):
        yield f"Warning: {unused_replies(run['unused_share'])}"
    yield f"  Memory: {run['memory_bytes'] / 1e9:.1f} GB of {run['room_bytes'] / 1e9:.1f}"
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
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    hours = f"{seconds / 3600:.1f} h"
    return hours if seconds < 86400 else f"{hours} ({seconds / 86400:.1f} days)"
