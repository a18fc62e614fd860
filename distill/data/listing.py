"""Lists the data files in a folder or a glob, and chooses those of one split."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from distill import require
from distill.data.outputs import Outputs

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
ARROW = (".parquet", ".arrow")
SUFFIXES = (*JSON, *TABLES, *ARROW, ".txt")
EVERY_SPLIT = "*"

_NOT_DATA = re.compile(
    r"(?i)[._].*|(readme|licen[sc]e|notice)(\b.*\.(txt|md)|\..*|-[^.]*)?|dataset_(infos?|dict)\.json|state\.json"
)
_HELD_OUT = {"validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing", "holdout", "heldout"}
_WORD = re.compile(r"(?i:held[-_ ]?out|hold[-_ ]?out)|[A-Z]?[a-z]+|[A-Z]+")


class Listing(NamedTuple):
    files: list[Path]
    passed_over: list[Path]  # Files of another split or kind.


def list_files(place: Path, split: str) -> Listing:
    """List the data files of `split` in a folder, or among the matches of a glob."""
    outputs = Outputs()
    found_by_glob = glob.iglob(str(place), recursive=True)  # noqa: PTH207  The pattern may be absolute.
    matches = [place] if place.is_dir() else sorted(map(Path, found_by_glob))
    named = {match for match in matches if match.is_file()}  # These count whatever their suffix.
    found = list(dict.fromkeys(file for match in matches for file in _files_in(match, outputs)))
    data = [path for path in found if path in named or suffix_of(path) in SUFFIXES]
    files = _of_split(data, place, split.lower()) if data else []
    return Listing(files, sorted(set(found) - set(files)))


def suffix_of(path: Path) -> str:
    """Return a file's suffix, ignoring any that log rotation and gzip have added."""
    return Path(re.sub(r"([.-][0-9][0-9_-]*)?(\.gz)?$", "", path.name.lower())).suffix


def _files_in(root: Path, outputs: Outputs) -> Iterator[Path]:
    """Yield the files at or under a path in order, except those that are about the data or were made from it."""
    if root in outputs:
        return
    if root.is_file():
        yield from () if _NOT_DATA.fullmatch(root.name) else (root,)
        return
    for path in sorted(root.glob("*")):
        is_link_to_folder = path.is_symlink() and path.is_dir()
        if not is_link_to_folder and not _NOT_DATA.fullmatch(path.name):
            yield from _files_in(path, outputs)


def _of_split(paths: list[Path], place: Path, split: str) -> list[Path]:
    """Keep the files of `split`, if their names tell splits apart. A file whose name has none is for training."""
    words = _distinctive_words(paths)
    held_out = _HELD_OUT & set().union(*words.values())
    if not held_out or split == EVERY_SPLIT:
        return paths
    if split == "train":
        chosen = [path for path in paths if words[path].isdisjoint(held_out)]
    else:
        is_only_one = split in _HELD_OUT and len(held_out) == 1
        chosen = [path for path in paths if split in words[path] or (is_only_one and held_out <= words[path])]
    fault = f"{place} holds the splits {', '.join(sorted(held_out))}"
    require(chosen, f"{fault}, and none called {split}. Choose one with data.split or eval.split.")
    return chosen


def _distinctive_words(paths: list[Path]) -> dict[Path, set[str]]:
    """Return the words in each path, without those that all of them share."""
    root = os.path.commonpath(paths)
    words = {path: _words(os.path.relpath(path, root)) for path in paths}
    shared = set.intersection(*words.values())
    return {path: own - shared for path, own in words.items()}


def _words(name: str) -> set[str]:
    """Split a name into words, so that `test_set`, `TestSet` and `testset` all hold `test`."""
    return {re.sub(r"[-_ ]|(set|data)$", "", word.lower()) or word.lower() for word in _WORD.findall(name)}
