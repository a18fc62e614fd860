"""Lists the data files in a folder or a glob, and chooses those of one split.

What Draftsmith, W&B and Hydra have written is no data. It is recognised by what a folder holds. A run or a cache may
share its folder with the user's data, so each entry of a folder is judged by itself.
"""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from distill import require

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
ARROW = (".parquet", ".arrow")
SUFFIXES = (*JSON, *TABLES, *ARROW, ".txt")
EVERY_SPLIT = "*"

_NOT_DATA = re.compile(
    r"(?i)[._].*|(readme|licen[sc]e|notice)(\b.*\.(txt|md)|\..*|-[^.]*)?|dataset_(infos?|dict)\.json|state\.json"
)
HELD_OUT_WORDS = {"validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing", "holdout", "heldout"}
_WORD = re.compile(r"(?i:held[-_ ]?out|hold[-_ ]?out)|[A-Z]?[a-z]+|[A-Z]+")

_STAMP = re.compile(rb'\{\s*"format_version"')  # How each of our JSON files begins.
_RUN_RECORDS = ("data.json", "settings.json", "report.json", "plan.json")
_RUN_ENTRIES = re.compile(
    r"(samples|metrics)\.jsonl|(data|settings|report)\.json|report\.html|.*\.safetensors"
    r"|best(\.damaged(-\d+)?)?|checkpoints|states|engine|wandb"
)
_LIVE_ENTRIES = re.compile(r"history\.(jsonl|html)|wandb\.json|cycles|current")
_DRAFT_RECORDS = ("draftsmith.json", "export.json")
_WEIGHTS = ("*.safetensors", "*.gguf", "pytorch_model*.bin")
_NEVER_IN_MODELS = re.compile(r"(?i).*\.(jsonl|ndjson|csv|tsv|parquet|arrow)(\..*)?")
_CACHE = re.compile(r"(replies|features|prompts|images|held-out|drawings|heads)-v\d+")
_CACHE_ENTRIES = ("[0-9a-f]" * 16 + "*", "[0-9a-f]" * 2 + "/" + "[0-9a-f]" * 16 + "*", "*-[0-9]*/rows.jsonl")
_WANDB_RUN = re.compile(r"(offline-)?run-\d{8}_\d{6}-.+")
_HYDRA_ENTRIES = re.compile(r".*\.log|multirun\.yaml")

OutputTest = Callable[[Path], bool]


class Listing(NamedTuple):
    files: list[Path]
    passed_over: list[Path]  # Files of another split or kind.


class Outputs:
    """Tells whether a path is output of Draftsmith, W&B or Hydra.

    It looks into each folder once, so it serves for one listing.
    """

    def __init__(self) -> None:
        self._tests: dict[Path, list[OutputTest]] = {}
        self._known: dict[Path, bool] = {}

    def __contains__(self, path: Path) -> bool:
        """Return whether a file or folder is output, or lies inside a folder that is."""
        return self._holds(path.resolve())

    def _holds(self, path: Path) -> bool:
        folder = path.parent
        if folder == path:
            return False
        if folder not in self._known:
            self._known[folder] = self._holds(folder)
            self._tests[folder] = _output_tests(folder)
        return self._known[folder] or _is_store(path) or any(test(path) for test in self._tests[folder])


def list_files(place: Path, split: str) -> Listing:
    """List the data files of `split` in a folder, or among the matches of a glob."""
    outputs = Outputs()
    found_by_glob = glob.iglob(str(place), recursive=True)  # noqa: PTH207  The pattern may be absolute.
    matches = [place] if place.is_dir() else sorted(map(Path, found_by_glob))
    named = {match for match in matches if match.is_file()}  # These count whatever their suffix.
    found = list(dict.fromkeys(file for match in matches for file in _walk_files(match, outputs)))
    data = [path for path in found if path in named or data_suffix(path) in SUFFIXES]
    files = _choose_split(data, place, split.lower()) if data else []
    return Listing(files, sorted(set(found) - set(files)))


def data_suffix(path: Path) -> str:
    """Return a file's suffix, ignoring any that log rotation and gzip have added."""
    return Path(re.sub(r"([.-][0-9][0-9_-]*)?(\.gz)?$", "", path.name.lower())).suffix


def _walk_files(root: Path, outputs: Outputs) -> Iterator[Path]:
    """Yield the files at or under a path in order, except those that are about the data or were made from it."""
    if root in outputs:
        return
    if root.is_file():
        if not _NOT_DATA.fullmatch(root.name):
            yield root
        return
    for path in sorted(root.glob("*")):
        is_link_to_folder = path.is_symlink() and path.is_dir()
        if not is_link_to_folder and not _NOT_DATA.fullmatch(path.name):
            yield from _walk_files(path, outputs)


def _choose_split(paths: list[Path], place: Path, split: str) -> list[Path]:
    """Keep the files of `split`, if their names tell splits apart. A file whose name has none is for training."""
    words = _distinctive_words(paths)
    held_out = HELD_OUT_WORDS & set().union(*words.values())
    if not held_out or split == EVERY_SPLIT:
        return paths
    if split == "train":
        chosen = [path for path in paths if words[path].isdisjoint(held_out)]
    else:
        is_only_one = split in HELD_OUT_WORDS and len(held_out) == 1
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


def _output_tests(folder: Path) -> list[OutputTest]:
    """Return a test of a folder's entries for each kind of output that the folder holds."""
    tests: list[OutputTest] = []
    with suppress(OSError):  # A folder above the data need not be readable.
        if any(_is_stamped(folder / name) for name in _RUN_RECORDS):
            tests.append(lambda path: bool(_RUN_ENTRIES.fullmatch(path.name)) or _is_stamped(path))
        if _is_stamped(folder / "cycles" / "live.json"):
            tests.append(lambda path: bool(_LIVE_ENTRIES.fullmatch(path.name)))
        if _is_model(folder):
            tests.append(lambda path: path.is_file() and not _NEVER_IN_MODELS.fullmatch(path.name))
        if (folder / ".hydra").is_dir() or (folder / "multirun.yaml").is_file():
            tests.append(lambda path: bool(_HYDRA_ENTRIES.fullmatch(path.name)))
    return tests


def _is_model(folder: Path) -> bool:
    """Return whether a folder holds a draft, an export or any other model, whose tokenizer has JSON and text files."""
    if any(_is_stamped(folder / name) for name in _DRAFT_RECORDS):
        return True
    return (folder / "config.json").is_file() and _has_any(folder, _WEIGHTS)


def _is_store(path: Path) -> bool:
    """Return whether a path is a folder of a cache, an engine or W&B. A user's folder may have the same name."""
    if _CACHE.fullmatch(path.name):
        return _has_any(path, _CACHE_ENTRIES)
    if path.name == "engine":  # A plan that was stopped has left nothing else.
        return (path.parent / ".lock").exists() and _has_any(path, ("server.log",))
    if path.name == "wandb":
        return _has_any(path, ("*run-*/*.wandb", "debug-internal.log"))
    return bool(_WANDB_RUN.fullmatch(path.name)) and _has_any(path, ("*.wandb",))


def _has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def _is_stamped(path: Path) -> bool:
    if path.suffix != ".json":
        return False
    with suppress(OSError), path.open("rb") as file:
        return bool(_STAMP.match(file.read(64)))
    return False
