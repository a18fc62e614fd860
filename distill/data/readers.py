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
from distill.data.fields import prompt_fields
from distill.data.json_rows import read_json_rows
from distill.data.lines import MARK_BAD_BYTES, text_lines
from distill.data.listing import ARROW, JSON, SUFFIXES, TABLES, Listing, list_files, suffix_of
from distill.data.rows import MAX_CHARACTERS, BadRow, Rows, without_nulls
from distill.data.tables import HEADER_LINES, find_header, is_tab_table, read_table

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
    if (listing := _listing(source)) is None:
        return ((f"{source.path} row {number}", row) for number, row in _hub(source))
    _announce(listing)
    fields = prompt_fields(source.fields)
    return ((f"{path}:{number}", row) for path in listing.files for number, row in _file(path, fields))


def files_of(source: Source) -> list[Path] | None:
    """List the data files of a source, or return None if it is a hub data set."""
    listing = _listing(source)
    return None if listing is None else listing.files


def _listing(source: Source) -> Listing | None:
    path = Path(source.path).expanduser()
    if path.is_file():
        return Listing([path], [])
    if not path.is_dir() and not re.search(r"[*?[]", source.path):
        is_hub_id = suffix_of(path) not in SUFFIXES and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path)
        require(is_hub_id, f"There is no file {path.absolute()}. Name a file, a folder, a glob or a hub data set.")
        return None
    listing = list_files(path, source.split)
    require(listing.files, f"{path.absolute()} holds no data files. They can be {_KINDS}, also in gzip.")
    return listing


def _announce(listing: Listing) -> None:
    if len(listing.files) > 1:
        log.info("Reading %d files: %s", len(listing.files), _some(listing.files))
    if listing.passed_over:
        fix = "Name them in a list to read them."
        log.warning("Passed over, as of another split or kind: %s. %s", _some(listing.passed_over), fix)


def _some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:8])) + ", ..." * (len(paths) > 8)


def _file(path: Path, fields: Collection[str]) -> Rows:
    number = 0
    try:
        for number, row in _by_kind(path, fields):
            yield number, row
    except EOFError:
        yield number + 1, BadRow("the file is cut off")
    except (OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # The system's own, such as a missing permission.
            raise
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy or download it again.") from None


def _decompressed(path: Path) -> Any:
    """Open a file as bytes. Its content decides the compression, since a download may keep or drop the suffix."""
    return _OPENERS.get(filetype.guess_extension(path), open)(path, "rb")


def _by_kind(path: Path, fields: Collection[str]) -> Rows:
    start = b""
    suffix = suffix_of(path)
    with _decompressed(path) as binary, suppress(EOFError):  # A cut comes again below, after the rows that are whole.
        while len(start) < _HEAD and (more := binary.read1(_HEAD)):
            start += more
    if start.startswith(b"PAR1") or suffix in ARROW:
        yield from _arrow(path)
        return
    head, encoding = webencodings.decode(start, "utf-8", MARK_BAD_BYTES)
    head = re.sub("\r\n?", "\n", head)
    require(not start.startswith(b"PK\3\4"), f"{path} is a workbook or a zip file. Save it as CSV, or unpack it.")
    # A crash leaves one run of NULs, which costs its row. A binary file has many, and so has UTF-16 without its mark.
    require(len(re.findall("\0+", head[:1024])) < 5, f"{path} is not UTF-8 text. Save it as {_KINDS}, in UTF-8.")
    if not head.strip() and len(start) < _HEAD:
        return
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', head)
    header = None if suffix in JSON or looks_like_json else find_header(head, fields)
    with _decompressed(path) as binary, io.TextIOWrapper(binary, encoding.name, MARK_BAD_BYTES) as file:
        if suffix in JSON or looks_like_json:
            yield from read_json_rows(file, head, str(path), fields)
        elif header and (suffix != ".txt" or is_tab_table(head, header)):
            yield from read_table(file, header, str(path), fields)
        elif suffix == ".txt":
            lines = ((n, line if isinstance(line, BadRow) else line.strip()) for n, line in text_lines(file, str(path)))
            yield from ((number, line) for number, line in lines if line)
        else:
            require(suffix in TABLES, f"{path} is not {_KINDS}. If it holds a prompt a line, name it .txt.")
            fault = f"None of the first {HEADER_LINES} lines of {path} is a header with a column of prompts"
            fix = "Call that column prompt, or set data.fields.prompt=<its name> (eval.fields.prompt for eval.path)."
            raise UserError(f"{fault}; it begins {head.lstrip().splitlines()[0][:80]!r}. {fix}")


def _arrow(path: Path) -> Rows:
    import pyarrow.parquet  # Slow to import.

    try:
        with _decompressed(path) as file:
            streamed = suffix_of(path) == ".arrow"
            batches = pyarrow.ipc.open_stream(file) if streamed else _batches(pyarrow.parquet.ParquetFile(file))
            yield from _numbered(row for batch in batches for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or not Parquet ({first_line(error)}). Copy or write it again.") from None


def _batches(parquet: Any) -> Iterator[Any]:
    """Read a Parquet file in batches of bounded size. Equal rows are stored once, so one may fill its whole group."""
    for group in range(parquet.num_row_groups):
        largest_row = min(MAX_CHARACTERS, parquet.metadata.row_group(group).total_byte_size + 1)
        yield from parquet.iter_batches(min(256, _PARQUET_BATCH_BYTES // largest_row), [group])


def _hub(source: Source) -> Rows:
    import datasets  # Slow to import.

    try:
        streaming = source.max_rows is not None
        yield from _numbered(datasets.load_dataset(source.path, source.name, split=source.split, streaming=streaming))
    except Exception as error:  # The hub's failures share no narrower type.
        raise UserError(
            f"{source.path} is not a file, and did not load as a hub data set: {first_line(error)}\n"
            "Check the path, or the data set's name, configuration and split."
        ) from error


def _numbered(rows: Iterable[Any]) -> Rows:
    return enumerate(map(without_nulls, rows), 1)
