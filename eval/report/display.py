"""Shows a report in the terminal, and as report.html: one file with no script, in which all text is escaped."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from eval.report import advice, engine, words
from eval.report.tables import Table, describe_shape, print_tables, ratio
from eval.report.verdict import explain_verdict
from eval.report.view import Record, Report

_ALTERNATIVES = {
    "alone": "Without lookup, as engines serve it",
    "lookup": "Prompt lookup, untrained",
    "sibling": "The sibling, untrained",
    "incumbent": "The incumbent",
}


@dataclass
class Contents:
    """Holds the tables and sentences of a report, whichever parts it has."""

    tables: list[Table]
    notes: list[str]
    slices: list[Table] = field(default_factory=list)
    commands: list[tuple[str, str]] = field(default_factory=list)  # Each with its caption.
    ranked_drafts: int = 1
    next_steps: list[Table] = field(default_factory=list)


def contents_of(report: Report) -> Contents:
    if report.is_of_running_servers:
        return Contents(tables=list(engine.engine_tables(report)), notes=list(engine.prediction_notes(report)))
    contents = Contents(
        tables=[words.replay_table(report)] if report.is_replayed else list(words.loop_tables(report)),
        notes=list(words.own_notes(report)),
        slices=list(words.slice_tables(report)),
        ranked_drafts=len(report.get("ranking", ())),
        next_steps=list(advice.next_step_tables(report)),
    )
    if report.is_tuned:
        contents.tables += engine.engine_tables(report)
        contents.notes += engine.tuned_notes(report)
        contents.commands = engine.measured_commands(report)
        contents.ranked_drafts = len(engine.tuning_ranking(report))
    return contents


def print_report(record: Record, folder: Path) -> None:
    report = Report(record)
    contents = contents_of(report)
    lines = [*contents.notes, *map(str, words.shown_findings(report))]
    if contents.ranked_drafts > 1:
        name = report.get("names", {}).get(report["draft"])
        lines.append(f"Winner: {name}, in {report['draft']}" if name else f"Winner: {report['draft']}")
    lines += [f"{caption}: {command}" for caption, command in contents.commands]
    if report.get("advice"):
        lines.append(f"Next: {report['advice']}")
    lines += [f"Verdict: {explain_verdict(report)}", f"Report: {folder / 'report.html'}"]
    slices = (table for table in contents.slices if len(table.rows) > 1)
    print_tables([*contents.tables, *slices, *contents.next_steps], lines)


def render_page(record: Record) -> str:
    from eval.report.plots import plots  # Slow to import.

    report = Report(record)
    contents = contents_of(report)
    if report.is_of_running_servers:
        contents.tables.append(engine.per_prompt_table(report))
    if report.is_decoded:
        title = words.draft_name(report["draft"], report)
        heading = f"{title} for {report['target']['model']}"
    else:
        title = report.get("engine", "Replay")
        heading = f"{report.get('draft') or 'A draft'} in {report.get('engine', 'replay')}"
    return fill_page(
        "page.html",
        plots(report),
        report=report,
        title=title,
        heading=heading,
        verdict=explain_verdict(report),
        tiles=_tiles(report),
        findings=words.shown_findings(report),
        contents=contents,
        ratio=ratio,
    )


def fill_page(template: str, plots: Iterable[tuple[str, bytes]], **values: Any) -> str:
    """Render one of this folder's templates, with the plots as its `images`."""
    images = [(caption, base64.b64encode(svg).decode()) for caption, svg in plots]
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(template).render(images=images, **values)


def _tiles(report: Report) -> dict[str, str]:
    """Return the figures that head the page, by their caption."""
    where = "our loop at batch size 1"
    if "engine" in report:
        where = f"{report['engine']} at concurrency {report['verdict_for']['concurrency']}"
    tiles = {
        f"Speedup in {where}, with its 95% interval": ratio(report["speedup"]),
        f"Accept length at depth {describe_shape(report)}": f"{report['accept_length']:.2f}",
    }
    if report.get("predicted_accept_length"):
        tiles["Predicted"] = f"{report['predicted_accept_length']:.2f}"
    if report.is_tuned:
        own = report.own_headline
        tiles[f"In our loop at batch size 1, depth {own['depth']}"] = ratio(own["speedup"])
    tiles["With nothing cached"] = ratio(report.get("cold_speedup"))
    tiles["Decode only"] = ratio(report.get("decode_only_speedup"))
    tiles |= {caption: ratio(report[key]["speedup"]) for key, caption in _ALTERNATIVES.items() if report.get(key)}
    return {caption: figure for caption, figure in tiles.items() if figure}
