"""Defines a table of text and the phrases that all kinds of report share, and prints tables in the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from distill import printable, redacted
from eval.stats import Estimate


class Table(NamedTuple):
    """Holds text that the terminal, the page and the model card each lay out in their own way."""

    title: str
    columns: list[str]
    rows: list[list[str]]

    @classmethod
    def from_cells(cls, title: str, columns: Sequence[str], rows: Iterable[Mapping[str, str]]) -> "Table":
        """Build a table from rows that hold their cells by the column's name. Other cells are left out."""
        return cls(title, list(columns), [[row[column] for column in columns] for row in rows])


def ratio(estimate: dict[str, Any] | None) -> str:
    return "" if estimate is None else str(Estimate(**estimate))


def describe_sampling(sampling: Mapping[str, float]) -> str:
    if not sampling["temperature"]:
        return "greedy"
    return ", ".join(f"{key} {value:g}" for key, value in sampling.items())


def describe_shape(row: Mapping[str, Any]) -> str:
    """Put the depth of our loop's proposal into words, with its nodes if it is a tree."""
    return f"{row['depth']}, tree of {row['nodes']}" if row.get("nodes") else str(row["depth"])


def describe_speculation(row: Mapping[str, Any]) -> str:
    """Put a setting of an engine into words."""
    if not row["depth"]:
        return "no draft"
    settings = row["speculation"]
    parts = {
        f"depth {row['depth']}": True,
        f"cut at {settings['min_confidence']:g}": settings["min_confidence"],
        f"lookup from {settings['lookup']} tokens": settings["lookup"],
        f"draft in {settings['dtype']}": settings["dtype"],
        "sampled drafts": settings["samples"],
        "block verification": settings["verifies_blocks"],
    }
    return ", ".join(words for words, used in parts.items() if used)


def print_tables(tables: Iterable[Table], lines: Iterable[str]) -> None:
    """Print tables and then lines of text. Nothing is read as markup, and no figure is cut to fit."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    for title, columns, rows in tables:
        headings = (rich.table.Column(Text(column), overflow="fold") for column in columns)
        table = rich.table.Table(
            *headings, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
        )
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(table)
    console.print(printable(redacted("\n".join(lines))), soft_wrap=True)
