"""report.html: one file with no script, in which everything from the report is escaped."""

import base64
from typing import Any

import jinja2

from eval.report import words
from eval.verdict import explained


def render_page(report: dict[str, Any]) -> str:
    from eval.report.plots import plots  # Slow to import.

    images = [(title, base64.b64encode(svg).decode()) for title, svg in plots(report)]
    return render("page.html", r=report, verdict=explained(report), images=images)


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(template).render(words=words, **values)
