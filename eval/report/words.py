"""Words what our own loop or a replay measured."""

from collections.abc import Iterator
from pathlib import Path

from distill import Finding
from eval.report.tables import Table, describe_sampling, describe_shape, ratio
from eval.report.view import Record, Report

_FIGURES = ["Draft", "Depth", "Accept length", "Speedup"]


def draft_name(path: str, report: Record) -> str:
    """Name a draft by its run's overrides, or else by the shortest end of its path that no other draft has."""
    if path in report.get("names", ()):
        return report["names"][path]
    parts = Path(path).parts
    others = {Path(row["draft"]).parts for row in report["test"]} - {parts}
    size = 2 if Path(path).name == "best" else 1
    while size < len(parts) and any(other[-size:] == parts[-size:] for other in others):
        size += 1
    return str(Path(*parts[-size:]))


def _own_loop_mark(report: Report) -> str:
    """Return the words that mark a figure as our own loop's, where the headline is an engine's."""
    return " in our own loop" if report.is_tuned else ""


def replay_table(report: Report) -> Table:
    rows = report["replayed"]
    titles = {"accept_length": "Accept length"}
    if "native_accept_length" in rows[0]:
        titles["native_accept_length"] = "That of the target's native head"
    cells = [[str(row["depth"]), *(f"{row[key]:.2f}" for key in titles)] for row in rows]
    return Table("Test prompts, replayed along the target's replies", ["Depth", *titles.values()], cells)


def loop_tables(report: Report) -> Iterator[Table]:
    """Yield the tables that compare drafts and depths in our own loop."""

    def cells(row: Record) -> dict[str, str]:
        against = ratio(row.get("against_winner"))
        return {
            "Draft": draft_name(row["draft"], report),
            "Depth": describe_shape(row),
            "Accept length": f"{row['accept_length']:.2f}",
            "Speedup": ratio(row["speedup"]),
            "Decode only": ratio(row.get("decode_only_speedup")),
            "By rounds and their cost": f"{row['steady']:.2f}x" if row.get("steady") else "",
            "Against the pair": against,
            "Against the winner": against,
        }

    where = "in Draftsmith's own loop at batch size 1"
    if report.get("selection"):
        columns = [*_FIGURES, "By rounds and their cost"]
        yield Table.from_cells(f"Selection prompts, {where}", columns, map(cells, report["selection"]))
    tested = list(map(cells, report["test"]))
    if not report.is_tuned:  # Or the rivals' figures are the engine's.
        tested += [cells(row) | {"Draft": role} for role, row in report.rivals.items()]
    paired = ", each chain together with lookup" if "with_lookup" in report else ""
    yield Table.from_cells(f"Test prompts, {where}{paired}", [*_FIGURES, "Decode only"], tested)
    if report.get("alone"):
        columns = [*_FIGURES, "Against the pair"]
        yield Table.from_cells("Without lookup, as engines serve it", columns, [cells(report["alone"])])
    if len(report.get("ranking", ())) > 1:
        yield Table.from_cells("Ranking", [*_FIGURES, "Against the winner"], map(cells, report["ranking"]))


def slice_tables(report: Report) -> Iterator[Table]:
    """Yield a table for each way in which the test prompts are split."""
    mark = _own_loop_mark(report)
    for kind, rows in report.get("slices", {}).items():
        has_lookup = all(row.get("lookup") for row in rows)
        columns = [kind.capitalize(), "Prompts", "Traffic", "Accept length", "Speedup"]
        if has_lookup:
            columns.append("Lookup's")
        table = Table(f"By {kind}{mark}", [*columns, ""], [])
        for row in rows:
            share = f"{row['share']:.0%}" if "share" in row else ""
            cells = [row["name"], str(row["prompts"]), share, f"{row['accept_length']:.2f}", ratio(row["speedup"])]
            if has_lookup:
                cells.append(f"{row['lookup']['speedup']['value']:.2f}x")
            table.rows.append([*cells, _slowness(row)])
        yield table
    if rows := report.get("rounds_by_context"):
        title = f"By each round's context{mark}, the reply so far included"
        lines = [[row["name"], str(row["rounds"]), f"{row['accept_length']:.2f}"] for row in rows]
        yield Table(title, ["Context", "Rounds", "Accept length"], lines)


