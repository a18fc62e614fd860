"""Rows from a JSONL file or a hub data set."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distill.errors import UserError, first_line, require


class BadRow(Exception):
    """A row that cannot be used. Its message is the reason under which data.json counts it."""


@dataclass(frozen=True)
class Source:
    path: str
    name: str | None = None  # A hub data set's configuration.
    split: str = "train"


def read_rows(source: Source) -> Iterator[tuple[str, Any]]:
    """Each row with its place, for messages. A row that does not parse comes as a `BadRow`."""
    path = Path(source.path).expanduser()
    if path.is_file():
        return _jsonl(path)
    require(not path.is_dir(), f"{path} is a folder. Name a JSONL file in it.")
    names_a_file = path.suffix.lower() in (".jsonl", ".json", ".csv", ".txt", ".gz", ".parquet")
    is_hub_id = not names_a_file and source.path.count("/") <= 1 and source.path[:1].isalnum()
    require(is_hub_id, f"There is no file {path.absolute()}. Name a JSONL file or a hub data set.")
    return _hub(source)


def _jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = head.decode(encoding, errors="replace")
    require("\0" not in text, f"{path} is not UTF-8 text. Convert it to JSONL, with one JSON object per line.")
    require(not text.lstrip().startswith("["), f"{path} is a JSON array. Convert it to JSONL: `jq -c '.[]'`.")
    # Undecodable bytes become lone surrogates, which cost their own row and no other.
    with path.open(encoding=encoding, errors="surrogateescape" if encoding != "utf-16" else "replace") as lines:
        for number, line in enumerate(lines, 1):
            if line := line.strip().lstrip("\ufeff"):
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = BadRow("not valid JSON")
                yield f"{path}:{number}", row


def _hub(source: Source) -> Iterator[tuple[str, Any]]:
    import datasets  # Slow to import.

    try:
        rows = datasets.load_dataset(source.path, source.name, split=source.split)
    except Exception as error:  # The hub's failures share no narrower type.
        raise UserError(
            f"{source.path} is not a file, and did not load as a hub data set: {first_line(error)}\n"
            "Check the path, or the data set's name, configuration and split."
        ) from error
    for number, row in enumerate(rows, 1):
        yield f"{source.path} row {number}", row
