"""Reads rows from CSV and TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple, TextIO

from distill import log, require
from distill.data import values
from distill.data.files.lines import Lines, text_lines
from distill.data.values import BadRow, Rows, field_name

HEADER_LINES = 20
_TITLE_LINES = 3
_ONE_COLUMN = "\x1f"  # With one column, a comma in the text may come unquoted.


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(head: str, columns: Collection[str]) -> Header | None:
    """Find the line that names a column of prompts, passing over any titles above it."""
    csv.field_size_limit(values.MAX_CHARACTERS)
    lines = head.split("\n")
    found = []
    for start, delimiter in itertools.product(range(min(len(lines), HEADER_LINES)), ",\t;|"):
        with suppress(csv.Error):
            names = _names(lines[start], delimiter)
            above = _names(next(filter(str.strip, reversed(lines[:start])), ""), delimiter)
            # Under a line of its own shape, a cell that says "question" may well be data, or a note.
            continues = len(above) == len(names) and sum(map(bool, above)) > 1
            is_data = continues and any(re.fullmatch(r"[\d._]+", name) for name in names)
            if any(name in columns for name in names) and not is_data:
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


def read_table(file: TextIO, header: Header, *, name: str, columns: Collection[str]) -> Rows:
    """Read the rows below a header. `columns` are those that could hold a prompt."""
    names = header.names
    twice = [field for field in columns if names.count(field) > 1]
    require(not twice, f"{name}:{header.line}: two columns are called {', '.join(twice)}. Rename one.")
    lines = text_lines(file, name)
    *above, (_, title) = itertools.islice(lines, header.line)
    if skipped := [number for number, line in above if str(line).strip(f" \n{header.delimiter}")]:
        count = len(skipped)
        log.warning("Warning: %s:%d is taken as the header. Lines above it, not read: %d.", name, header.line, count)
    is_spaced = header.delimiter != "\t" and f"{header.delimiter} " in str(title)
    for number, cells, whole in _records(lines, header, is_spaced=is_spaced, name=name):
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


class _Parser:
    """Parses one record at a time, and can take its lines back. It scans each line a bounded number of times."""

    def __init__(self, lines: Lines, delimiter: str) -> None:
        self._lines = lines
        self._delimiter = delimiter
        self._again: deque[tuple[int, str | BadRow]] = deque()
        # For each way of reading spaces, the last line of the latest record that was tried.
        self._reached = {False: 0, True: 0}
        self.taken: list[tuple[int, str | BadRow]] = []  # The lines of the current record.

    def read(self, skips_spaces: bool) -> list[str] | None:
        """Parse the current record from its first line, or raise `csv.Error`. Return None at the end of the file."""
        self.keep(0)
        try:
            feed = self._feed(self._reached[skips_spaces])
            return next(csv.reader(feed, delimiter=self._delimiter, strict=True, skipinitialspace=skips_spaces), None)
        finally:
            if self.taken:
                self._reached[skips_spaces] = max(self._reached[skips_spaces], self.taken[-1][0])

    def keep(self, count: int) -> None:
        """Make the current record `count` lines long, by giving lines back or taking them again."""
        while len(self.taken) > count:
            self._again.appendleft(self.taken.pop())
        while len(self.taken) < count:
            self.taken.append(self._again.popleft())

    def _feed(self, reached: int) -> Iterator[str]:
        while item := (self._again.popleft() if self._again else next(self._lines, None)):
            self.taken.append(item)
            number, line = item
            # A discarded record has been through this line inside a quote, so this one would end as that one did.
            if isinstance(line, BadRow) or (len(self.taken) > 1 and number <= reached):
                raise csv.Error
            yield line


def _records(
    lines: Lines, header: Header, *, is_spaced: bool, name: str
) -> Iterator[tuple[int, list[str] | BadRow, bool]]:
    """Yield each record's line number, its cells, and whether its line ends. A stray quote costs only that line."""
    parser = _Parser(lines, header.delimiter)
    taken = parser.taken
    while True:
        try:
            cells = _cells(parser, header, is_spaced)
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
            parser.keep(1)
            number, line = taken[0]
            if isinstance(line, str) and header.delimiter == "\t":  # Many tools write TSV with no quoting at all.
                yield number, line.removesuffix("\n").split("\t"), line.endswith("\n")
            else:
                yield number, line if isinstance(line, BadRow) else BadRow("a quote is not closed"), True
        taken.clear()


def _cells(parser: _Parser, header: Header, is_spaced: bool) -> list[str] | None:
    """Parse the next record, and once more if a space before a quote has hidden that quote."""
    cells = parser.read(skips_spaces=is_spaced)
    may_hide = not is_spaced and header.delimiter not in ("\t", _ONE_COLUMN)
    if not (cells and may_hide and any(re.match(' +"', cell) for cell in cells)):
        return cells
    count = len(parser.taken)
    try:
        return parser.read(skips_spaces=True)
    except csv.Error:
        parser.keep(count)
        return cells


def _are_numbered_rows(lines: list[list[str]], header: Header) -> bool:
    """Return whether the lines of one record are whole rows whose ids count up."""
    whole = (cells for cells in lines if len(cells) >= len(header.names))
    ids = [int(cells[0]) for cells in whole if re.fullmatch("[0-9]{1,18}", cells[0])]
    return len(ids) == len(lines) and len(header.names) > 1 and ids == list(range(ids[0], ids[0] + len(ids)))