def _slowness(row: Record) -> str:
    if row["slower"]:
        return "slower"
    return "maybe slower" if row["maybe_slower"] else ""


def prefix_note(report: Report) -> str:
    """Return the sentence to append if the headline's timings had shared prefixes warm, with the cold figure."""
    if not report.get("cold_speedup"):
        return ""
    shared = (
        f"Both sides had the prefixes that requests share cached, {report['prefix_share']:.0%} of the prompts' tokens."
    )
    return f" {shared} With nothing cached, the speedup is {ratio(report['cold_speedup'])}."


def conditions_note(report: Report) -> str:
    """Say what the draft was tested on."""
    tested = f"{report['prompts']} test prompts"
    if report.get("conversations", report["prompts"]) != report["prompts"]:
        tested += f" from {report['conversations']} conversations"
    device = report["runtime"]["device"]
    if not report.is_tuned:  # An engine has a precision of its own.
        device += f" in {report['runtime']['precision']}"
    return f"{tested}, {describe_sampling(report['sampling'])}, prefill included, on {device}.{prefix_note(report)}"


def own_notes(report: Report) -> Iterator[str]:
    """Yield what a reader of our own figures should know."""
    mark = _own_loop_mark(report)
    yield conditions_note(report)
    if report.get("target_path") == "general" and not report.is_tuned:
        yield "The target ran on the general path, whose plain step is slower than an engine's. That flatters a draft."
    if report.get("draft_identity") and not report["trained_for"]:
        yield "The draft does not say what it was trained for, so that is not checked."
    if report.get("alone") and not report["with_lookup"]["calibrated"]:
        yield "The draft carries no calibration for lookup, so the pair starts from default weights."
    if report["identical_outputs"] is not None:
        yield f"{report['identical_outputs']} of {report['prompts']} outputs equal plain decoding's{mark}."
    if differences := (report.get("losslessness") or {}).get("differences"):
        first = differences[0]
        largest = max(difference["logit_gap"] for difference in differences)
        gaps = f"the two logits are {first['logit_gap']:.3g} apart. The largest such gap is {largest:.3g}."
        yield f"Prompt {first['prompt']} first differs at token {first['position']}, where {gaps}"
    loops = report.get("loops")
    if loops and loops["count"]:
        rest = loops["without"]
        without = f" Without them: accept length {rest['accept_length']:.2f}, {ratio(rest['speedup'])}." if rest else ""
        yield f"{loops['share']:.0%} of the replies loop{mark}, which flatters a draft.{without}"
    if len(report.get("test", ())) > 1:
        yield "The winner was chosen on these same prompts, which flatters its speedup a little."


def shown_findings(report: Report) -> list[Finding]:
    """Return the report's findings, and after them the parts of the traffic or the alternatives that do better."""
    return report.findings + [Finding("slower", text) for text in _slower_parts(report)]


def _slower_parts(report: Report) -> Iterator[str]:
    mark = _own_loop_mark(report)
    for kind, rows in report.get("slices", {}).items():
        for word in ("slower", "maybe slower"):
            names = [f"{row['name']} ({row['speedup']['value']:.2f}x)" for row in rows if _slowness(row) == word]
            if names and len(rows) > 1:
                yield f"{word.capitalize()} than plain decoding{mark}, by {kind}: {', '.join(names)}."
    alone = report.get("alone")
    if alone and alone["speedup"]["value"] < 1:
        yield f"Without lookup, as engines serve it, the draft is slower than none: {ratio(alone['speedup'])}."
    lookup = report.get("lookup")
    if lookup and lookup["against_winner"]["value"] > 1:
        yield f"Prompt lookup, which needs no training, ran at {ratio(lookup['against_winner'])} of this draft's speed."
