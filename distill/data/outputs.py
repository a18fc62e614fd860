"""Recognises what Draftsmith, W&B and Hydra have written, by what a folder holds, so that it is not read as data.

A run or a cache may share its folder with the user's data, so each entry of a folder is judged by itself.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_STAMP = re.compile(rb'\{\s*"format_version"')  # How each of our JSON files begins.
_RUN_RECORDS = ("data.json", "settings.json", "report.json", "plan.json")
_RUN_ENTRIES = re.compile(
    r"(samples|metrics)\.jsonl|(data|settings|report)\.json|report\.html|.*\.safetensors"
    r"|best(\.damaged(-\d+)?)?|checkpoints|states|engine|wandb"
)
_DRAFT_RECORDS = ("draftsmith.json", "export.json")
_WEIGHTS = ("*.safetensors", "*.gguf", "pytorch_model*.bin")
_NEVER_IN_MODELS = re.compile(r"(?i).*\.(jsonl|ndjson|csv|tsv|parquet|arrow)(\..*)?")
_CACHE = re.compile(r"(replies|features|prompts|images|held-out|drawings|heads)-v\d+")
_CACHE_ENTRIES = ("[0-9a-f]" * 16 + "*", "[0-9a-f]" * 2 + "/" + "[0-9a-f]" * 16 + "*", "*-[0-9]*/rows.jsonl")
_WANDB_RUN = re.compile(r"(offline-)?run-\d{8}_\d{6}-.+")
_HYDRA_ENTRIES = re.compile(r".*\.log|multirun\.yaml")

Judge = Callable[[Path], bool]


class Outputs:
    """Tells whether a path is such output. It looks into each folder once, so it serves for one listing."""

    def __init__(self) -> None:
        self._judges: dict[Path, list[Judge]] = {}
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
            self._judges[folder] = _judges_in(folder)
        return self._known[folder] or _is_store(path) or any(judge(path) for judge in self._judges[folder])


def _judges_in(folder: Path) -> list[Judge]:
    """Return a test of a folder's entries for each kind of output that the folder holds."""
    judges: list[Judge] = []
    with suppress(OSError):  # A folder above the data need not be readable.
        if any(_is_stamped(folder / name) for name in _RUN_RECORDS):
            judges.append(lambda path: bool(_RUN_ENTRIES.fullmatch(path.name)) or _is_stamped(path))
        if _is_model(folder):
            judges.append(lambda path: path.is_file() and not _NEVER_IN_MODELS.fullmatch(path.name))
        if (folder / ".hydra").is_dir() or (folder / "multirun.yaml").is_file():
            judges.append(lambda path: bool(_HYDRA_ENTRIES.fullmatch(path.name)))
    return judges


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
