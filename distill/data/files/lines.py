"""Reads a text file's lines, each of bounded length. A line that is damaged costs only its own row."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from distill import UserError, log
from distill.data import values
from distill.data.values import BadRow, too_large

Lines = Iterator[tuple[int, str | BadRow]]

_ENDLESS = 4  # A line of this many times the limit is not read to its end.

# Bytes that do not decode become lone surrogates. Unlike `surrogateescape` alone, this also works in UTF-16.
MARK_BAD_BYTES = "draftsmith.mark"


def _mark(error: Any) -> tuple[str | bytes, int]:
    return codecs.lookup_error("surrogateescape")(error) if error.encoding == "utf-8" else ("\ud800", error.end)


codecs.register_error(MARK_BAD_BYTES, _mark)


def bounded_lines(file: TextIO, name: str) -> Lines:
    """Yield numbered lines, which only CR and LF end. One over the limit is a `BadRow`, and is never held whole."""
    for number, line in enumerate(iter(lambda: file.readline(values.MAX_CHARACTERS + 1), ""), 1):
        if len(line) <= values.MAX_CHARACTERS or line.endswith("\n"):
            # Joined files keep their byte-order marks.
            yield number, BadRow("it holds a NUL character") if "\0" in line else line.lstrip("\ufeff")
            continue
        yield number, too_large()
        rest = (file.readline(values.MAX_CHARACTERS) for _ in range(_ENDLESS - 1))
        if not any(part.endswith("\n") or not part for part in rest):
            raise UserError(f"{name}:{number}: this line is many times {too_large()}. {too_large().fix}")


def text_lines(file: TextIO, name: str) -> Lines:
    """Yield the lines of a table or of plain text, which Excel and Notepad may save as Windows-1252."""
    is_warned = False
    for number, line in bounded_lines(file, name):
        # Longer runs of such bytes are another alphabet's, and stay marked.
        if isinstance(line, str) and not line.isascii() and not re.search("[\udc80-\udcff]{4}", line):
            with suppress(UnicodeError):
                line = line.encode("ascii", "surrogateescape").decode("cp1252")
                if not is_warned:
                    log.warning("Warning: %s:%d is not UTF-8, so such lines are read as Windows-1252.", name, number)
                is_warned = True
        yield number, line


def read_prompt_lines(file: TextIO, name: str) -> Lines:
    """Yield the prompts of plain text, which has one on each line that is not blank."""
    for number, line in text_lines(file, name):
        if isinstance(line, BadRow):
            yield number, line
        elif line.strip():
            yield number, line.strip()
