"""Trains the variants in recipes.yaml with Hydra multirun, scores them, and prints the tables.

Finished runs and scores are reused. Other arguments are overrides for every run, such as data.path.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser

from conf.compose import compose_config
from conf.runs import restore_settings, run_folder
from conf.schema import Config
from distill.files import read_json, write_json
from eval.inputs import Inputs
from eval.prompts import read_data
from eval.replay import load_for_replay, replay
from eval.stats import paired_ratio
from train.data.corpus import CorpusBuilder

_COLUMNS = ("Change", "Steps", "Minutes", "Selection", "Against the first row", "Test", "Against the first row")


@dataclass
class Scorer:
    """Replays every draft on the same replies, which pairs the scores and costs a tenth of decoding."""

    prompts: dict[str, int]  # By split.
    depth: int
    _shared: dict[str, Any] = field(default_factory=dict)  # By sampling setting.

    def score(self, config: Config) -> dict[str, Any]:
        folder = run_folder(config)
        path = folder / f"replay-{self.depth}-{'-'.join(map(str, self.prompts.values()))}.json"
        if not path.exists():
            inputs, splits = self._inputs(config)
            inputs = inputs.with_config(restore_settings(config, folder))  # With the taps that were derived.
            draft = load_for_replay(str(folder), inputs.target)
            counts = {}
            for name in self.prompts:
                corpus = CorpusBuilder(inputs).from_prompts(getattr(splits, name))
                replays = replay(
                    draft,
                    corpus.documents,
                    corpus.features,
                    depth=self.depth,
                    sampling=config.sampling,
                    target=inputs.target,
                )
                counts[name] = [each.count(self.depth) for each in replays]
            write_json(path, counts)
        logged = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return read_json(path) | [row for row in logged if "train/seconds" in row][-1]

    def _inputs(self, config: Config) -> Any:
        if (key := str(config.sampling)) not in self._shared:
            select = replace(config.select, limit=self.prompts["selection"])
            wider = replace(config, select=select, eval=replace(config.eval, limit=self.prompts["test"]))
            inputs = Inputs(wider)
            self._shared[key] = inputs, read_data(inputs).splits
        return self._shared[key]


def train_sweep(common: Sequence[str], sweep: Sequence[str]) -> Iterator[tuple[str, Config]]:
    """Train a sweep's runs unless all are finished, and return each one's distinguishing overrides and config."""
    variants = (
        BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(list(sweep)), None)[0] if sweep else [[]]
    )
    configs = [compose_config([*common, *variant]) for variant in variants]
    if not all((run_folder(config) / "report.json").exists() for config in configs):
        subprocess.run(
            [sys.executable, "-m", "train.distill", "--multirun", *common, *sweep, "eval.outlook=false"], check=True
        )
    return zip((" ".join(variant) for variant in variants), configs, strict=True)


def table(section: dict[str, Any], common: Sequence[str], scorer: Scorer) -> str:
    base = section.get("base", "").split()
    rows = []
    reference = None
    for sweep in section["sweeps"]:
        for label, config in train_sweep([*common, *base], sweep.split()):
            score = scorer.score(config)
            reference = reference or score
            cells = {
                name: _cells(score[name], None if score is reference else reference[name]) for name in scorer.prompts
            }
            minutes = f"{score['train/seconds'] / 60:.1f}"
            rows.append(
                [f"`{label}`" if label else "None", score["step"], minutes, *cells["selection"], *cells["test"]]
            )
            # Only the selection figure is printed, so that the next variant is not chosen by the test.
            print(f"{section['title']}, {label}, {score['step']} steps:", *cells["selection"], flush=True)
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (_COLUMNS, ["---"] * len(_COLUMNS), *rows)]
    setting = [f"With `{' '.join(base)}`.", ""] if base else []
    return "\n".join([f"### {section['title']}", "", *setting, *lines])


def _cells(counts: list[list[float]], reference: list[list[float]] | None) -> tuple[str, str]:
    """Format the accept length, and its gain over the reference with the paired interval."""
    length = f"{sum(tokens for tokens, _ in counts) / sum(rounds for _, rounds in counts):.2f}"
    if reference is None:
        return length, ""
    gain = paired_ratio(counts, reference)
    interval = f" ({gain.low - 1:+.1%} to {gain.high - 1:+.1%})" if gain.low and gain.high else ""
    return length, f"{gain.value - 1:+.1%}{interval}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--plan", type=Path, default=Path(__file__).with_suffix(".yaml"))
    options, overrides = parser.parse_known_args()
    plan = yaml.safe_load(options.plan.read_text())
    common = [*plan["common"].split(), *overrides]
    scorer = Scorer(plan["prompts"], plan["depth"])
    print("\n\n".join(table(section, common, scorer) for section in plan["sections"]))


if __name__ == "__main__":
    main()
