"""Runs the product's own job on rows that a benchmark makes, and counts a draft's rounds on others."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from conf.compose import compose_config
from conf.schema import Config
from conf.sources import section_sources
from distill import Document, require
from distill.data import Chat, parse_row
from distill.data.files.sources import read_rows
from distill.targets import ReplyWriter
from eval.inputs import Inputs
from eval.prompts import read_section
from eval.replay import load_for_replay, replay
from train.data.features import TargetFeatures

DEPTH = 7
Row = dict[str, Any]
Counts = list[tuple[int, float]]  # The tokens and the rounds of each reply.
_USUAL = "replies.per_prompt=1 replies.max_new_tokens=100 eval.max_new_tokens=100 features.mode=cache"


class Finished(NamedTuple):
    folder: Path
    seconds: float
    peak_gb: float
    cache_gb: float


@dataclass(frozen=True)
class Jobs:
    """Runs jobs in `folder`. Each trains on `rows` rows, and `tested` others are set aside."""

    config: Config
    folder: Path
    rows: int
    tested: int

    def exchanges(self, count: int) -> list[tuple[str, str]]:
        """Return the first questions of `data.path`, with their answers."""
        source = section_sources(self.config.data, "data")[0]
        chats = (parse_row(row, source.fields).content for _, row in itertools.islice(read_rows(source), count))
        return [(each.messages[0]["content"], each.messages[-1]["content"]) for each in chats if isinstance(each, Chat)]

    def save(self, name: str, rows: Iterable[Row]) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def overrides(self, name: str, *own: str) -> list[str]:
        return [*_USUAL.split(), *self.config.overrides, f"cache.dir={self.folder / name / 'cache'}", *own]

    def run(self, name: str, rows: Iterable[Row], *own: str) -> Finished:
        """Run a whole job in a process of its own."""
        folder = self.folder / name
        require(not folder.exists(), f"{folder} exists already. Choose another --folder.")
        overrides = self.overrides(name, f"data.path={self.save(name, rows)}", f"run.dir={folder / 'run'}", *own)
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "train.distill", *overrides], stdout=sys.stderr) as job:
            _, status, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - began
        require(not status, f"The job {name} failed.")
        cached = sum(path.stat().st_size for path in (folder / "cache").rglob("*") if path.is_file())
        return Finished(folder / "run", seconds, peak_gb=usage.ru_maxrss / 1e6, cache_gb=cached / 1e9)

    def answer(self, name: str, rows: Iterable[Row], *own: str) -> tuple[Inputs, list[Document]]:
        """Have the target answer rows that no draft has trained on."""
        inputs = Inputs(compose_config(self.overrides(name, f"eval.path={self.save(name, rows)}", *own)))
        prompts = [each.prompt for each in read_section(inputs, "eval").conversations]
        writer = ReplyWriter(inputs.target, inputs.config.sampling, inputs.config.eval.max_new_tokens)
        return inputs, [document for document, _ in writer.write(prompts)]


def count_rounds(run: Path, inputs: Inputs, documents: Sequence[Document]) -> Counts:
    """Replay a run's draft along greedy replies, which gives the very counts of decoding."""
    draft = load_for_replay(str(run), inputs.target)
    features = TargetFeatures(inputs.target, draft.feature_layers)
    return [each.count(DEPTH) for each in replay(draft, documents, features, DEPTH)]
