"""From a config to the prompts and the target, the same way in every command."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conf import ranks
from conf.schema import Config
from conf.sources import SELF, rows_needed, sources_of
from distill.data.chat import Template
from distill.data.conversation import Conversation
from distill.data.prompts import Reading, read_prompts
from distill.data.readers import Source
from distill.data.render import Renderer
from distill.data.self_prompts import NEEDS_TEMPLATE, SelfPrompts
from distill.data.splits import evenly, mix, split
from distill.data.spool import View
from distill.errors import UserError, require
from distill.files import digest
from distill.pretrained import Pretrained
from distill.runtime.device import Runtime
from distill.runtime.sharding import sharding_plan
from distill.target import Target, require_supported
from eval.measure import Bench

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def open_target(config: Config) -> Pretrained:
    """The target's config and tokenizer. No weights are read."""
    if config.target.model is None:
        raise UserError("No target is set. Pass target.model=<hub id or folder>, or try +experiment=quickstart.")
    Runtime.choose(**vars(config.runtime))  # Refuses an impossible device before any long work.
    source = Pretrained(config.target.model, config.target.revision, config.target.trust_remote_code)
    require_supported(source)
    if config.target.shards > 1:
        sharding_plan(source, config.target.shards)
    return source


def load_bench(config: Config, source: Pretrained) -> Bench:
    return Bench(
        Target(source, Runtime.choose(**vars(config.runtime)), ranks.target_mesh()),
        config.sampling,
        config.eval.max_new_tokens,
        config.seed,
        min_confidence=config.eval.min_confidence,
        block_verification=config.eval.block_verification,
        renderer=renderer_of(config, source),
    )


def renderer_of(config: Config, target: Pretrained) -> Renderer:
    longest_reply, text = max(config.eval.max_new_tokens, config.reply_tokens), None
    require(
        longest_reply < target.context_length,
        f"{target.name} has a context of {target.context_length} tokens. Lower max_new_tokens from {longest_reply}.",
    )
    if config.data.template is not None:
        text = Path(config.data.template).expanduser().read_text("utf-8-sig", "replace")
        require("{" in text, f"data.template is {config.data.template}, which holds no Jinja template.")
    max_tokens = min(config.data.max_prompt_tokens, target.context_length - longest_reply)
    return Renderer(Template(target.tokenizer, config.data.template_args, text), max_tokens, target.stop_tokens)


@dataclass(frozen=True)
class Splits:
    training: Sequence[Conversation] = ()
    selection: Sequence[Conversation] = ()
    test: Sequence[Conversation] = ()
    held_out: frozenset[int] = frozenset()  # Hashes of all prompts for selection and test, whatever their limits.


@dataclass(frozen=True)
class Data:
    splits: Splits
    summary: dict[str, Any]  # The content of data.json.
    key: str = ""  # Of the content of the training and selection prompts.


def read_data(config: Config, target: Pretrained) -> Data:
    """Training, selection and test prompts, disjoint and cut to their limits."""
    require(config.data.path, "No training prompts are set. Pass data.path=<file or hub data set>, or data=self.")
    sources = [_on_disk(source, config, target) for source in sources_of(config.data, "data")]
    test = read_section(config, target, "eval") if config.eval.path else None
    sources = [source for source in sources if source.path != SELF]
    if not sources:
        return Data(Splits(), _summary(Reading().counts(), Splits()))
    logged = config.replies.source == "logged"
    reading = read_prompts(sources, renderer_of(config, target), logged, config.data.max_bad_share)
    entries = reading.entries
    parts = split(entries, test.entries if test else ())
    training = mix(parts.training, entries, [source.weight for source in sources], config.data.limit)
    selection = evenly(parts.selection, entries, config.select.limit)
    held_out = itertools.chain(
        View(reading.conversations, parts.selection + parts.test), test.conversations if test else ()
    )
    splits = Splits(
        View(reading.conversations, training),
        list(View(reading.conversations, selection)),
        _sample(test, range(len(test.entries)), config) if test else _sample(reading, parts.test, config),
        frozenset(hash(conversation.prompt) for conversation in held_out),
    )
    counts = reading.counts(Counter({"also a test prompt": parts.leaked})) | {"eval": test and test.counts()}
    if len(sources) > 1:
        used, distinct = (Counter(entries[index].source for index in each) for each in (training, set(training)))
        counts["sources"] = [
            {"label": source.label, "training": used[number], "distinct": distinct[number]}
            for number, source in enumerate(sources)
        ]
    return Data(
        splits, _summary(counts, splits), digest([[entries[i].key for i in part] for part in (training, selection)])
    )


def read_test_data(config: Config, target: Pretrained) -> Data:
    """The same test prompts as `read_data`, without reading the training data unless they come from it."""
    require(config.eval.path or config.data.path, "No prompts are set. Pass eval.path=<file or hub data set>.")
    if not config.eval.path:
        return read_data(config, target)
    reading = read_section(config, target, "eval")
    splits = Splits(test=_sample(reading, range(len(reading.entries)), config))
    return Data(splits, _summary(reading.counts(), splits))


def read_section(config: Config, target: Pretrained, section: str) -> Reading:
    """All that `data.path` or `eval.path` holds, unsplit."""
    sources = [_on_disk(source, config, target) for source in sources_of(getattr(config, section), section)]
    return read_prompts(sources, renderer_of(config, target), False, config.data.max_bad_share)


def _sample(reading: Reading, indices: Sequence[int], config: Config) -> list[Conversation]:
    chosen = set(evenly(indices, reading.entries, config.eval.limit))
    return [reading.conversations[index] for index in indices if index in chosen]


def _summary(counts: dict[str, Any], splits: Splits) -> dict[str, Any]:
    used = {name: len(getattr(splits, name)) for name in ("training", "selection", "test")}
    return {"format_version": FORMAT_VERSION, **counts, "used": used}


def _on_disk(source: Source, config: Config, target: Pretrained) -> Source:
    """For `data=self`, the file of the target's own prompts, which is written if need be."""
    if source.path != SELF:
        return source
    renderer = renderer_of(config, target)
    if config.dry_run:  # Even finding them in the cache would read the weights, for their fingerprint.
        require(renderer.template.source, NEEDS_TEMPLATE)
        log.info("The target will write its own prompts, which a dry run leaves out.")
        return source
    count = rows_needed(config.data.limit or config.eval.limit or 0)
    prompts = SelfPrompts(Path(config.cache.dir).expanduser(), renderer, target.fingerprint, count, config.reply_seed)
    if not ranks.on_main(prompts.path.exists):
        ranks.on_first_replica(lambda: prompts.write(lambda: load_bench(config, target).target))
    return replace(source, path=str(prompts.path), fields={})
