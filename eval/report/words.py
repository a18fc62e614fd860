"""Composes the tables and sentences of a report and of a plan, which the terminal and the page share."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distill import Finding
from distill.run.upgrade import with_findings
from eval.report import served
from eval.report.tables import Table, ratio

CANNOT_PAY = (
    "No accept length could pay: even with every token accepted, a round of this draft costs more than it saves. "
    "Choose a cheaper draft (fewer layers, a smaller drafter.vocab_size); `draftsmith plan` compares the families."
)


def draft_name(path: str, report: dict[str, Any]) -> str:
    """Name a draft by its run's overrides, or else by the shortest end of its path that no other draft has."""
    if path in report.get("names", ()):
        return report["names"][path]
    others = {Path(row["draft"]).parts for row in report["test"]} - {parts := Path(path).parts}
    size = 1 + (parts[-1:] == ("best",))
    while size < len(parts) and any(other[-size:] == parts[-size:] for other in others):
        size += 1
    return str(Path(*parts[-size:]))


def shape(row: dict[str, Any]) -> str:
    return f"{row['depth']}, tree of {row['nodes']}" if row.get("nodes") else str(row["depth"])


def comparisons(report: dict[str, Any]) -> Iterator[Table]:
    if "replayed" in report:
        titles = {"accept_length": "Accept length", "native_accept_length": "That of the target's native head"}
        titles = {key: title for key, title in titles.items() if key in report["replayed"][0]}
        lengths = [[str(row["depth"]), *(f"{row[key]:.2f}" for key in titles)] for row in report["replayed"]]
        yield Table("Test prompts, replayed along the server's replies", ["Depth", *titles.values()], lengths)
    else:
        yield from _decoded(report)
    yield from served.tables(report) if "loop" in report else ()


def _decoded(report: dict[str, Any]) -> Iterator[Table]:
    def cells(row: dict[str, Any], last: str) -> list[str]:
        figures = f"{row['accept_length']:.2f}", ratio(row["speedup"]), ratio(row.get(last))
        return [draft_name(row["draft"], report), shape(row), *figures]

    columns = ["Draft", "Depth", "Accept length", "Speedup"]
    ours = "in Draftsmith's own loop at batch size 1"
    if rows := report.get("selection"):
        expected = [[*cells(row, "")[:-1], f"{row['steady']:.2f}x" if row.get("steady") else ""] for row in rows]
        yield Table(f"Selection prompts, {ours}", [*columns, "By rounds and their cost"], expected)
    rows = [cells(row, "decode_only_speedup") for row in report["test"]]
    for role in ("lookup", "native", "sibling", "incumbent") if "loop" not in report else ():
        rows += [[role, *cells(report[role], "decode_only_speedup")[1:]]] if report.get(role) else []
    paired = ", each chain together with lookup" * ("with_lookup" in report)
    yield Table(f"Test prompts, {ours}{paired}", [*columns, "Decode only"], rows)
    if alone := report.get("alone"):
        yield Table(
            "Without lookup, as engines serve it", [*columns, "Against the pair"], [cells(alone, "against_winner")]
        )
    if len(report.get("ranking", ())) > 1:
        ranked = [cells(row, "against_winner") for row in report["ranking"]]
        yield Table("Ranking", [*columns, "Against the winner"], ranked)


def slices(report: dict[str, Any]) -> Iterator[Table]:
    for kind, rows in report.get("slices", {}).items():
        free = all(row.get("lookup") for row in rows)
        columns = [kind.capitalize(), "Prompts", "Traffic", "Accept length", "Speedup", *["Lookup's"] * free, ""]
        table = Table(f"By {kind}{_ours(report)}", columns, [])
        for row in rows:
            lookup = [f"{row['lookup']['speedup']['value']:.2f}x"] if free else []
            share = f"{row['share']:.0%}" if "share" in row else ""
            figures = str(row["prompts"]), share, f"{row['accept_length']:.2f}", ratio(row["speedup"])
            table.rows.append([row["name"], *figures, *lookup, _slower(row)])
        yield table
    if rows := report.get("rounds_by_context"):
        cells = [[row["name"], str(row["rounds"]), f"{row['accept_length']:.2f}"] for row in rows]
        title = f"By each round's context{_ours(report)}, the reply so far included"
        yield Table(title, ["Context", "Rounds", "Accept length"], cells)


def _ours(report: dict[str, Any]) -> str:
    """Mark a figure of our own loop, in a report whose headline is an engine's."""
    return " in our own loop" * ("loop" in report)


def _slower(row: dict[str, Any]) -> str:
    return "slower" if row["slower"] else "maybe slower" if row["maybe_slower"] else ""


