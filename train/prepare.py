"""`python -m train.prepare`: the main job's data stage alone."""

import logging
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.runs import open_run, require_same_settings, settings_of
from conf.schema import Config
from distill.data.prompts import Prompt
from distill.drafters.base import Corpus
from distill.drafters.layers import checked_taps
from distill.errors import require
from distill.files import digest, write_json
from distill.pretrained import Pretrained
from distill.target import Target
from eval.inputs import Data, load_bench, open_target, read_data
from train.features import FeatureSource
from train.generation import ReplyWriter
from train.replies import ReplyCache

log = logging.getLogger(__name__)


def check_inputs(config: Config) -> tuple[Pretrained, Data]:
    """All that can be checked with no weights loaded and nothing written."""
    source = open_target(config)
    config.drafter.feature_layers(source)
    if config.features.taps:
        checked_taps(config.features.taps, source)
    return source, read_data(config, source)


def record_data(config: Config, data: Data, folder: Path) -> dict[str, Any]:
    """Write data.json, unless the folder belongs to another run, and return this run's settings."""
    prompts = digest([list(map(digest, part)) for part in (data.splits.training, data.splits.selection)])
    settings = settings_of(config) | {"the prompts' content": prompts}
    require_same_settings(folder, settings)
    write_json(folder / "data.json", data.summary)
    used = ", ".join(f"{count} {name}" for name, count in data.summary["used"].items())
    log.info(
        "Run folder: %s\nPrompts: %d read, %d kept; using %s.", folder, data.summary["read"], data.summary["kept"], used
    )
    return settings


def build_corpus(config: Config, target: Target, prompts: list[Prompt]) -> Corpus:
    """The target's replies to the prompts, and the source of their features."""
    root, taps = Path(config.cache.dir).expanduser(), config.drafter.feature_layers(target.source)
    seed = config.seed if config.replies.seed is None else config.replies.seed
    writer = ReplyWriter(target, config.sampling, config.reply_tokens, seed, config.replies.batch_size)
    replies, features = ReplyCache(root, writer), FeatureSource(target, taps, config.features.taps)
    features.choose_storage(config.features.mode, root, config.features.max_gb, prompts, replies, config.reply_tokens)
    writer.taps = None if features.store is None else features.taps
    documents = [document for document in replies.fill(prompts, writer, features.store) if document.anchors]
    require(documents, "Every reply ends at its first token, so there is nothing to learn. Check the prompts.")
    features.complete(documents)
    log.info("Corpus: %d replies, %d tokens.", len(documents), sum(len(document.reply) for document in documents))
    return Corpus(documents, features)


def prepare(config: Config) -> None:
    source, data = check_inputs(config)
    with open_run(config) as folder:
        record_data(config, data, folder)
        if not config.dry_run:
            build_corpus(config, load_bench(config, source).target, data.splits.training)


def main() -> None:
    run_command(prepare)


if __name__ == "__main__":
    main()
