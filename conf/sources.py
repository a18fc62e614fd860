"""Turns the `data` and `eval` keys into the prompt sources that they name."""

import math
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from conf.schema import Config, PromptsConfig
from distill import require
from distill.data import EVERY_SPLIT, FIELDS, Source, source_files

# Sources whose rows are made when they are first needed.
SELF = "self:"
DRAWINGS = "drawings:"
_BUNDLED = "bundled:"
_KEYS = ("path", "name", "split", "fields", "weight", "label")


def section_sources(prompts: PromptsConfig, section: str) -> list[Source]:
    """Return the sources that a section names. An item of a list may set its own keys; the section's are defaults."""
    items = prompts.path if isinstance(prompts.path, list) else [prompts.path]
    sources = [_source(item if isinstance(item, dict) else {"path": item}, prompts, section) for item in items]
    if len(sources) == 1:
        return sources
    return [replace(source, label=source.label or _default_label(source, sources)) for source in sources]


def _default_label(source: Source, sources: list[Source]) -> str:
    """Name one of several sources by its file, or in full if another's file has the same name."""
    label = Path(source.path).name
    if sum(Path(each.path).name == label for each in sources) > 1:
        label = f"{source.path} {source.name or ''} {source.split}"
    return " ".join(label.split())


def local_files(config: Config, every_split: bool = False) -> list[Path]:
    """List the files that `data.path` and `eval.path` name."""
    sections = {"data": config.data, "eval": config.eval}
    sources = [
        source for name, section in sections.items() if section.path for source in section_sources(section, name)
    ]
    if every_split:
        sources = [replace(source, split=EVERY_SPLIT) for source in sources]
    stored = [source for source in sources if source.path not in (SELF, DRAWINGS)]
    return [path for source in stored for path in source_files(source) or ()]


def rows_needed(limit: int) -> int:
    """Return how many rows to read so that `limit` remain for training after some are held out or rejected."""
    return limit + max(20, limit // 8)


def _source(item: dict[str, Any], prompts: PromptsConfig, section: str) -> Source:
    require(
        item.keys() <= set(_KEYS) and isinstance(item.get("path"), str | int) and item["path"] != "",
        f"{section}.path holds {item}. A source is a path, or has the keys {', '.join(_KEYS)}.",
    )
    fields = item.get("fields", prompts.fields)
    weight = item.get("weight")
    path = str(item["path"])
    known = isinstance(fields, dict) and fields.keys() <= FIELDS.keys()
    require(known, f"{section}.fields is {fields}. It maps any of {', '.join(FIELDS)} to the data's own names.")
    positive = weight is None or (isinstance(weight, int | float) and 0 < weight < math.inf)
    require(positive, f"The weight of {path} is {weight}; use a number above 0.")
    require(
        prompts.limit or not (prompts.streaming or path in (SELF, DRAWINGS)),
        f"{path} has no end here. Set {section}.limit.",
    )
    if path.startswith(_BUNDLED):
        path = str(files("conf") / "prompts" / f"{path.removeprefix(_BUNDLED)}.jsonl")
    default_label = "self" if path == SELF else None
    return Source(
        path=path,
        name=item.get("name", prompts.name),
        split=str(item.get("split", prompts.split)),
        fields={ours: str(theirs) for ours, theirs in fields.items()},
        max_rows=rows_needed(prompts.limit or 0) if prompts.streaming else None,
        weight=weight,
        label=str(item["label"]) if "label" in item else default_label,
    )
