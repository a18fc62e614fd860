"""Opens what a config names, the same way in every command: the target, its chat template and the drafts."""

import copy
import gc
import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from conf.schema import Config, ServeConfig, TargetConfig
from conf.traffic import follow_traffic
from distill import Finding, UserError, log, require
from distill.data import Data, Renderer, Template, TermsReader
from distill.drafters.loading import LOOKUP, extract_native, has_native, is_native, locate, require_loadable
from distill.engines import engines
from distill.images import Images
from distill.run import ranks
from distill.run.origin import origin_of
from distill.runtime import Runtime
from distill.targets import Ends, Pretrained, Target, require_supported
from distill.targets.lora import adapters_of
from distill.targets.partial import NO_LAYERS, PartialCheckpoint, open_ends
from distill.targets.pretrained import read_chat_template
from distill.targets.sharding import sharding_plan, slowness_finding
from distill.targets.support import CHAINS_ONLY, why_general
from distill.targets.warm import WarmPrefixes
from eval.measure import Bench

NO_IMAGES_SENT = "A server is sent only ids, so serve.launch, server.url and features.mode=engine take text prompts."


class Inputs:
    """Opens the target that a config names. Each part is opened when it is first used, and the weights can be freed."""

    def __init__(self, config: Config, *, ends_only: bool = False, loaded: Ends | None = None) -> None:
        """With `ends_only`, a server has the target's layers. `loaded` is a target, or ends, to use as they are."""
        self.config = config
        self.ends_only = ends_only
        self._weights: dict[str, Any] = {"target": loaded} if loaded else {}

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.choose(**vars(self.config.runtime))

    @cached_property
    def pretrained(self) -> Pretrained:
        """Open the target's config and tokenizer, and refuse a target that cannot work. No weights are read."""
        settings = self.config.target
        if settings.model is None:
            raise UserError("No target is set. Pass target.model=<hub id or folder>, or try +experiment=quickstart.")
        self.runtime  # noqa: B018  An impossible device is refused before any long work.
        is_whole = not self.ends_only and settings.shards == 1
        require(is_whole or not settings.adapters, "target.adapters needs the whole target on each rank's device.")
        if self.ends_only:
            return PartialCheckpoint(settings.model, settings.revision, settings.trust_remote_code)
        pretrained = Pretrained(settings.model, settings.revision, settings.trust_remote_code, settings.adapters)
        require_supported(pretrained)
        fault = f"{pretrained.name} is an adapter itself. With target.adapters, set target.model to their base."
        require(not (settings.adapters and pretrained.base), fault)
        reason = why_general(pretrained.config) or (settings.general_path and "target.general_path is set")
        if reason and self.config.eval.tree_nodes:
            raise UserError(f"{pretrained.name} {CHAINS_ONLY} ({reason}). Unset eval.tree_nodes.")
        if settings.shards > 1:
            sharding_plan(pretrained, settings.shards)
        return pretrained

    def findings(self) -> list[Finding]:
        """Say if the way in which the target is opened is a slow one."""
        shards = self.config.target.shards
        return [slowness_finding(self.pretrained, shards)] if shards > 1 else []

    @cached_property
    def renderer(self) -> Renderer:
        """Set up the chat template, with a limit on prompts that leaves room for the longest reply."""
        data = self.config.data
        pretrained = self.pretrained
        reply = _longest_reply(self.config)
        context = pretrained.context_length
        fault = f"{pretrained.name} has a context of {context} tokens."
        require(reply < context, f"{fault} Lower max_new_tokens from {reply}.")
        jinja = None if data.template is None else _read_template(data.template)
        template = Template(pretrained.tokenizer, data.template_args, jinja)
        longest = min(data.max_prompt_tokens, context - reply)
        terms = TermsReader(pretrained, self.adapter_weights, constrains=data.constraints)
        return Renderer(template, longest, pretrained.stop_tokens, context=context, images=self.images, terms=terms)

    @cached_property
    def adapter_weights(self) -> dict[str, str]:
        """Return the fingerprint of each adapter, by its name. That also checks that it can be served."""
        return {name: adapter.fingerprint for name, adapter in adapters_of(self.pretrained).items()}

    @cached_property
    def images(self) -> Images | None:
        """Open the store of images, if the target sees any. A server is sent token ids, which cannot carry them."""
        config = self.config
        if config.serve.launch or config.server.url or self.ends_only or not self.pretrained.sees_images:
            return None
        return Images(config.cache.path, self.pretrained, config.data.image_args, fetches=config.data.fetch_images)

    @cached_property
    def native(self) -> str | None:
        """Return the folder of the target's own head, if it has one and drafts are to be held against it."""
        if not (self.config.eval.native and has_native(self.pretrained)):
            return None
        try:
            folder = extract_native(self.pretrained, self.config.cache.path)
            require_loadable(folder, self.pretrained)
        except UserError as error:
            log.warning("Warning: the target's native head is not compared. %s", error)
            return None
        return folder

    @property
    def serve(self) -> ServeConfig:
        """Return the `serve` keys. A target that needs several GPUs for its features gets as many to be served."""
        serve = self.config.serve
        features = self.config.features
        if not (serve.launch and features.mode == "engine"):
            return serve
        return replace(serve, args=engines()[str(serve.engine)].with_devices(serve.args, features.devices or 1))

    def resolve_draft(self, draft: str) -> str:
        """Return a draft's name as it is, or for `native` the folder of the target's own head."""
        return extract_native(self.pretrained, self.config.cache.path) if is_native(draft) else draft

    @property
    def target(self) -> Target:
        """Load the target's weights. All ranks of a replica must ask at the same time."""
        require(not self.ends_only, NO_LAYERS)
        if "target" not in self._weights:
            images = self.images if self.images and self.images.used else None
            general = self.config.target.general_path
            target = Target(self.pretrained, self.runtime, ranks.target_mesh(), general=general, images=images)
            if target.is_general and self.config.eval.tree_nodes:
                raise UserError(f"{self.pretrained.name} {CHAINS_ONLY}. Unset eval.tree_nodes.")
            self._weights["target"] = target
        return self._weights["target"]

    @property
    def training_target(self) -> Target:
        """Return the target in `runtime.training_precision`, which writes what the draft learns from."""
        if "training" not in self._weights:
            self._weights["training"] = self.target.for_training()
        return self._weights["training"]

    @property
    def ends(self) -> Ends:
        """Return what a draft is built beside: the whole target, or its ends if a server has the layers."""
        if self.ends_only and "target" not in self._weights:
            self._weights["target"] = open_ends(self.pretrained, self.runtime)
        return self._weights.get("target") or self.target

    @property
    def training_ends(self) -> Ends:
        """Return the ends whose logits teach the draft."""
        return self.ends if self.ends_only else self.training_target

    @property
    def prefixes(self) -> WarmPrefixes:
        """Return where the target holds shared prefixes. A CPU keeps them, and a GPU needs the room for training."""
        fresh = WarmPrefixes(self.target)
        return self._weights.setdefault("prefixes", fresh) if self.runtime.device.type == "cpu" else fresh

    @property
    def bench(self) -> Bench:
        """Set up decoding with the target, as the `sampling` and `eval` keys say."""
        return Bench(
            self.target,
            self.config.sampling,
            self.config.eval.max_new_tokens,
            seed=self.config.seed,
            min_confidence=self.config.eval.min_confidence,
            block_verification=self.config.eval.block_verification,
            renderer=self.renderer,
            prefixes=self.prefixes if self.config.eval.prefix_cache else None,
        )

    def unload(self) -> None:
        """Free the target's memory for an engine. The target loads again when it is next used."""
        self._weights.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def enable_vision_if_needed(self, data: Data) -> None:
        """Have the target load its vision model if the prompts, which an earlier job may have read, have images."""
        if not any(part.get("with_images") for part in (data.summary, data.summary.get("eval") or {})):
            return
        if self.images is None:
            raise UserError(f"The run's prompts have images. {NO_IMAGES_SENT}")
        require(not self.config.eval.tree_nodes, f"With images, the target {CHAINS_ONLY}. Unset eval.tree_nodes.")
        self.images.used = True
        if "target" in self._weights and not self.target.images:  # It was loaded to write its own prompts.
            self.unload()

    def with_config(self, config: Config) -> Self:
        """Return inputs with other settings for the same target. They share whatever is open already."""
        inputs = copy.copy(self)
        inputs.config = config
        if _longest_reply(config) != _longest_reply(self.config):
            vars(inputs).pop("renderer", None)  # Its limit on prompts leaves room for the reply.
        return inputs

    def with_traffic(self, summary: dict[str, Any]) -> Self:
        """Return these inputs with the traffic's sampling, where the user has set none. `summary` is data.json."""
        return self.with_config(follow_traffic(self.config, summary, self.pretrained.generation_defaults))


