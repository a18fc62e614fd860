"""Reads rows from a source, which is a file of any kind, a folder, a glob or a hub data set."""

import bz2
import glob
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
from distill.data.rows import MAX_CHARACTERS, BadRow, Rows, without_nulls
from distill.data.tables import HEADER_LINES, find_header, is_tab_table, read_table

_JSON, _TABLES, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
_SUFFIXES = (*_JSON, *_TABLES, *_ARROW, ".txt")
_KINDS = "JSONL, JSON, CSV, TSV, Parquet or plain text (.txt)"
_NOT_DATA = re.compile(
    r"(?i)[._].*|(readme|licen[sc]e|notice)(\b.*\.(txt|md)|\..*|-[^.]*)?|dataset_(infos?|dict)\.json|state\.json"
)
_SPLITS = {"train", "validation", "valid", "val", "dev", "eval", "test"}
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
    if (paths := files_of(source)) is None:
        return ((f"{source.path} row {number}", row) for number, row in _hub(source))
    _announce(Path(source.path).expanduser(), paths)
    fields = prompt_fields(source.fields)
    return ((f"{path}:{number}", row) for path in paths for number, row in _file(path, fields))


def files_of(source: Source) -> list[Path] | None:
    """List the data files of a source, or return None if it is a hub data set."""
    path = Path(source.path).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        paths = _of_split(_data_files(path), path, source.split)
    elif re.search(r"[*?[]", source.path):
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207  The pattern may be absolute.
        paths = list(dict.fromkeys(file for match in matches for file in _data_files(match)))
    else:
        is_hub_id = _suffix(path) not in _SUFFIXES and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path)
        require(is_hub_id, f"There is no file {path.absolute()}. Name a file, a folder, a glob or a hub data set.")
        return None
    require(paths, f"{path.absolute()} holds no data files. They can be {_KINDS}, also in gzip.")
    return paths


def _announce(root: Path, paths: list[Path]) -> None:
    if len(paths) > 1:
        log.info("Reading %d files: %s", len(paths), _some(paths))
    if left := sorted(set(_files_in(root)) - set(paths)):
        fix = "Name them in a glob or a list to read them."
        log.warning("Passed over, as of another split or kind: %s. %s", _some(left), fix)


def _some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:8])) + ", ..." * (len(paths) > 8)


def _of_split(paths: list[Path], root: Path, split: str) -> list[Path]:
    """Keep only the files of `split` if a folder holds several splits, as a copy of a hub data set does."""
    words = {path: set(re.split(r"[^a-z]+", str(path.relative_to(root)).lower())) for path in paths}
    splits = sorted(_SPLITS & set().union(*words.values()))
    if len(splits) < 2:
        return paths
    unmarked = {path for path in paths if split.lower() == "train" and words[path].isdisjoint(splits)}
    chosen = [path for path in paths if split.lower() in words[path] or path in unmarked]
    require(chosen, f"{root} holds the splits {', '.join(splits)}. Choose one with data.split or eval.split.")
    return chosen


def _data_files(root: Path) -> list[Path]:
    if root.is_file():
        return [] if _NOT_DATA.fullmatch(root.name) else [root]
    return [path for path in _files_in(root) if _suffix(path) in _SUFFIXES]


def _files_in(root: Path) -> list[Path]:
    found = (path for path in sorted(root.rglob("*")) if path.is_file())
    return [path for path in found if not any(map(_NOT_DATA.fullmatch, path.relative_to(root).parts))]


def _suffix(path: Path) -> str:
    """Return a file's suffix, ignoring any that log rotation and gzip have added."""
    return Path(re.sub(r"([.-][0-9][0-9_-]*)?(\.gz)?$", "", path.name.lower())).suffix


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
    start, suffix = b"", _suffix(path)
    with _decompressed(path) as binary, suppress(EOFError):  # A cut comes again below, after the rows that are whole.
        while len(start) < _HEAD and (more := binary.read1(_HEAD)):
            start += more
    if start.startswith(b"PAR1") or suffix in _ARROW:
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
    header = None if suffix in _JSON or looks_like_json else find_header(head, fields)
    with _decompressed(path) as binary, io.TextIOWrapper(binary, encoding.name, MARK_BAD_BYTES) as file:
        if suffix in _JSON or looks_like_json:
            yield from read_json_rows(file, head, str(path), fields)
        elif header and (suffix != ".txt" or is_tab_table(head, header)):
            yield from read_table(file, header, str(path), fields)
        elif suffix == ".txt":
            lines = ((n, line if isinstance(line, BadRow) else line.strip()) for n, line in text_lines(file, str(path)))
            yield from ((number, line) for number, line in lines if line)
        else:
            require(suffix in _TABLES, f"{path} is not {_KINDS}. If it holds a prompt a line, name it .txt.")
            fault = f"None of the first {HEADER_LINES} lines of {path} is a header with a column of prompts"
            fix = "Call that column prompt, or set data.fields.prompt=<its name> (eval.fields.prompt for eval.path)."
            raise UserError(f"{fault}; it begins {head.lstrip().splitlines()[0][:80]!r}. {fix}")


def _arrow(path: Path) -> Rows:
    import pyarrow.parquet  # Slow to import.

    try:
        with _decompressed(path) as file:
            streamed = _suffix(path) == ".arrow"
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
