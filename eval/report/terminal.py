"""The report in the terminal."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from distill.text import printable
from eval.report import words
from eval.verdict import explained


def print_tables(tables: Iterable[words.Table], lines: Iterable[str]) -> None:
    """Nothing is read as markup, and no figure is cut to fit."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 120
    for title, columns, rows in tables:
        headings = (rich.table.Column(Text(column), overflow="fold") for column in columns)
        table = rich.table.Table(
            *headings, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
        )
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(table)
    console.print(printable("\n".join(lines)), soft_wrap=True)


def print_report(report: dict[str, Any], folder: Path) -> None:
    tables = [*words.races(report), *(table for table in words.slices(report) if len(table.rows) > 1)]
    lines = [*words.notes(report), *(f"Warning: {warning}" for warning in words.warnings(report))]
    if len(report.get("ranking", ())) > 1:
        lines.append(f"Winner: {report['draft']}")
    print_tables(tables, [*lines, f"Verdict: {explained(report)}", f"Report: {folder / 'report.html'}"])
