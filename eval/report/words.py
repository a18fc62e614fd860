"""The tables and sentences that the terminal and the page share."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from eval.stats import Estimate


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def ratio(estimate: dict[str, Any] | None) -> str:
    return "" if estimate is None else str(Estimate(**estimate))


def draft_name(path: str, report: dict[str, Any]) -> str:
    """The shortest end of its path that no other draft in the report has."""
    others = {Path(row["draft"]).parts for row in report["test"]} - {parts := Path(path).parts}
    size = 1 + (parts[-1:] == ("best",))
    while size < len(parts) and any(other[-size:] == parts[-size:] for other in others):
        size += 1
    return str(Path(*parts[-size:]))


def shape(row: dict[str, Any]) -> str:
    return f"{row['depth']}, tree of {row['nodes']}" if row.get("nodes") else str(row["depth"])


def races(report: dict[str, Any]) -> Iterator[Table]:
    def cells(row: dict[str, Any], last: str) -> list[str]:
        figures = f"{row['accept_length']:.2f}", ratio(row["speedup"]), ratio(row.get(last))
        return [draft_name(row["draft"], report), shape(row), *figures]

    columns, free = ["Draft", "Depth", "Accept length", "Speedup"], [report["lookup"]] if report.get("lookup") else []
    for title, rows in (("Selection prompts", report.get("selection")), ("Test prompts", report["test"] + free)):
        if rows:
            yield Table(title, [*columns, "Decode only"], [cells(row, "decode_only_speedup") for row in rows])
    if len(report.get("ranking", ())) > 1:
        yield Table(
            "Ranking", [*columns, "Against the winner"], [cells(r, "against_winner") for r in report["ranking"]]
        )


def slices(report: dict[str, Any]) -> Iterator[Table]:
    for kind, rows in report.get("slices", {}).items():
        free = bool(report.get("lookup"))
        columns = [kind.capitalize(), "Prompts", "Accept length", "Speedup", *["Lookup's"] * free, ""]
        table = Table(f"By {kind}", columns, [])
        for row in rows:
            lookup = [f"{row['lookup']['speedup']['value']:.2f}x"] if free else []
            figures = str(row["prompts"]), f"{row['accept_length']:.2f}", ratio(row["speedup"])
            table.rows.append([row["name"], *figures, *lookup, _slower(row)])
        yield table
    if rows := report.get("rounds_by_context"):
        cells = [[row["name"], str(row["rounds"]), f"{row['accept_length']:.2f}"] for row in rows]
        yield Table("By each round's context, the reply so far included", ["Context", "Rounds", "Accept length"], cells)


def _slower(row: dict[str, Any]) -> str:
    return "slower" if row["slower"] else "maybe slower" if row["maybe_slower"] else ""


def notes(report: dict[str, Any]) -> Iterator[str]:
    runtime, prompts, rows = report["runtime"], report["prompts"], report.get("conversations", report["prompts"])
    tested = f"{prompts} test prompts" if rows == prompts else f"{prompts} turns of {rows} test prompts"
    sampling = ", ".join(f"{key} {value:g}" for key, value in report["sampling"].items())
    sampling = sampling if report["sampling"]["temperature"] else "greedy"
    yield f"{tested}, {sampling}, prefill included, on {runtime['device']} in {runtime['precision']}."
    if report.get("draft_identity") and not report["trained_for"]:
        yield "The draft does not say what it was trained for, so that is not checked."
    if report["identical_outputs"] is not None:
        yield f"{report['identical_outputs']} of {report['prompts']} outputs equal plain decoding's."
    if differences := (report.get("losslessness") or {}).get("differences"):
        first, gap = differences[0], max(difference["logit_gap"] for difference in differences)
        yield (
            f"Prompt {first['prompt']} first differs at token {first['position']}, where the two logits are "
            f"{first['logit_gap']:.3g} apart. The largest such gap is {gap:.3g}."
        )
    if (loops := report.get("loops")) and loops["count"]:
        rest = loops["without"]
        without = f" Without them: accept length {rest['accept_length']:.2f}, {ratio(rest['speedup'])}." if rest else ""
        yield f"{loops['share']:.0%} of the replies loop, which flatters a draft.{without}"
    if len(report["test"]) > 1:
        yield "The winner was chosen on these same prompts, which flatters its speedup a little."


def warnings(report: dict[str, Any]) -> Iterator[str]:
    yield from report.get("warnings", ())
    for kind, rows in report.get("slices", {}).items():
        for word in ("slower", "maybe slower") if len(rows) > 1 else ():
            if names := [f"{row['name']} ({row['speedup']['value']:.2f}x)" for row in rows if _slower(row) == word]:
                yield f"{word.capitalize()} than plain decoding, by {kind}: {', '.join(names)}."
    if (lookup := report.get("lookup")) and lookup["against_winner"]["value"] > 1:
        yield f"Prompt lookup, which needs no training, ran at {ratio(lookup['against_winner'])} of this draft's speed."
