"""Opens what a config names, the same way in every command: the target, the prompts and the drafts."""

import gc
import glob
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from conf.schema import Config, TargetConfig
from conf.sources import DRAWINGS, SELF, rows_needed, sources_of
from conf.traffic import for_traffic
from distill import Document, Finding, Prompt, UserError, log, require
from distill.data import Renderer, Source
from distill.data.chat import Template
from distill.data.drawings import write_drawings
from distill.data.linking import Linker
from distill.data.prompts import Reading, read_prompts
from distill.data.self_prompts import NEEDS_TEMPLATE, SelfPrompts
from distill.data.splits import Data, IsSeen, Limits, only_test, split_data
from distill.drafters.loading import LOOKUP, extract_native, has_native, is_native, locate, require_loadable
from distill.images import Images
from distill.run import ranks
from distill.run.origin import origin_of
from distill.runtime import Runtime
from distill.targets import Pretrained, ReplyWriter, Target, require_supported
from distill.targets.pretrained import template_in
from distill.targets.sharding import sharding_plan
from distill.targets.support import CHAINS_ONLY, why_general
from eval.findings import data_findings, target_findings
from eval.measure import Bench

NO_IMAGES_SENT = "A server is sent token ids alone, so serve.launch and server.url take text prompts."


@dataclass
class Inputs:
    """Builds the library's objects from a config. Each property is built when it is first used."""

    config: Config

    @cached_property
    def pretrained(self) -> Pretrained:
        """Open the target's config and tokenizer, and refuse a target that cannot work. No weights are read."""
        settings = self.config.target
        if settings.model is None:
            raise UserError("No target is set. Pass target.model=<hub id or folder>, or try +experiment=quickstart.")
        Runtime.choose(**vars(self.config.runtime))  # Refuses an impossible device before any long work.
        return self._checked(Pretrained(settings.model, settings.revision, settings.trust_remote_code))

    def _checked(self, pretrained: Pretrained) -> Pretrained:
        settings = self.config.target
        require_supported(pretrained)
        if reason := why_general(pretrained.config) or (settings.general_path and "target.general_path is set"):
            require(
                not self.config.eval.tree_nodes, f"{pretrained.name} {CHAINS_ONLY} ({reason}). Unset eval.tree_nodes."
            )
        if settings.shards > 1:
            sharding_plan(pretrained, settings.shards)
        return pretrained

    @cached_property
    def target(self) -> Target:
        """Load the target's weights. All ranks of a replica must ask at the same time."""
        runtime = Runtime.choose(**vars(self.config.runtime))
        images = self.images
        used = images if images and images.used else None
        target = Target(self.pretrained, runtime, ranks.target_mesh(), self.config.target.general_path, used)
        has_trees = self.config.eval.tree_nodes
        require(not (target.is_general and has_trees), f"{self.pretrained.name} {CHAINS_ONLY}. Unset eval.tree_nodes.")
        return target

    @cached_property
    def training_target(self) -> Target:
        """Return the target in `runtime.training_precision`, which writes what the draft learns from."""
        return self.target.for_training()

    @cached_property
    def bench(self) -> Bench:
        """Set up decoding with the target, as the `sampling` and `eval` keys say."""
        config = self.config
        settings = self.config.eval
        verifying = settings.min_confidence, settings.block_verification
        return Bench(self.target, config.sampling, settings.max_new_tokens, config.seed, *verifying, self.renderer)

    @cached_property
    def renderer(self) -> Renderer:
        """Set up the chat template, with a limit on prompts that leaves room for the longest reply."""
        data = self.config.data
        pretrained = self.pretrained
        text: Any = None
        reply = max(self.config.eval.max_new_tokens, self.config.reply_tokens)
        context = pretrained.context_length
        require(
            reply < context, f"{pretrained.name} has a context of {context} tokens. Lower max_new_tokens from {reply}."
        )
        if data.template is not None:
            path = Path(data.template).expanduser()
            text = template_in(path) if path.suffix.lower() == ".json" else path.read_text("utf-8-sig", "replace")
            text = text.get("default", "") if isinstance(text, dict) else text
            require("{" in text, f"data.template is {data.template}, which holds no Jinja template.")
        template = Template(pretrained.tokenizer, data.template_args, text)
        longest = min(data.max_prompt_tokens, context - reply)
        return Renderer(template, longest, pretrained.stop_tokens, context, self.images)

    @cached_property
    def images(self) -> Images | None:
        """Open the store of images, if the target sees any. A server is sent token ids, which cannot carry them."""
        config = self.config
        if config.serve.launch or config.server.url or not self.pretrained.sees_images:
            return None
        return Images(
            Path(config.cache.dir).expanduser(), self.pretrained, config.data.image_args, config.data.fetch_images
        )

    @cached_property
    def native(self) -> str | None:
        """Return the folder of the target's own head, if it has one and drafts are to be held against it."""
        if not (self.config.eval.native and has_native(self.pretrained)):
            return None
        cache = Path(self.config.cache.dir).expanduser()
        try:
            require_loadable(folder := extract_native(self.pretrained, cache), self.pretrained)
        except UserError as error:
            log.warning("Warning: the target's native head is not compared. %s", error)
            return None
        return folder

    def replies_to(self, prompts: Sequence[Prompt]) -> list[Document]:
        """Return the target's replies to held-out prompts, as long as those of a test."""
        config = self.config
        writer = ReplyWriter(self.training_target, config.sampling, config.eval.max_new_tokens, config.seed)
        return [document for document, _ in writer.write(prompts)]

    def resolved(self, draft: str) -> str:
        return extract_native(self.pretrained, Path(self.config.cache.dir).expanduser()) if is_native(draft) else draft

    def expect(self, data: Data) -> None:
        """Have the target load its vision model if the prompts, which an earlier job may have read, have images."""
        if any(part.get("with_images") for part in (data.summary, data.summary.get("eval") or {})):
            if self.images is None:
                raise UserError(f"The run's prompts have images. {NO_IMAGES_SENT}")
            require(not self.config.eval.tree_nodes, f"With images, the target {CHAINS_ONLY}. Unset eval.tree_nodes.")
            self.images.used = True
            if "target" in vars(self) and not self.target.images:  # It was loaded to write its own prompts.
                self.unload()

    def unload(self) -> None:
        """Free the target's memory for an engine. The target loads again when it is next used."""
        for name in ("target", "training_target", "bench", "writer"):
            vars(self).pop(name, None)
        gc.collect()
        torch.cuda.empty_cache()

    def follow_traffic(self, summary: dict[str, Any]) -> None:
        """Set the sampling that the user has left unset, given the content of data.json. Call it before decoding."""
        self.config = for_traffic(self.config, summary, self.pretrained.generation_defaults)

    def findings(self, summary: dict[str, Any]) -> list[Finding]:
        """Return what is known before anything runs, given the content of data.json."""
        found = list(data_findings(summary, self.config.sampling, self.config.is_given("sampling.temperature")))
        with suppress(UserError):  # A host that only talks to a server may have no copy of the target.
            found += target_findings(self.pretrained, self.renderer)
        return found

    def read_data(self, is_seen: IsSeen | None = None, by_opening: bool = False) -> Data:
        """Read the training, selection and test prompts. `split_data` explains the arguments."""
        config = self.config
        require(config.data.path, "No training prompts are set. Pass data.path=<file or hub data set>, or data=self.")
        sources = [source for source in map(self._on_disk, sources_of(config.data, "data")) if source.path != SELF]
        linker = Linker()
        test = self.read_section("eval", linker) if config.eval.path else None
        if not sources:
            return only_test(Reading(), Limits())
        logged = config.replies.source == "logged"
        reading = read_prompts(sources, self.renderer, logged, max_bad_share=config.data.max_bad_share, linker=linker)
        limits = Limits(config.data.limit, config.select.limit, config.eval.limit)
        return split_data(reading, test, limits, is_seen=is_seen, by_opening=by_opening)

    def read_test_data(self, is_seen: IsSeen | None = None) -> Data:
        """Read the same test prompts as `read_data`, and for `serve.launch` selection prompts to tune on.

        The training data is read only if it supplies either.
        """
        config = self.config
        require(config.eval.path or config.data.path, "No prompts are set. Pass eval.path=<file or hub data set>.")
        if not config.eval.path or (config.serve.launch and config.data.path not in (None, SELF)):
            return self.read_data(is_seen)
        limits = Limits(selection=config.select.limit if config.serve.launch else None, test=config.eval.limit)
        return only_test(self.read_section("eval"), limits, is_seen)

    def read_section(self, section: str, linker: Linker | None = None) -> Reading:
        """Read all that `data.path` or `eval.path` holds, without splitting it."""
        sources = list(map(self._on_disk, sources_of(getattr(self.config, section), section)))
        return read_prompts(sources, self.renderer, max_bad_share=self.config.data.max_bad_share, linker=linker)

    def _on_disk(self, source: Source) -> Source:
        """Replace `data=self` or `data=drawings` by the file of its rows, which is written if it is missing."""
        config = self.config
        if source.path == DRAWINGS:
            count = rows_needed((config.eval if source.split == "test" else config.data).limit or 0)
            path = ranks.on_main(lambda: write_drawings(Path(config.cache.dir).expanduser(), source.split, count))
            return replace(source, path=str(path), fields={})
        if source.path != SELF:
            return source
        if config.dry_run:  # Even finding them in the cache would read the weights, for their fingerprint.
            require(self.renderer.template.jinja, NEEDS_TEMPLATE)
            log.info("The target will write its own prompts, which a dry run leaves out.")
            return source
        root = Path(config.cache.dir).expanduser()
        count = rows_needed(config.data.limit or config.eval.limit or 0)
        prompts = SelfPrompts(root, self.renderer, self.pretrained.fingerprint, count, config.reply_seed)
        if not ranks.on_main(prompts.path.exists):
            ranks.on_first_replica(lambda: prompts.write(lambda: self.training_target))
        return replace(source, path=str(prompts.path), fields={})


