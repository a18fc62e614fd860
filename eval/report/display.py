"""Shows a report in the terminal, and as report.html: one file with no script, in which all text is escaped."""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from distill import printable, redacted
from eval.report import engine, served, words
from eval.verdict import explain_verdict


def render_page(report: dict[str, Any]) -> str:
    from eval.report.plots import plots  # Slow to import.

    if "per_prompt" in report:
        notes = list(engine.notes(report))
        return render(
            "engine.html", r=report, tables=engine.tables(report), notes=notes, verdict=explain_verdict(report)
        )
    if "replayed" in report:
        lines = [*words.notes(report), *(f"{levels}: {line}" for levels, line in _commands(report))]
        return render(
            "engine.html", r=report, tables=words.comparisons(report), notes=lines, verdict=explain_verdict(report)
        )
    images = [(title, base64.b64encode(svg).decode()) for title, svg in plots(report)]
    return render("page.html", r=report, verdict=explain_verdict(report), images=images, commands=_commands(report))


def _commands(report: dict[str, Any]) -> list[tuple[str, str]]:
    return list(served.commands(report)) if "loop" in report else []


def render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(template).render(words=words, **values)


def print_tables(tables: Iterable[words.Table], lines: Iterable[str]) -> None:
    """Print tables and then lines of text. Nothing is read as markup, and no figure is cut to fit."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 120
    for title, columns, rows in tables:
        headings = (rich.table.Column(Text(column), overflow="fold") for column in columns)
        style: dict[str, Any] = {"title_justify": "left", "box": box.SIMPLE_HEAD, "pad_edge": False}
        table = rich.table.Table(*headings, title=Text(title), **style)
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(table)
    console.print(printable(redacted("\n".join(lines))), soft_wrap=True)


def print_report(report: dict[str, Any], folder: Path) -> None:
    if "per_prompt" in report:
        tables = engine.tables(report)
        lines = list(engine.notes(report))
    else:
        tables = [*words.comparisons(report), *(table for table in words.slices(report) if len(table.rows) > 1)]
        lines = list(words.notes(report))
    lines += map(str, words.findings(report))
    if len(served.ranking(report) if "loop" in report else report.get("ranking", ())) > 1:
        name = report.get("names", {}).get(report["draft"])
        lines.append(f"Winner: {name}, in {report['draft']}" if name else f"Winner: {report['draft']}")
    lines += [f"{levels}: {command}" for levels, command in _commands(report)]
    print_tables(tables, [*lines, f"Verdict: {explain_verdict(report)}", f"Report: {folder / 'report.html'}"])
