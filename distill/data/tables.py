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
from distill.data.lines import Lines, text_lines
from distill.data.rows import BadRow, Rows, field_name

HEADER_LINES = 20
_TITLE_LINES = 3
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


def is_tab_table(head: str, header: Header) -> bool:
    """Return whether plain text is a table, rather than prompts among which a line happens to look like a header."""
    lines = head.split("\n")
    above, below = (list(filter(str.strip, part)) for part in (lines[: header.line - 1], lines[header.line :]))
    is_continued = header.delimiter == "\t" and bool(below) and "\t" in below[0]
    return is_continued and len(above) <= _TITLE_LINES


def _names(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [field_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    return []


def read_table(file: TextIO, header: Header, name: str, prompt_fields: Collection[str]) -> Rows:
    names = header.names
    twice = [field for field in prompt_fields if names.count(field) > 1]
    require(not twice, f"{name}:{header.line}: two columns are called {', '.join(twice)}. Rename one.")
    *above, (_, title) = itertools.islice(lines := text_lines(file, name), header.line)
    if skipped := [number for number, line in above if str(line).strip(f" \n{header.delimiter}")]:
        count = len(skipped)
        log.warning("Warning: %s:%d is taken as the header. Lines above it, not read: %d.", name, header.line, count)
    is_spaced = header.delimiter != "\t" and f"{header.delimiter} " in str(title)
    for number, cells, whole in _records(lines, header, is_spaced, name):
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
    lines: Lines, header: Header, is_spaced: bool, name: str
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

    def read(skips_spaces: bool) -> list[str] | None:
        again.extendleft(reversed(taken))
        taken.clear()
        return next(csv.reader(feed(), delimiter=header.delimiter, strict=True, skipinitialspace=skips_spaces), None)

    while True:
        try:
            cells = read(is_spaced)
            if cells and header.delimiter not in ("\t", _ONE_COLUMN) and any(re.match(' +"', cell) for cell in cells):
                try:
                    cells = read(skips_spaces=True)  # A space before a quote hides the quote.
                except csv.Error:
                    cells = read(is_spaced)
            if cells is None:
                return
            split = [str(line).split(header.delimiter) for _, line in taken if str(line).strip()]
            if len(split) > 1 and _are_numbered_rows(split, header):
                log.warning("Warning: %s:%d has a stray quote. The lines after it are read as rows.", name, taken[0][0])
                raise csv.Error
            if len(split) > 1 and header.delimiter == "\t" and all(len(row) == len(header.names) for row in split):
                doubt = "are read as one row. If they are several, remove the stray quote"
                log.warning("Warning: %s:%d: this line and the next %d %s.", name, taken[0][0], len(taken) - 1, doubt)
            yield taken[0][0], cells, str(taken[-1][1]).endswith("\n")
        except csv.Error:
            (number, line), *later = taken
            again.extendleft(reversed(later))
            if isinstance(line, str) and header.delimiter == "\t":  # Many tools write TSV with no quoting at all.
                yield number, line.removesuffix("\n").split("\t"), line.endswith("\n")
            else:
                yield number, line if isinstance(line, BadRow) else BadRow("a quote is not closed"), True
        taken.clear()


def _are_numbered_rows(lines: list[list[str]], header: Header) -> bool:
    """Return whether the lines of one record are whole rows whose ids count up."""
    whole = (cells for cells in lines if len(cells) >= len(header.names))
    ids = [int(cells[0]) for cells in whole if re.fullmatch("[0-9]{1,18}", cells[0])]
    return len(ids) == len(lines) and len(header.names) > 1 and ids == list(range(ids[0], ids[0] + len(ids)))
