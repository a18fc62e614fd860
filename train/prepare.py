"""`python -m train.prepare`: the main job's data stage alone."""

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from conf import ranks
from conf.entry import run_command
from conf.runs import open_run, require_same_settings, settings_of
from conf.schema import Config
from distill.batch import Document
from distill.drafters.layers import checked_taps
from distill.errors import require
from distill.files import write_json
from distill.pretrained import Pretrained
from distill.text import printable
from eval.inputs import Data, load_bench, open_target, read_data, renderer_of
from eval.serving.limits import require_servable
from train.corpus import NOTHING_TO_LEARN, build_corpus, logged_documents
from train.preview import show_documents

log = logging.getLogger(__name__)


def check_inputs(config: Config) -> tuple[Pretrained, Data]:
    """All that can be checked before the run's folder is made."""
    source = check_target(config)
    return source, read_data(config, source)


def check_target(config: Config) -> Pretrained:
    source = open_target(config)
    config.drafter.feature_layers(source)
    require_servable(config, source)
    if config.features.taps:
        checked_taps(config.features.taps, source)
    return source


def record_data(config: Config, data: Data, folder: Path) -> dict[str, Any]:
    """Write data.json, unless the folder belongs to another run, and return this run's settings."""
    settings, summary = settings_of(config) | {"the prompts' content": data.key}, data.summary
    same = all(other == settings for other in ranks.gather(settings))
    require(same, "The ranks have different settings or prompts. Give every node the same command and files.")
    require_same_settings(folder, settings)
    ranks.on_main(lambda: write_json(folder / "data.json", summary))
    used = ", ".join(f"{count} {name}" for name, count in summary["used"].items())
    log.info("Run folder: %s\nPrompts: %d read, %d kept; using %s.", folder, summary["read"], summary["kept"], used)
    for source in summary.get("sources", ()):
        log.info(
            "  %s: %d for training, %d distinct.", printable(source["label"]), source["training"], source["distinct"]
        )
    return settings


def prepare(config: Config) -> None:
    source, data = check_inputs(config)
    splits = data.splits
    with open_run(config) as folder:
        record_data(config, data, folder)
        if not config.dry_run:
            corpus = build_corpus(config, load_bench(config, source).target, splits.training, splits.held_out)
            shown: Iterable[Document] = corpus.documents
        elif config.replies.source == "logged":
            renderer = renderer_of(config, source)
            turns = (turn for conversation in splits.training for turn in renderer.turns(conversation, logged=True))
            shown = list(itertools.islice(logged_documents(config, source, turns), 3))
            require(shown, NOTHING_TO_LEARN)
        else:
            shown = (Document(conversation.prompt, ()) for conversation in splits.training)
        ranks.on_main(lambda: show_documents(shown, source.tokenizer))


def main() -> None:
    run_command(prepare)


if __name__ == "__main__":
    main()
