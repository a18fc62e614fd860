"""Turns the `data` and `eval` keys into the prompt sources that they name."""

import math
from collections import Counter
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from conf.schema import Config, Prompts
from distill import require
from distill.data import Source, files_of
from distill.data.fields import FIELDS
from distill.data.listing import EVERY_SPLIT

# Sources whose rows are made when they are first needed.
SELF = "self:"
DRAWINGS = "drawings:"
_BUNDLED = "bundled:"
_KEYS = ("path", "name", "split", "fields", "weight", "label")


def sources_of(prompts: Prompts, section: str) -> list[Source]:
    """Return the sources that a section names. An item of a list may set its own keys; the section's are defaults."""
    items = prompts.path if isinstance(prompts.path, list) else [prompts.path]
    sources = [_source(item if isinstance(item, dict) else {"path": item}, prompts, section) for item in items]
    if len(sources) == 1:
        return sources
    names = Counter(Path(source.path).name for source in sources)
    whole = [" ".join([source.path, source.name or "", source.split]) for source in sources]
    short = [Path(s.path).name if names[Path(s.path).name] == 1 else w for s, w in zip(sources, whole, strict=True)]
    return [replace(s, label=s.label or " ".join(name.split())) for s, name in zip(sources, short, strict=True)]


def local_files(config: Config, every_split: bool = False) -> list[Path]:
    """List the files that `data.path` and `eval.path` name."""
    sections = {"data": config.data, "eval": config.eval}
    sources = (source for name, section in sections.items() if section.path for source in sources_of(section, name))
    stored = (source for source in sources if source.path not in (SELF, DRAWINGS))
    chosen = (replace(source, split=EVERY_SPLIT) if every_split else source for source in stored)
    return [path for source in chosen for path in files_of(source) or ()]


def rows_needed(limit: int) -> int:
    """Return how many rows to read so that `limit` remain for training after some are held out or rejected."""
    return limit + max(20, limit // 8)


def _source(item: dict[str, Any], prompts: Prompts, section: str) -> Source:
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
    name = item.get("name", prompts.name)
    split = str(item.get("split", prompts.split))
    max_rows = rows_needed(prompts.limit or 0) if prompts.streaming else None
    label = str(item["label"]) if "label" in item else "self" if path == SELF else None
    return Source(path, name, split, {ours: str(theirs) for ours, theirs in fields.items()}, max_rows, weight, label)
