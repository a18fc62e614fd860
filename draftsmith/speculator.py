"""Loads a draft with its target, and generates text by speculative decoding."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from conf.runs import flatten
from conf.schema import RuntimeConfig
from distill import Sampler, Sampling, UserError, image_key, log, read_json, require, unmarked
from distill.data.conversation import Chat, Prompt
from distill.data.messages import message_of, tools_of
from distill.data.pictures import RowImages
from distill.data.rows import BadRow
from distill.drafters import DEFAULT_DEPTH, Drafter, Proposer, Shape, open_draft
from distill.drafters.loading import LOOKUP, load_draft, require_fitting, saved_traits
from distill.run.origin import origin_of
from distill.targets import Pretrained
from draftsmith.configs import compose_config, user_errors
from eval.conditions import mismatches, setting
from eval.decode import decode
from eval.inputs import Inputs, find_drafts, target_for
from eval.stats import accept_length
from eval.stored import with_settings_of
from eval.with_lookup import with_lookup

# The config keys that decoding depends on, by their short names.
_KEYS = {
    **{field.name: f"sampling.{field.name}" for field in fields(Sampling)},
    **{field.name: f"runtime.{field.name}" for field in fields(RuntimeConfig)},
    **{name: f"target.{name}" for name in ("model", "revision", "trust_remote_code", "general_path")},
    **{name: f"eval.{name}" for name in ("max_new_tokens", "min_confidence", "block_verification", "with_lookup")},
    **{name: f"data.{name}" for name in ("template", "template_args", "image_args", "fetch_images")},
    "cache_dir": "cache.dir",
    "depth": "eval.depths",
    "nodes": "eval.tree_nodes",
    "seed": "seed",
}
_DECODING = threading.Lock()  # Caches, kernels' scratch space and CUDA graphs serve one reply at a time.


@dataclass(frozen=True)
class Generation:
    """One reply."""

    text: str  # Without special tokens.
    output_ids: list[int]  # With the stop token, if the reply ended by itself.
    accept_length: float  # Tokens gained per verification by the target.
    prompt_ids: list[int]
    rounds: list[int]  # The tokens that each verification emitted.
    seconds: float


class Speculator:
    """A draft with its target, ready to decode. Threads take turns. `draftsmith.load` builds it."""

    def __init__(self, inputs: Inputs, draft: Proposer, shape: Shape) -> None:
        self.target = inputs.target
        self.draft = draft
        self.shape = shape
        self._bench = inputs.bench
        self._inputs = inputs
        self._renderer = inputs.renderer
        self._sampler = Sampler(inputs.config.sampling, inputs.config.seed, self.target.runtime.device)

    @property
    def depth(self) -> int:
        """Return how many tokens the draft proposes in a round."""
        return self.shape.depth

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_new_tokens: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> Generation:
        """Reply to a user's text, or to chat messages. The prompt goes through the target's chat template."""
        length = self._bench.max_new_tokens if max_new_tokens is None else max_new_tokens
        require(isinstance(length, int) and length >= 1, f"max_new_tokens is {length!r}; use 1 or more.")
        with _DECODING, user_errors():
            ids = self._prompt_ids(prompt, tools, length)
            if image_key(ids) is not None and not self.target.images:
                log.info("Loading the target again, with its vision model.")
                del self.target, self._bench
                self._inputs.unload()
                self.target = self._inputs.target
                self._bench = self._inputs.bench
                self.shape = replace(self.shape, nodes=0)
            result = decode(self.target, ids, length, self._sampler, self.draft, self.shape, self._bench.verifier)
        spoken = [token for token in result.output_ids if token not in self.target.stop_tokens]
        text = self._renderer.tokenizer.decode(spoken, skip_special_tokens=True)
        prompt_ids = unmarked(ids)
        return Generation(text, result.output_ids, accept_length([result]), prompt_ids, result.rounds, result.seconds)

    def _prompt_ids(self, prompt: Any, tools: Any, length: int) -> Prompt:
        require(isinstance(prompt, str | list | tuple), "The prompt must be a string or a list of messages.")
        room = self.target.pretrained.context_length - length
        require(room > 0, f"The target's context holds {room + length} tokens. Lower max_new_tokens from {length}.")
        try:
            given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if images := self._renderer.images:
                given = RowImages(images, Path(), {}).taken_from(list(given))
            chat = Chat(list(map(message_of, given)), tools=tools_of(tools and list(tools)))
            if len(chat.messages) not in chat.openings:
                raise BadRow("the messages must include the user's, and not end with the assistant's")
            return replace(self._renderer, max_tokens=room).prompt(chat, len(chat.messages))
        except BadRow as reason:
            raise UserError(f"The prompt cannot be used: {reason}. {reason.fix}".strip()) from None


def load(draft: str | os.PathLike[str], target: str | os.PathLike[str] | None = None, **settings: Any) -> Speculator:
    """Load a draft and its target for decoding, at the depth that the draft's run selected.

    `draft` is a run folder, a draft folder, a hub id, "lookup" or "native". `target` defaults to the model that the
    draft was trained for. `settings` are config keys by their short names, such as `temperature=0.7`, `depth=5` or
    `device="cpu"`, or by section, such as `sampling={"top_p": 0.9}`.
    """
    values = dict(map(_setting, flatten(settings).items())) | ({"target.model": os.fspath(target)} if target else {})
    with user_errors():
        config = compose_config([], values)
        name, *others = find_drafts(os.fspath(draft))
        require(not others, f"{draft} matches several drafts. Name one.")
        inputs = Inputs(replace(config, target=target_for([name], config.target)))
        require(inputs.config.target.model, f"{draft} names no target. Pass target=<model>.")
        name = inputs.resolved(name)
        inputs.config = with_settings_of(name, inputs.config)
        inputs.follow_traffic({})
        asked: dict[str, dict[str, Any]] = {
            "eval.depths": {"depth": config.eval.depths[-1]},
            "eval.tree_nodes": {"nodes": max(config.eval.tree_nodes, default=0)},
            "eval.min_confidence": {"min_confidence": config.eval.min_confidence},
        }
        shape = _selected_shape(name, inputs.pretrained)
        for key in asked.keys() & values.keys():
            shape = replace(shape, **asked[key])
        origin = origin_of(name) or {}
        trained_with = {
            key: origin[key] for key in origin.keys() & {"target", "fingerprint", "template", "template_args"}
        }
        for warning in mismatches(trained_with, setting(inputs.bench), 0):
            log.warning("Warning: %s", warning)
        proposer = load_draft(name, inputs.target)
        shape = replace(shape, nodes=0) if inputs.target.is_general else shape  # The run may have selected a tree.
        if config.eval.with_lookup and isinstance(proposer, Drafter):
            require(not config.eval.tree_nodes, "with_lookup proposes chains. Leave nodes unset.")
            deepest = max(shape.depth, saved_traits(name, inputs.pretrained).max_depth or max(config.eval.depths))
            shape = Shape(shape.depth if "eval.depths" in values else deepest)  # The pair ends its chains by itself.
            proposer = with_lookup(inputs.bench, name, proposer, shape.depth)
        return Speculator(inputs, proposer, shape)


def _setting(item: tuple[str, Any]) -> tuple[str, Any]:
    """Translate a setting of `load` to a config key and its value."""
    first, dot, rest = item[0].partition(".")
    value = item[1]
    key = _KEYS.get(first, first) + dot + rest
    known = any(f"{key}.".startswith(f"{each}.") for each in _KEYS.values())
    require(known, f"There is no setting {item[0]} for decoding. The settings are: {', '.join(_KEYS)}.")
    if key in ("eval.depths", "eval.tree_nodes"):
        sizes = list(value) if isinstance(value, list | tuple) else [value]
        require(len(sizes) <= 1, f"{item[0]} is {value}; use one value.")
        value = [size for size in sizes if size or key == "eval.depths"]
    return key, value


def _selected_shape(draft: str, target: Pretrained) -> Shape:
    """Return the shape that the draft's run selected, or else a chain as deep as the draft was built for."""
    if draft == LOOKUP:
        return Shape(DEFAULT_DEPTH)
    require_fitting(draft, target)
    selected = (origin_of(draft) or {}).get("selected")
    folder = Path(open_draft(draft)[0].name).expanduser()
    if not selected and folder.name == "best" and (folder.parent / "selection.json").exists():
        selected = read_json(folder.parent / "selection.json")  # Where a run of format version 1 may have it alone.
    if not selected:
        return Shape(saved_traits(draft, target).max_depth or DEFAULT_DEPTH)
    return Shape(selected["depth"], selected.get("min_confidence", 0.0), selected.get("nodes", 0))
