"""Defines a table of text, which the terminal, the page and the model card each show in their own way."""

from typing import Any, NamedTuple

from eval.stats import Estimate


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def ratio(estimate: dict[str, Any] | None) -> str:
    return "" if estimate is None else str(Estimate(**estimate))
