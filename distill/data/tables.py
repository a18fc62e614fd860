"""Reads rows from CSV and TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple, TextIO

from distill import log, require
from distill.data import rows
from distill.data.json_rows import bounded_lines
from distill.data.rows import BadRow, Rows, field_name

HEADER_LINES = 20
_ONE_COLUMN = "\x1f"  # With one column, a comma in the text may come unquoted.


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(head: str, prompt_fields: Collection[str]) -> Header | None:
    """Find the line that names a column of prompts, passing over any titles above it."""
    csv.field_size_limit(rows.MAX_CHARACTERS)
    lines, found = head.split("\n"), []
    for start, delimiter in itertools.product(range(min(len(lines), HEADER_LINES)), ",\t;|"):
        with suppress(csv.Error):
            names = _names(lines[start], delimiter)
            above = _names(next(filter(str.strip, reversed(lines[:start])), ""), delimiter)
            # Under a line of its own shape, a cell that says "question" may well be data, or a note.
            continues = len(above) == len(names) and sum(map(bool, above)) > 1
            is_data = continues and any(re.fullmatch(r"[\d._]+", name) for name in names)
            if any(name in prompt_fields for name in names) and not is_data:
                below = next(filter(any, csv.reader(lines[start + 1 :], delimiter=delimiter)), names)
                is_note = continues and any(name.count("_") > 2 for name in names)
                # Prefer a line as wide as the row below it, then a single name, then several names.
                rank = len(below) == len(names) > 1, len(names) == 1, sum(map(bool, names)) > 1, not is_note, -start
                found.append((rank, Header(start + 1, delimiter if len(names) > 1 else _ONE_COLUMN, names)))
    return max(found, key=lambda item: item[0])[1] if found else None


def _names(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [field_name(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
    return []


def read_table(file: TextIO, header: Header, name: str, prompt_fields: Collection[str]) -> Rows:
    names = header.names
    twice = [field for field in prompt_fields if names.count(field) > 1]
    require(not twice, f"{name}:{header.line}: two columns are called {', '.join(twice)}. Rename one.")
    if header.line > 1:
        log.info("%s: line %d is taken as the header.", name, header.line)
    for number, cells, whole in _records(itertools.islice(bounded_lines(file), header.line, None), header.delimiter):
        if isinstance(cells, BadRow):
            yield number, cells
        elif cells == ["```"]:  # The end of a table copied from a chat.
            continue
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield number, BadRow("more cells than the header has; quote text that holds the separator")
        elif len(cells) < len(names) and not whole:
            yield number, BadRow("the file is cut off")
        elif any(cell.strip() for cell in cells) and list(map(field_name, cells)) != names:
            yield number, {field: cell for field, cell in zip(names, cells, strict=False) if cell.strip()}


def _records(
    lines: Iterator[tuple[int, str | BadRow]], delimiter: str
) -> Iterator[tuple[int, list[str] | BadRow, bool]]:
    """Yield each record's line number, its cells, and whether its line ends. A stray quote costs only that line."""
    again: deque[tuple[int, str | BadRow]] = deque()
    taken: list[tuple[int, str | BadRow]] = []

    def feed() -> Iterator[str]:
        while item := (again.popleft() if again else next(lines, None)):
            taken.append(item)
            if isinstance(item[1], BadRow):
                raise csv.Error
            yield item[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, strict=True):
                yield taken[0][0], cells, str(taken[-1][1]).endswith("\n")
                taken.clear()
            return
        except csv.Error:
            (number, line), *later = taken
            again.extendleft(reversed(later))
            taken.clear()
            if isinstance(line, str) and delimiter == "\t":  # Many tools write TSV with no quoting at all.
                yield number, line.removesuffix("\n").split("\t"), line.endswith("\n")
            else:
                yield number, line if isinstance(line, BadRow) else BadRow("a quote is not closed"), True