def _longest_reply(config: Config) -> int:
    """Return the tokens that every prompt has to leave free in the context."""
    if "replies.max_new_tokens" in config.derived:  # The prompts were read first, so a long one gets a shorter reply.
        return config.eval.max_new_tokens
    return max(config.eval.max_new_tokens, config.reply_tokens)


def _read_template(name: str) -> str:
    """Read the Jinja text that `data.template` names."""
    path = Path(name).expanduser()
    text: Any = read_chat_template(path) if path.suffix.lower() == ".json" else path.read_text("utf-8-sig", "replace")
    text = text.get("default", "") if isinstance(text, dict) else text
    require("{" in text, f"data.template is {name}, which holds no Jinja template.")
    return text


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
    config = replace(config, target=inherit_target(drafts, config.target))
    return resolve_incumbent(config), list(map(Inputs(config).resolve_draft, drafts))


def resolve_incumbent(config: Config) -> Config:
    """Return the config with `eval.incumbent=native` replaced by the folder of the target's head."""
    incumbent = config.eval.incumbent and Inputs(config).resolve_draft(config.eval.incumbent)
    return replace(config, eval=replace(config.eval, incumbent=incumbent))


def inherit_target(drafts: Sequence[str], target: TargetConfig) -> TargetConfig:
    """Return `target`, or if it names no model, the one that the drafts were trained for."""
    origins = [] if target.model else list(filter(None, (origin_of(d) for d in drafts if not is_native(d))))
    weights = {origin["fingerprint"] for origin in origins}
    require(len(weights) <= 1, "The drafts have different targets. Set target.model.")
    if not origins:
        return target
    stored = origins[0].get("adapters", {})  # A draft may have come from another machine.
    adapters = {name: place for name, place in stored.items() if Path(place).is_dir() or not Path(place).is_absolute()}
    adapters |= target.adapters
    return replace(target, model=origins[0]["target"], revision=origins[0].get("revision"), adapters=adapters)