def notes(report: dict[str, Any]) -> Iterator[str]:
    runtime = report["runtime"]
    prompts = report["prompts"]
    rows = report.get("conversations", report["prompts"])
    tested = f"{prompts} test prompts" if rows == prompts else f"{prompts} test prompts from {rows} conversations"
    sampling = ", ".join(f"{key} {value:g}" for key, value in report["sampling"].items())
    sampling = sampling if report["sampling"]["temperature"] else "greedy"
    precision = "" if "loop" in report else f" in {runtime['precision']}"  # An engine has its own.
    yield f"{tested}, {sampling}, prefill included, on {runtime['device']}{precision}."
    if report.get("target_path") == "general" and "loop" not in report:
        yield "The target ran on the general path, whose plain step is slower than an engine's. That flatters a draft."
    if report.get("draft_identity") and not report["trained_for"]:
        yield "The draft does not say what it was trained for, so that is not checked."
    if report.get("alone") and not report["with_lookup"]["calibrated"]:
        yield "The draft carries no calibration for lookup, so the pair starts from default weights."
    if report["identical_outputs"] is not None:
        yield f"{report['identical_outputs']} of {report['prompts']} outputs equal plain decoding's{_ours(report)}."
    if differences := (report.get("losslessness") or {}).get("differences"):
        first = differences[0]
        gap = max(difference["logit_gap"] for difference in differences)
        gaps = f"the two logits are {first['logit_gap']:.3g} apart. The largest such gap is {gap:.3g}."
        yield f"Prompt {first['prompt']} first differs at token {first['position']}, where {gaps}"
    if (loops := report.get("loops")) and loops["count"]:
        rest = loops["without"]
        without = f" Without them: accept length {rest['accept_length']:.2f}, {ratio(rest['speedup'])}." if rest else ""
        yield f"{loops['share']:.0%} of the replies loop{_ours(report)}, which flatters a draft.{without}"
    if len(report.get("test", ())) > 1:
        yield "The winner was chosen on these same prompts, which flatters its speedup a little."
    yield from served.notes(report) if "loop" in report else ()


def findings(report: dict[str, Any]) -> list[Finding]:
    """Return the report's findings, and after them the parts of the traffic or the alternatives that do better."""
    stored = [Finding(**each) for each in with_findings(report)["findings"]]
    return stored + [Finding("slower", text) for text in _slower_parts(report)]


def _slower_parts(report: dict[str, Any]) -> Iterator[str]:
    for kind, rows in report.get("slices", {}).items():
        for word in ("slower", "maybe slower") if len(rows) > 1 else ():
            if names := [f"{row['name']} ({row['speedup']['value']:.2f}x)" for row in rows if _slower(row) == word]:
                yield f"{word.capitalize()} than plain decoding{_ours(report)}, by {kind}: {', '.join(names)}."
    if (alone := report.get("alone")) and alone["speedup"]["value"] < 1:
        yield f"Without lookup, as engines serve it, the draft is slower than none: {ratio(alone['speedup'])}."
    if (lookup := report.get("lookup")) and lookup["against_winner"]["value"] > 1:
        yield f"Prompt lookup, which needs no training, ran at {ratio(lookup['against_winner'])} of this draft's speed."


def plan_tables(plan: dict[str, Any]) -> Iterator[Table]:
    passes = defaultdict[int, dict[int, float]](dict)
    for row in plan["passes"]:
        passes[row["batch"]][row["width"]] = row["seconds"]
    rows = [[str(batch), *(f"{1e3 * seconds:.1f}" for seconds in row.values())] for batch, row in passes.items()]
    yield Table("The target's pass, in ms, by tokens per row", ["Batch", *map(str, passes[1])], rows)

    lengths = [f"At {length:g}" for length in plan["accept_lengths"]]
    columns = ["Draft", "Depth", "Draft, ms", "Round, ms", "Break-even", *lengths]
    speedups = Table("Speedup by accept length, in Draftsmith's own loop at batch size 1", columns, [])
    batches = Table("The batch size at which speculation stops paying", ["Draft", "Depth", *lengths], [])
    for row in plan["drafts"]:
        name = [row["drafter"], str(row["depth"])]
        at = {each["accept_length"]: each for each in row["at"]}
        forecasts = [at.get(length) for length in plan["accept_lengths"]]
        costs = [f"{1e3 * row['seconds'][part]:.1f}" for part in ("draft", "round")]
        even = "never" if row["break_even"] is None else f"{row['break_even']:.2f}"
        speedups.rows.append([*name, *costs, even, *(f"{f['speedup']:.2f}x" if f else "" for f in forecasts)])
        batches.rows.append([*name, *(str(f["stops_paying"] or f"over {max(passes)}") if f else "" for f in forecasts)])
    yield from (speedups, batches)
    if free := plan.get("free"):
        cells = [[r["draft"], str(r["depth"]), f"{r['accept_length']:.2f}", ratio(r["speedup"])] for r in free]
        yield Table(
            "What needs no training, measured on a few prompts", ["Draft", "Depth", "Accept length", "Speedup"], cells
        )
    yield from [served.plan_table(plan["served"])] if "served" in plan else ()


def plan_lines(plan: dict[str, Any], folder: Path) -> Iterator[str]:
    run = plan["run"]
    own = plan["drafter"]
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
    if unused := run.get("unused_share"):
        yield f"Warning: {unused_replies(unused)}"
    yield f"  Memory: {run['memory_bytes'] / 1e9:.1f} GB"
    disk = sum(run["disk_bytes"].values())
    yield f"  Disk: {disk / 1e9:.1f} GB, of which features {run['disk_bytes']['features'] / 1e9:.1f}"
    if disk > run["free_disk_bytes"]:
        yield f"Warning: only {run['free_disk_bytes'] / 1e9:.1f} GB are free. Move cache.dir, or set features.mode."
    if all(row["break_even"] is None for row in plan["drafts"] if row["drafter"] == own):
        yield f"Warning: {CANNOT_PAY}"
    yield f"Plan: {folder / 'plan.json'}"
    confirm = "To time your engine at your load, add: serve.launch=true serve.engine=<name> serve.concurrency=[<n>]"
    ours = f"These speedups are for Draftsmith's own loop at batch size 1. {confirm}"
    yield served.plan_sentence(plan["served"]) if "served" in plan else ours


def unused_replies(share: float) -> str:
    return f"Training would end before it has used {share:.0%} of the replies. Set run.minutes, or lower data.limit."


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
