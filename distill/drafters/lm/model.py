"""Loads a standalone language model, and runs it as a draft."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from distill import Batch, Sampler, read_json, require, shared_length, write_json
from distill.checksums import add_checksums
from distill.drafters.base import Drafter, Unroll, cast_parameters, merged_copy
from distill.drafters.lm.config import VOCABULARY_FILE, LmTraits
from distill.drafters.proposal import Level, Proposal, Shape
from distill.drafters.vocab import require_same_tokens
from distill.files import FORMAT_VERSION
from distill.runtime import IMPLEMENTATION, CachedStep, PackedStep, Step
from distill.targets import Ends, Pretrained, after_head, decoder_layers, linear_of
from distill.targets.outline import Outline
from distill.targets.pretrained import text_decoder
from distill.targets.support import require_supported, why_general
from distill.targets.tables import resize_tables


def require_standalone(pretrained: Pretrained) -> None:
    """Refuse a model that cannot be a draft: it has to run on the static cache, with weights that can train."""
    require_supported(pretrained)
    reason = why_general(pretrained.config)
    require(not reason, f"{pretrained.name} cannot be a standalone draft, since {reason}. Choose another drafter=.")


def load_model(pretrained: Pretrained, target: Ends, layers: int | None = None) -> Any:
    """Load a model in fp32, keeping `layers` of its layers, spread evenly from first to last."""
    if target.head_weight.is_meta:  # A plan on paper reads no weights.
        pretrained = Outline.of(pretrained)
    model = pretrained.load(attention=IMPLEMENTATION)
    if layers is not None and layers < model.config.get_text_config().num_hidden_layers:
        _keep_layers(model, layers)
        fix = "Name a small sibling in drafter.model, or choose another drafter=."
        require(_is_described(model), f"The config of {pretrained.name} cannot describe {layers} of its layers. {fix}")
    cast_parameters(model, torch.float32)
    resize_tables(model, target.vocab_size)  # Only padding differs, and vLLM wants equal sizes.
    return model


def _keep_layers(model: Any, count: int) -> None:
    """Delete all but `count` of a model's layers, and make its config agree."""
    config = model.config.get_text_config()
    kept = torch.linspace(0, config.num_hidden_layers - 1, count).round().long().tolist()
    stack = decoder_layers(text_decoder(model))
    for index in sorted(set(range(len(stack))) - set(kept), reverse=True):
        del stack[index]
    for index, layer in enumerate(stack):
        for module in layer.modules():
            if hasattr(module, "layer_idx"):
                module.layer_idx = index
    for name, values in vars(config).items():  # Such as layer_types and no_rope_layers.
        if "layer" in name and isinstance(values, list) and len(values) == config.num_hidden_layers:
            setattr(config, name, [values[index] for index in kept])
    config.num_hidden_layers = count


def _is_described(model: Any) -> bool:
    """Return whether a model's config builds the same model. It may not, where layers differ by their place."""
    try:
        with torch.device("meta"):
            rebuilt = type(model)(type(model.config).from_dict(model.config.to_dict()))
    except (ValueError, LookupError, StrictDataclassError):
        return False
    ours, theirs = ({name: x.shape for name, x in each.state_dict().items()} for each in (model, rebuilt))
    return ours == theirs


