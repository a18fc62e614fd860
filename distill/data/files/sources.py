"""Reads rows from a source, which is a file of any kind, a folder, a glob or a hub data set."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filetype
import webencodings

from distill import UserError, first_line, log, require
from distill.data.files.json_rows import read_json_rows
from distill.data.files.lines import MARK_BAD_BYTES, read_prompt_lines
from distill.data.files.listing import ARROW, JSON, SUFFIXES, TABLES, Listing, data_suffix, list_files
from distill.data.files.tables import HEADER_LINES, find_header, is_tab_table, read_table
from distill.data.rows.fields import prompt_columns
from distill.data.values import MAX_CHARACTERS, BadRow, Rows, drop_nulls

_KINDS = "JSONL, JSON, CSV, TSV, Parquet or plain text (.txt)"
_HEAD = 1 << 18
_OPENERS: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_PARQUET_BATCH_BYTES = 1 << 26


@dataclass(frozen=True)
class Source:
    path: str
    name: str | None = None  # A hub data set's configuration.
    split: str = "train"
    fields: dict[str, str] = field(default_factory=dict)  # From our names to the data's.
    max_rows: int | None = None  # A hub data set is then streamed.
    weight: float | None = None
    label: str | None = None  # Its slice in the report.


def read_rows(source: Source) -> Iterator[tuple[str, Any]]:
    """Iterate over a source's rows, each with its place for error messages. One that does not parse is a `BadRow`."""
    listing = _list_source(source)
    if listing is None:
        return ((f"{source.path} row {number}", row) for number, row in _read_hub(source))
    _announce(listing)
    columns = prompt_columns(source.fields)
    return ((f"{path}:{number}", row) for path in listing.files for number, row in _read_file(path, columns))


def source_files(source: Source) -> list[Path] | None:
    """List the data files of a source, or return None if it is a hub data set."""
    listing = _list_source(source)
    return None if listing is None else listing.files


def _list_source(source: Source) -> Listing | None:
    path = Path(source.path).expanduser()
    if path.is_file():
        return Listing([path], [])
    if not path.is_dir() and not re.search(r"[*?[]", source.path):
        is_hub_id = data_suffix(path) not in SUFFIXES and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path)
        require(is_hub_id, f"There is no file {path.absolute()}. Name a file, a folder, a glob or a hub data set.")
        return None
    listing = list_files(path, source.split)
    require(listing.files, f"{path.absolute()} holds no data files. They can be {_KINDS}, also in gzip.")
    return listing


def _announce(listing: Listing) -> None:
    if len(listing.files) > 1:
        log.info("Reading %d files: %s", len(listing.files), _first_names(listing.files))
    if listing.passed_over:
        fix = "Name them in a list to read them."
        log.warning("Passed over, as of another split or kind: %s. %s", _first_names(listing.passed_over), fix)


def _first_names(paths: list[Path]) -> str:
    names = ", ".join(map(str, paths[:8]))
    return f"{names}, ..." if len(paths) > 8 else names


def _read_file(path: Path, columns: Collection[str]) -> Rows:
    number = 0
    try:
        for number, row in _read_content(path, columns):
            yield number, row
    except EOFError:
        yield number + 1, BadRow("the file is cut off")
    except (OSError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:  # The system's own, such as a missing permission.
            raise
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy or download it again.") from None


def _open_bytes(path: Path) -> Any:
    """Open a file as bytes. Its content decides the compression, since a download may keep or drop the suffix."""
    return _OPENERS.get(filetype.guess_extension(path), open)(path, "rb")


def _read_start(path: Path) -> bytes:
    start = b""
    with _open_bytes(path) as binary, suppress(EOFError):  # A cut is raised again later, after the rows that are whole.
        while len(start) < _HEAD and (more := binary.read1(_HEAD)):
            start += more
    return start


def _read_content(path: Path, columns: Collection[str]) -> Rows:
    """Read a file with the reader for its kind, which its first bytes and its suffix tell."""
    start = _read_start(path)
    suffix = data_suffix(path)
    if start.startswith(b"PAR1") or suffix in ARROW:
        yield from _read_arrow(path)
        return
    head, encoding = webencodings.decode(start, "utf-8", MARK_BAD_BYTES)
    head = re.sub("\r\n?", "\n", head)
    require(not start.startswith(b"PK\3\4"), f"{path} is a workbook or a zip file. Save it as CSV, or unpack it.")
    # A crash leaves one run of NULs, which costs its row. A binary file has many, and so has UTF-16 without its mark.
    require(len(re.findall("\0+", head[:1024])) < 5, f"{path} is not UTF-8 text. Save it as {_KINDS}, in UTF-8.")
    if not head.strip() and len(start) < _HEAD:
        return
    is_json = suffix in JSON or re.match(r'\s*(\[\s*)?\{\s*"', head)
    header = None if is_json else find_header(head, columns)
    with _open_bytes(path) as binary, io.TextIOWrapper(binary, encoding.name, MARK_BAD_BYTES) as file:
        if is_json:
            yield from read_json_rows(file, head, name=str(path), columns=columns)
        elif header and (suffix != ".txt" or is_tab_table(head, header)):
            yield from read_table(file, header, name=str(path), columns=columns)
        elif suffix == ".txt":
            yield from read_prompt_lines(file, str(path))
        else:
            require(suffix in TABLES, f"{path} is not {_KINDS}. If it holds a prompt a line, name it .txt.")
            fault = f"None of the first {HEADER_LINES} lines of {path} is a header with a column of prompts"
            fix = "Call that column prompt, or set data.fields.prompt=<its name> (eval.fields.prompt for eval.path)."
            raise UserError(f"{fault}; it begins {head.lstrip().splitlines()[0][:80]!r}. {fix}")


def _read_arrow(path: Path) -> Rows:
    import pyarrow.parquet  # Slow to import.

    try:
        with _open_bytes(path) as file:
            streamed = data_suffix(path) == ".arrow"
            batches = pyarrow.ipc.open_stream(file) if streamed else _parquet_batches(pyarrow.parquet.ParquetFile(file))
            yield from _number_rows(row for batch in batches for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or not Parquet ({first_line(error)}). Copy or write it again.") from None


def _parquet_batches(parquet: Any) -> Iterator[Any]:
    """Read a Parquet file in batches of bounded size. Equal rows are stored once, so one may fill its whole group."""
    for group in range(parquet.num_row_groups):
        largest_row = min(MAX_CHARACTERS, parquet.metadata.row_group(group).total_byte_size + 1)
        yield from parquet.iter_batches(min(256, _PARQUET_BATCH_BYTES // largest_row), [group])


def _read_hub(source: Source) -> Rows:
    import datasets  # Slow to import.

    try:
        streaming = source.max_rows is not None
        yield from _number_rows(
            datasets.load_dataset(source.path, source.name, split=source.split, streaming=streaming)
        )
    except Exception as error:  # The hub's failures share no narrower type.
        raise UserError(
            f"{source.path} is not a file, and did not load as a hub data set: {first_line(error)}\n"
            "Check the path, or the data set's name, configuration and split."
        ) from error


def _number_rows(rows: Iterable[Any]) -> Rows:
    return enumerate(map(drop_nulls, rows), 1)
