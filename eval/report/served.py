"""Words what `serve.launch` measured in an engine."""

from collections.abc import Iterator
from typing import Any

from distill.engines.launcher import Speculation
from eval.report.tables import Table, ratio
from eval.verdict import blocking, describe_speculation


def tuned_for(report: dict[str, Any], engine: str, depth: int) -> Speculation | None:
    """Return the draft's best setting at the highest concurrency, if the report has one for this engine and depth."""
    best = report["concurrency"][-1]["best_draft"] if "loop" in report and report["engine"] == engine else None
    if best is None or best["depth"] != depth:
        return None
    return Speculation(**best["speculation"] | {"depth": depth, "schedule": ()})


def ranking(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each draft's best setting in the tuning at the highest concurrency, the fastest first."""
    rows = sorted(report["tuning"][-1]["timed"], key=lambda row: (-(row["speedup"] or 0), -(row["predicted"] or 0)))
    best = {row["draft"]: row for row in reversed(rows)}
    return [row for row in rows if best[row["draft"]] is row]


def tables(report: dict[str, Any]) -> Iterator[Table]:
    engine = report["engine"]
    rows = report["concurrency"]
    columns = ["Concurrency", "Setting", "Accept length", "Speedup", "Tokens/s (plain)", "ms a token (plain)"]

    def cells(first: str, row: dict[str, Any], plain: dict[str, Any]) -> list[str]:
        rates = f"{row['tokens_per_second']:.1f} ({plain['tokens_per_second']:.1f})"
        latencies = f"{1e3 * row['seconds_per_token']:.1f} ({1e3 * plain['seconds_per_token']:.1f})"
        return [
            first,
            describe_speculation(row),
            f"{row['accept_length']:.2f}",
            ratio(row["speedup"]),
            rates,
            latencies,
        ]

    chosen = [cells(str(row["concurrency"]), row, row["baseline"]) for row in rows]
    yield Table(f"The chosen settings in {engine}, on the test prompts", columns, chosen)
    if unused := [cells(str(r["concurrency"]), r["best_draft"], r["baseline"]) for r in rows if not r["depth"]]:
        yield Table("The draft at its best, where the tuning chose none", columns, unused)
    if len(ranked := ranking(report)) > 1:
        names = report.get("names", {})
        keys = ("predicted", "speedup")
        lines = [
            [
                names.get(r["draft"], r["draft"]),
                describe_speculation(r),
                *(f"{r[k]:.2f}x" if r[k] else "" for k in keys),
            ]
            for r in ranked
        ]
        title = f"Ranking in {engine}, on the tuning's prompts. Of drafts that cost the same, only the best is timed"
        yield Table(title, ["Draft", "Setting", "Predicted", "Timed"], lines)
    rivals = [(role, report[role]) for role in ("lookup", "native", "sibling", "incumbent") if report.get(role)]
    if rivals:
        others = [[*cells(role, row, rows[-1]["baseline"])[:4], ratio(row["against_winner"])] for role, row in rivals]
        title = f"Alternatives in {engine}, at concurrency {rows[-1]['concurrency']}"
        yield Table(title, ["Alternative", *columns[1:4], "Against the draft"], others)


def notes(report: dict[str, Any]) -> Iterator[str]:
    rows = report["concurrency"]
    stop = report["stops_paying"]
    yield f"The engine served {rows[-1]['requests']} requests at the highest concurrency, prefill and HTTP included."
    if not report["sampling"]["temperature"] and rows[-1]["depth"]:
        same = f"{rows[-1]['same_outputs']} of those outputs equal the plain server's."
        is_cleared = rows[-1]["same_outputs"] < rows[-1]["requests"] and "independent_waves" in rows[-1]
        yield (
            f"{same} Rounding explains the rest, by the target's logits."
            if is_cleared and not blocking(report)
            else same
        )
    if stop and len(rows) > 1:
        paying = [str(row["concurrency"]) for row in rows if row["depth"] and row["speedup"]["value"] >= 1]
        but = f" It pays at {', '.join(paying)}." if paying else ""
        yield f"The lowest concurrency at which speculation does not pay is {stop}.{but}"


def commands(report: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each measured command with the levels that it is for, the verdict's first."""
    levels: dict[str, list[str]] = {}
    for row in reversed(report["concurrency"]):
        levels.setdefault(row["command"], []).insert(0, str(row["concurrency"]))
    return [(f"Measured at concurrency {', '.join(each)}", command) for command, each in levels.items()]


def plan_table(plan: dict[str, Any]) -> Table:
    columns = ["Concurrency", "Depth", "Round, ms", "Plain steps", "Break-even", "Expected", "Speedup"]
    rows = [
        [
            *map(str, (level["concurrency"], row["depth"])),
            f"{1e3 * row['round_seconds']:.1f}",
            f"{row['round_seconds'] / level['plain_seconds']:.2f}",
            "never" if row["break_even"] is None else f"{row['break_even']:.2f}",
            f"{row['accept_length']:.2f}",
            f"{row['speedup']:.2f}x",
        ]
        for level in plan["concurrency"]
        for row in level["depths"]
    ]
    return Table(f"Rounds in {plan['engine']}: their cost, and accept lengths and speedups", columns, rows)


def plan_sentence(plan: dict[str, Any]) -> str:
    """Say whether a draft can pay at the highest concurrency, at what depth, and with what accept length."""
    level = plan["concurrency"][-1]
    row = level["best"]
    where = f"In {plan['engine']} at concurrency {level['concurrency']}"
    if row["break_even"] is None:
        needs = f"even at its best depth, {row['depth']}, it would need an accept length above {row['depth'] + 1}"
        return f"{where}, this draft cannot pay: {needs}, which is the most that this depth allows."
    needs = f"it needs an accept length above {row['break_even']:.2f}"
    expected = f"a good draft's {row['accept_length']:.2f} would give {row['speedup']:.2f}x"
    if level["can_pay"]:
        return f"{where}, this draft can pay, best at depth {row['depth']}: {needs}, and {expected}."
    return f"{where}, this draft is not likely to pay: at its best depth, {row['depth']}, {needs}, and {expected}."