class Lm(Drafter):
    """Drafts with an ordinary language model that has the target's tokenizer. It reads no taps."""

    replays_bundles = True
    is_fallback = True  # Some published drafts that read the target's layers are named like language models too.

    def __init__(self, model: Any, pretrained: Pretrained, target: Ends, vocabulary: Tensor) -> None:
        super().__init__(target, (), vocabulary)
        self.model = model
        self.pretrained = pretrained
        self.config = model.config.get_text_config()
        self.reduced = len(vocabulary) < target.vocab_size
        has_rope = bool(getattr(self.config, "rope_parameters", None))
        self.last_position = None if has_rope else pretrained.context_length - 1

    def unroll(self, batch: Batch, features: Tensor, depth: int) -> Unroll:
        """Unroll all depths in one causal pass, since the model's state depends on tokens alone."""
        chain, valid = batch.chain(depth)
        states = self._states(PackedStep(batch.lengths, batch.segments), batch.tokens[None], batch.positions[None])
        return Unroll(states[0][chain], valid)

    def _states(self, step: Step, tokens: Tensor, positions: Tensor) -> Tensor:
        """Run tokens [rows, width]. In a model with a table of positions, those past its end take its last row."""
        if self.last_position is not None:
            positions = positions.clamp(max=self.last_position)
        return text_decoder(self.model)(tokens, position_ids=positions, use_cache=False, step=step).last_hidden_state

    def logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        return after_head(self.config, F.linear(states, *self._head_rows()) if self.reduced else head(states))

    def change_vocabulary(self, vocabulary: Tensor, target: Ends) -> None:
        self.vocabulary = vocabulary  # The head is whole, so it has a row for any token.
        self.reduced = len(vocabulary) < target.vocab_size

    def blocks(self) -> list[torch.nn.Module]:
        return list(decoder_layers(text_decoder(self.model)))

    def _head_rows(self) -> tuple[Tensor, Tensor | None]:
        head = self.model.get_output_embeddings()
        return head.weight[self.vocabulary], None if head.bias is None else head.bias[self.vocabulary]

    def start(self, tokens: Sequence[int], features: Tensor) -> "LmDrafting":
        return LmDrafting(self, tokens)

    def forward_cached(self, step: CachedStep, tokens: Tensor) -> tuple[Tensor]:
        return (self._states(step, tokens, step.positions),)

    def prepare_for_inference(self) -> Self:
        if self.reduced:
            self.model.set_output_embeddings(linear_of(*self._head_rows()))
            self.reduced = False
        return super().prepare_for_inference()

    def save(self, folder: Path) -> None:
        """Write an ordinary checkpoint with the whole head. A reduced vocabulary goes beside it; engines ignore it."""
        model = merged_copy(self).model
        cast_parameters(model, self.runtime.dtype)
        model.save_pretrained(folder)
        add_checksums(folder)
        self.pretrained.copy_tokenizer(folder)
        if self.reduced:
            write_json(folder / VOCABULARY_FILE, {"format_version": FORMAT_VERSION, "ids": self.vocabulary.tolist()})

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        is_model = any(name.endswith(endings) for name in config.get("architectures") or ())
        return is_model and "speculators_config" not in config

    @classmethod
    def traits(cls, pretrained: Pretrained, target: Pretrained) -> LmTraits:
        require_same_tokens(pretrained, target)
        return LmTraits("lm", reduced=pretrained.file(VOCABULARY_FILE) is not None, config=pretrained.config)

    @classmethod
    def load(cls, pretrained: Pretrained, target: Ends) -> Self:
        require_standalone(pretrained)
        require_same_tokens(pretrained, target.pretrained)
        listed = pretrained.file(VOCABULARY_FILE)
        ids = read_json(listed, FORMAT_VERSION)["ids"] if listed else range(target.vocab_size)
        vocabulary = torch.tensor([token for token in ids if token < target.vocab_size])
        return cls(load_model(pretrained, target), pretrained, target, vocabulary).to(target.runtime.device)


class LmDrafting:
    """Drafts for one sequence. The accepted tokens of a chain stay in the cache from when they were proposed."""

    def __init__(self, draft: Lm, tokens: Sequence[int]) -> None:
        self.draft = draft
        self.cache = draft.caches.lend(self)
        self.tokens = list(tokens)
        self.cached = 0
        self.guesses: Tensor | None = None  # Proposed tokens that the cache holds after the first `cached`.
        self.catch_up()

    def catch_up(self) -> None:
        self._read(len(self.tokens) - 1)

    def propose(self, shape: Shape, sampler: Sampler) -> Proposal:
        def logits_at(level: Level) -> Tensor:
            if level.depth == 0:
                states = self._read(len(self.tokens))[:, -1:]
            else:
                tokens = level.tokens[None]
                start = [self.cached + level.offset]
                (states,) = self.cache.run(self.draft.forward_cached, tokens, start=start, visible=level.visible)
            return self.draft.logits(states[0], level.tokens)

        proposal = self.draft.grow(self.tokens[-1], shape, sampler, logits_at=logits_at)
        self.guesses = None if shape.nodes else proposal.tokens[:-1]  # A tree's accepted branch is read again.
        return proposal

    def commit(self, tokens: Sequence[int], features: Tensor) -> None:
        if self.guesses is not None:
            self.cached += shared_length(self.guesses.tolist(), tokens[:-1])
        self.tokens = [*self.tokens, *tokens]
        self.guesses = None

    def _read(self, end: int) -> Tensor:
        tokens = torch.tensor([self.tokens[self.cached : end]], device=self.draft.runtime.device)
        (states,) = self.cache.run(self.draft.forward_cached, tokens, start=[self.cached])
        self.cached = end
        return states