def find_drafts(named: Any) -> list[str]:
    """List the drafts that the `draft` key names. A glob gives the drafts and finished runs that it matches."""
    require(named, "No draft is set. Pass draft=<folder or hub id>, draft=[A,B] or draft=lookup.")
    names = []
    for name in map(str, named if isinstance(named, list) else [named]):
        path = Path(name).expanduser()
        if re.search(r"[*?[]", name) and not path.exists():
            matches = sorted(glob.glob(str(path)))  # noqa: PTH207  The pattern may be absolute.
            found = [m for m in matches if any(Path(m, part, "config.json").exists() for part in (".", "best"))]
            require(found, f"{name} matches no draft and no finished run.")
            names += found
        else:
            names.append(name)
    for name in names:
        if name != LOOKUP and not is_native(name):
            locate(name)
    return list(dict.fromkeys(names))


def open_drafts(config: Config) -> tuple[Config, list[str]]:
    """Return the config with its drafts' target, and those drafts. `native` becomes the folder of the target's head."""
    drafts = find_drafts(config.draft)
    config = replace(config, target=target_for(drafts, config.target))
    return with_incumbent(config), list(map(Inputs(config).resolved, drafts))


def with_incumbent(config: Config) -> Config:
    incumbent = config.eval.incumbent and Inputs(config).resolved(config.eval.incumbent)
    return replace(config, eval=replace(config.eval, incumbent=incumbent))


def target_for(drafts: Sequence[str], target: TargetConfig) -> TargetConfig:
    """Return `target`, or if it names no model, the one that the drafts were trained for."""
    origins = [] if target.model else list(filter(None, (origin_of(d) for d in drafts if not is_native(d))))
    weights = {origin["fingerprint"] for origin in origins}
    require(len(weights) <= 1, "The drafts have different targets. Set target.model.")
    return replace(target, model=origins[0]["target"], revision=origins[0].get("revision")) if origins else target
