"""Loads a draft with its target, and generates text by speculative decoding."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from conf.compose import compose_config
from conf.keys import flatten
from conf.mistakes import user_errors
from conf.schema import Config, RuntimeConfig
from distill import Prompt, Sampler, Sampling, UserError, image_key, log, require, strip_marks
from distill.data import BadRow, Conversation, parse_chat, parse_request_fields
from distill.drafters import DEFAULT_DEPTH, Drafter, Proposer, Shape
from distill.drafters.loading import LOOKUP, load_draft, require_fitting, saved_traits
from distill.run.origin import origin_of
from distill.targets import Pretrained, Target
from eval.conditions import describe_setting, mismatches
from eval.decode import decode
from eval.inputs import Inputs, find_drafts, inherit_target
from eval.stats import accept_length
from eval.stored import inherit_sampling_and_template
from eval.with_lookup import pair_with_lookup

# The config keys that decoding depends on, by their short names.
_KEYS = {
    **{field.name: f"sampling.{field.name}" for field in fields(Sampling)},
    **{field.name: f"runtime.{field.name}" for field in fields(RuntimeConfig)},
    **{name: f"target.{name}" for name in ("model", "revision", "trust_remote_code", "general_path", "adapters")},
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
        self.draft = draft
        self.shape = shape
        self._inputs = inputs
        self._sampler = Sampler(inputs.config.sampling, inputs.config.seed, self.target.runtime.device)

    @property
    def target(self) -> Target:
        return self._inputs.target

    @property
    def depth(self) -> int:
        """Return how many tokens the draft proposes in a round."""
        return self.shape.depth

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_new_tokens: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **request: Any,
    ) -> Generation:
        """Reply to a user's text, or to chat messages. The prompt goes through the target's chat template.

        `request` holds further fields as a server takes them, such as `model`, `response_format` or `stop`.
        """
        length = self._inputs.config.eval.max_new_tokens if max_new_tokens is None else max_new_tokens
        require(isinstance(length, int) and length >= 1, f"max_new_tokens is {length!r}; use 1 or more.")
        with _DECODING, user_errors():
            ids = self._prompt_ids(prompt, tools, length, request=request)
            if image_key(ids) is not None and not self.target.images:
                log.info("Loading the target again, with its vision model.")
                self._inputs.unload()
                self.shape = replace(self.shape, nodes=0)
            verifier = self._inputs.bench.verifier
            result = decode(
                self.target, ids, length, sampler=self._sampler, draft=self.draft, shape=self.shape, verifier=verifier
            )
        spoken = [token for token in result.output_ids if token not in self.target.stop_tokens]
        return Generation(
            text=self._inputs.renderer.tokenizer.decode(spoken, skip_special_tokens=True),
            output_ids=result.output_ids,
            accept_length=accept_length([result]),
            prompt_ids=strip_marks(ids),
            rounds=result.rounds,
            seconds=result.seconds,
        )

    def _prompt_ids(self, prompt: Any, tools: Any, length: int, request: dict[str, Any]) -> Prompt:
        require(isinstance(prompt, str | list | tuple), "The prompt must be a string or a list of messages.")
        room = self.target.pretrained.context_length - length
        require(room > 0, f"The target's context holds {room + length} tokens. Lower max_new_tokens from {length}.")
        try:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            chat = parse_chat(messages, tools, self._inputs.renderer.images)
            if len(chat.messages) not in chat.openings:
                raise BadRow("the messages must include the user's, and not end with the assistant's")
            renderer = replace(self._inputs.renderer, max_tokens=room)
            conversation = Conversation(renderer.prompt(chat, len(chat.messages)), chat)
            conversation, lost = renderer.apply_terms(conversation, parse_request_fields(chat, request))
        except BadRow as reason:
            raise UserError(f"The prompt cannot be used: {reason}. {reason.fix}".strip()) from None
        require(not lost, f"Draftsmith does not apply {' and '.join(sorted(lost))}.")
        return conversation.prompt


def load(draft: str | os.PathLike[str], target: str | os.PathLike[str] | None = None, **settings: Any) -> Speculator:
    """Load a draft and its target for decoding, at the depth that the draft's run selected.

    `draft` is a run folder, a draft folder, a hub id, "lookup" or "native". `target` defaults to the model that the
    draft was trained for. `settings` are config keys by their short names, such as `temperature=0.7`, `depth=5` or
    `device="cpu"`, or by section, such as `sampling={"top_p": 0.9}`.
    """
    values = dict(_config_value(name, value) for name, value in flatten(settings).items())
    if target:
        values["target.model"] = os.fspath(target)
    with user_errors():
        config = compose_config([], values)
        name, *others = find_drafts(os.fspath(draft))
        require(not others, f"{draft} matches several drafts. Name one.")
        inputs = Inputs(replace(config, target=inherit_target([name], config.target)))
        require(inputs.config.target.model, f"{draft} names no target. Pass target=<model>.")
        name = inputs.resolve_draft(name)
        inputs = inputs.with_config(inherit_sampling_and_template(name, inputs.config)).with_traffic({})

        shape = _override_shape(_selected_shape(name, inputs.pretrained), config)
        _warn_of_mismatches(name, inputs)
        proposer = load_draft(name, inputs.target)
        if inputs.target.is_general:
            shape = replace(shape, nodes=0)  # The run may have selected a tree.
        if config.eval.with_lookup and isinstance(proposer, Drafter):
            require(not config.eval.tree_nodes, "with_lookup proposes chains. Leave nodes unset.")
            depth = shape.depth
            if not config.is_given("eval.depths"):  # The pair ends its chains by itself, so it may go deep.
                depth = max(depth, saved_traits(name, inputs.pretrained).max_depth or max(config.eval.depths))
            return Speculator(inputs, pair_with_lookup(inputs.bench, name, proposer, depth=depth), Shape(depth))
        return Speculator(inputs, proposer, shape)


def _config_value(name: str, value: Any) -> tuple[str, Any]:
    """Translate a setting of `load` to a config key and its value."""
    first, dot, rest = name.partition(".")
    key = _KEYS.get(first, first) + dot + rest
    is_known = any(f"{key}.".startswith(f"{each}.") for each in _KEYS.values())
    require(is_known, f"There is no setting {name} for decoding. The settings are: {', '.join(_KEYS)}.")
    if key not in ("eval.depths", "eval.tree_nodes"):
        return key, value
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    require(len(sizes) <= 1, f"{name} is {value}; use one value.")
    if key == "eval.tree_nodes" and not any(sizes):  # A tree of no nodes is a chain.
        return key, []
    return key, sizes


def _selected_shape(draft: str, target: Pretrained) -> Shape:
    """Return the shape that the draft's run selected, or else a chain as deep as the draft was built for."""
    if draft == LOOKUP:
        return Shape(DEFAULT_DEPTH)
    require_fitting(draft, target)
    selected = (origin_of(draft) or {}).get("selected")
    if not selected:
        return Shape(saved_traits(draft, target).max_depth or DEFAULT_DEPTH)
    return Shape(selected["depth"], selected.get("min_confidence", 0.0), selected.get("nodes", 0))


def _override_shape(shape: Shape, config: Config) -> Shape:
    """Replace those parts of a shape that the user has set."""
    if config.is_given("eval.depths"):
        shape = replace(shape, depth=config.eval.depths[-1])
    if config.is_given("eval.tree_nodes"):
        shape = replace(shape, nodes=max(config.eval.tree_nodes, default=0))
    if config.is_given("eval.min_confidence"):
        shape = replace(shape, min_confidence=config.eval.min_confidence)
    return shape


def _warn_of_mismatches(draft: str, inputs: Inputs) -> None:
    """Warn if the target or the chat template is not the draft's own. Other sampling is the caller's choice."""
    origin = origin_of(draft) or {}
    compared = {"target", "fingerprint", "adapters", "template", "template_args"}
    trained_with = {key: value for key, value in origin.items() if key in compared}
    for warning in mismatches(trained_with, describe_setting(inputs), longest=0):
        log.warning("Warning: %s", warning)
