"""Words what an engine served, whether `serve.launch` tuned it or its servers were already running."""

from collections.abc import Iterator

from eval.report.tables import Table, describe_sampling, describe_speculation, ratio
from eval.report.view import Record, Report
from eval.report.words import prefix_note

_FIGURES = ["Accept length", "Speedup", "Tokens/s (plain)", "ms a token (plain)"]


def engine_tables(report: Report) -> Iterator[Table]:
    """Yield the table of the levels of concurrency, and after a tuning those of what it did not choose."""
    levels = [_cells(level, level) for level in report["concurrency"]]
    if report.is_tuned:
        title = f"The chosen settings in {report['engine']}, on the test prompts"
        yield Table.from_cells(title, ["Concurrency", "Setting", *_FIGURES], levels)
        yield from _unchosen_tables(report)
    else:
        columns = ["Concurrency", "Requests", "Predicted accept length", *_FIGURES]
        yield Table.from_cells(f"{report['engine']} at depth {report['depth']}", columns, levels)
    if adapters := report.get("engine_adapters"):
        title = f"The draft by adapter in {report['engine']}, one request at a time"
        table = Table(title, ["Adapter", "Prompts", "Accept length", "Speedup", ""], [])
        for row in adapters:
            figures = f"{row['accept_length']:.2f}", ratio(row["speedup"]), "slower" if row["slower"] else ""
            table.rows.append([row["name"], str(row["prompts"]), *figures])
        yield table


def _cells(level: Record, served: Record) -> dict[str, str]:
    """Word one server's figures at one level, by the name of their column."""
    plain = level.get("baseline") or {"tokens_per_second": level["baseline_tokens_per_second"]}

    def beside_plain(key: str, scale: float) -> str:
        own, other = (f"{scale * row[key]:.1f}" if row.get(key) else "" for row in (served, plain))
        return f"{own} ({other})" if other else own

    predicted = level.get("predicted_accept_length")
    return {
        "Concurrency": str(level["concurrency"]),
        "Requests": str(level["requests"]),
        "Setting": describe_speculation(served) if served.get("speculation") else "",
        "Predicted accept length": f"{predicted:.2f}" if predicted else "",
        "Accept length": f"{served['accept_length']:.2f}",
        "Speedup": ratio(served["speedup"]),
        "Tokens/s (plain)": beside_plain("tokens_per_second", 1),
        "ms a token (plain)": beside_plain("seconds_per_token", 1e3),
        "Against the draft": ratio(served.get("against_winner")),
    }


def _unchosen_tables(report: Report) -> Iterator[Table]:
    engine = report["engine"]
    unused = [_cells(level, level["best_draft"]) for level in report["concurrency"] if not level["depth"]]
    if unused:
        title = "The draft at its best, where the tuning chose none"
        yield Table.from_cells(title, ["Concurrency", "Setting", *_FIGURES], unused)
    ranking = tuning_ranking(report)
    if len(ranking) > 1:
        title = f"Ranking in {engine}, on the tuning's prompts. Of drafts that cost the same, only the best is timed"
        table = Table(title, ["Draft", "Setting", "Predicted", "Timed"], [])
        for row in ranking:
            name = report.get("names", {}).get(row["draft"], row["draft"])
            speedups = [f"{row[key]:.2f}x" if row[key] else "" for key in ("predicted", "speedup")]
            table.rows.append([name, describe_speculation(row), *speedups])
        yield table
    if report.rivals:
        level = report.top_level
        title = f"Alternatives in {engine}, at concurrency {level['concurrency']}"
        rivals = [_cells(level, row) | {"Alternative": role} for role, row in report.rivals.items()]
        columns = ["Alternative", "Setting", "Accept length", "Speedup", "Against the draft"]
        yield Table.from_cells(title, columns, rivals)


def tuning_ranking(report: Report) -> list[Record]:
    """Return each draft's best setting in the tuning at the highest concurrency, the fastest first."""
    rows = sorted(report["tuning"][-1]["timed"], key=lambda row: (-(row["speedup"] or 0), -(row["predicted"] or 0)))
    best: dict[str, Record] = {}
    for row in rows:
        best.setdefault(row["draft"], row)
    return list(best.values())


def per_prompt_table(report: Report) -> Table:
    """Put a running server's rounds beside our own loop's, for each prompt."""
    table = Table("Prompt by prompt", ["Prompt", "Tokens", "Predicted rounds", "Rounds", "Same output"], [])
    for index, row in enumerate(report["per_prompt"]):
        counts = [index, row["tokens"], row["predicted_rounds"] or "", row["rounds"]]
        table.rows.append([*map(str, counts), {True: "yes", False: "no", None: ""}[row["same_output"]]])
    return table


def prediction_notes(report: Report) -> Iterator[str]:
    """Say what running servers were sent, and how far their replies are those of our own loop."""
    rows = report["per_prompt"]
    sampling = describe_sampling(report["sampling"])
    sent = f"{len(rows)} prompts, {sampling}, up to {report['max_new_tokens']} tokens"
    yield f"{sent}, prefill and HTTP included.{prefix_note(report)}"
    if report["predicted_accept_length"] is None:
        yield "Pass draft=<folder> for a prediction beside the measurement."
    elif not report["sampling"]["temperature"]:
        same = [row for row in rows if row["same_output"]]
        equal = sum(row["rounds"] == row["predicted_rounds"] for row in same)
        yield f"{len(same)} outputs equal those of our own loop, and {equal} of them took the same number of rounds."


def tuned_notes(report: Report) -> Iterator[str]:
    """Say what a tuned engine was sent, how far its replies are the plain server's, and where it stops paying."""
    top = report.top_level
    yield f"The engine served {top['requests']} requests at the highest concurrency, prefill and HTTP included."
    if not report["sampling"]["temperature"] and top["depth"]:
        note = f"{top['same_outputs']} of those outputs equal the plain server's."
        if top["same_outputs"] < top["requests"] and not report.blocking:
            note += " Rounding explains the rest, by the target's logits."
        yield note
    levels = report["concurrency"]
    if report["stops_paying"] and len(levels) > 1:
        note = f"The lowest concurrency at which speculation does not pay is {report['stops_paying']}."
        paying = [str(level["concurrency"]) for level in levels if pays(level)]
        yield f"{note} It pays at {', '.join(paying)}." if paying else note


def pays(level: Record) -> bool:
    """Return whether the tuning chose a draft for this level, and the test found it no slower than none."""
    return bool(level["depth"] and level["speedup"]["value"] >= 1)


def measured_commands(report: Report) -> list[tuple[str, str]]:
    """Return a caption that names its levels, and the command, for each server that was chosen. The verdict's leads."""
    levels: dict[str, list[str]] = {}
    for row in reversed(report["concurrency"]):
        levels.setdefault(row["command"], []).insert(0, str(row["concurrency"]))
    return [(f"Measured at concurrency {', '.join(each)}", command) for command, each in levels.items()]
