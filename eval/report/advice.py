"""Words what would help a draft next: why its rounds end, and what more prompts would bring."""

from collections.abc import Iterator

from eval.report.tables import Table
from eval.report.view import Record, Report

_MEANINGS = {
    "vocabulary": "is outside the draft's vocabulary",
    "near_tie": "nearly ties with the draft's",
    "copy": "is copied from the context",
    "digits": "has digits",
    "code": "is code",
    "reasoning": "is reasoning",
    "other": "is any other",
}


def next_step_tables(report: Report) -> Iterator[Table]:
    if misses := report.get("misses"):
        title = f"Why rounds end. If only near ties did, the accept length would be {report['ceiling']:.2f}"
        columns = ["The target's token", "Share", "Accept length if mended", "Commonest: the draft's, the target's"]
        yield Table(title, columns, list(map(_miss_cells, misses)))
    if outlook := report.get("outlook"):
        yield Table(
            "Outlook, which is a forecast", ["Prompts", "Accept length", "Minutes"], list(map(_forecast, outlook))
        )


def _miss_cells(row: Record) -> list[str]:
    example = "".join(f"{each['draft']!r}, {each['target']!r}" for each in row["examples"][:1])
    return [_MEANINGS[row["kind"]], f"{row['share']:.0%}", f"{row['accept_length']:.2f}", example]


def _forecast(row: Record) -> list[str]:
    length = "{value:.2f} ({low:.2f} to {high:.2f})".format_map(row["accept_length"])
    return [f"{row['scale']}x", length, f"{row['minutes']:.0f}"]
