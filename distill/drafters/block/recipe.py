"""Holds the settings of DFlash and DSpark, and initialises new drafts of both."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from transformers import Qwen3Config

from distill import require, tally
from distill.drafters.base import Corpus, Drafter
from distill.drafters.block.config import BlockLayout, BlockTraits
from distill.drafters.block.heads import write_start
from distill.drafters.block.model import Block
from distill.drafters.init_layer import copy_layers, require_copyable
from distill.drafters.traits import Traits
from distill.drafters.vocab import choose_vocabulary
from distill.drafters.written import WrittenRecipe
from distill.targets import Ends, Pretrained


@dataclass
class DflashRecipe(WrittenRecipe):
    """Builds a DFlash draft of `layers` layers, which predicts `depth` tokens in one pass."""

    stable_name = "distill.drafters.block_recipes.DflashRecipe"
    family = Block
    family_traits = BlockTraits("dflash")
    block_class: ClassVar[type[Block]] = Block  # Of a new draft.
    takes_dialogues = True

    depth: int = field(default=7, metadata={"derived": True})
    layers: int = field(default=5, metadata={"derived": True})
    mask_token_id: int | None = None  # None takes a special token that the data never uses.
    # The least length of the mask token's embedding, relative to the mean length. RoPE cannot turn a zero query, so
    # with an empty row, all masks of a block would propose the same token.
    min_mask_norm: float = field(default=0.1, kw_only=True, metadata={"absent": 0.0})

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.layers >= 1, f"drafter.layers is {self.layers}; use 1 or more.")
        require(0 <= self.min_mask_norm < 1, f"drafter.min_mask_norm is {self.min_mask_norm}; use 0 or more, below 1.")

    @property
    def layer_count(self) -> int:
        return self.layers

    def published_taps(self, layers: int) -> list[int]:
        first, last = (2, layers - 2) if layers >= 8 else (min(1, layers - 1), layers - 1)
        return sorted(set(torch.linspace(first, last, 5).round().long().tolist()))

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        mask = self.mask_token_id
        size = target.config.vocab_size
        require(mask is None or 0 <= mask < size, f"drafter.mask_token_id is {mask}; use an id below {size}.")
        require_copyable(target, self.init_layer, count=self.layers)
        return super().feature_layers(target)

    def layout(self, taps: tuple[int, ...], mask: int) -> BlockLayout:
        return BlockLayout(taps, mask, block_size=self.depth + 1)

    def traits(self, target: Pretrained) -> Traits:
        layout = self.layout(self.feature_layers(target), 0)
        return replace(super().traits(target), family=layout.family, layout=layout)

    def warm_traits(self, saved: Traits) -> Traits:
        if self.window is None:
            return saved
        is_causal = all(saved.layout.causal_layers(saved.config))
        return super().warm_traits(replace(saved, layout=replace(saved.layout, causal=is_causal)))

    def warm(self, pretrained: Pretrained, target: Ends, corpus: Corpus) -> Drafter:
        draft: Any = super().warm(pretrained, target, corpus)
        draft.layout = replace(draft.layout, block_size=self.depth if draft.layout.from_anchor else self.depth + 1)
        if self.window is not None and draft.layout.causal is None:  # Engines would go by which layers slide.
            draft.causal = [all(draft.causal)] * len(draft.causal)
            draft.layout = replace(draft.layout, causal=draft.causal[0])
        return draft

    @torch.no_grad()
    def new(self, target: Ends, corpus: Corpus) -> Block:
        settings = self.layer_settings(target.config)
        config = self.apply_window(Qwen3Config(**settings, num_hidden_layers=self.layers, vocab_size=target.vocab_size))
        mask = self._mask_token(target, corpus)
        vocabulary = choose_vocabulary(corpus.documents, self.vocab_size, target.vocab_size)
        layout = self.layout(self.feature_layers(target.pretrained), mask)
        if self.window:  # Engines would go by which layers slide.
            layout = replace(layout, causal=bool(layout.causal))
        draft = self.block_class(config, target, layout, vocabulary)
        draft.to(target.runtime.device).calibrate(corpus, new=True)
        copy_layers(target.pretrained, self.init_layer, list(draft.layers))
        if draft.layout.markov_rank:
            draft.markov_head["markov_w2"].weight.zero_()  # The head starts by changing nothing.
        if self.writes_heads:
            write_start(draft, corpus)
        return draft

    def _mask_token(self, target: Ends, corpus: Corpus) -> int:
        """Return the given mask token or choose one. Its embedding must not be empty, as an untrained one may be."""
        norms = target.embedding.weight.norm(dim=-1).float()
        is_usable = (norms >= self.min_mask_norm * norms.nanmean()).tolist()
        if self.mask_token_id is None:
            return _unused_token(target, corpus, is_usable)
        require(
            is_usable[self.mask_token_id],
            f"drafter.mask_token_id is {self.mask_token_id}, whose embedding in {target.pretrained.name} is near zero, "
            "so the draft could not tell its masks apart. Unset it.",
        )
        return self.mask_token_id


@dataclass
class DsparkRecipe(DflashRecipe):
    """Builds a DSpark draft, which adds a Markov head and an optional confidence head to DFlash."""

    stable_name = "distill.drafters.block_recipes.DsparkRecipe"
    family_traits = BlockTraits("dspark")

    markov_rank: int = 256
    confidence: bool = True  # Train the head that `eval.min_confidence` uses.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.markov_rank >= 1, f"drafter.markov_rank is {self.markov_rank}; use 1 or more, or drafter=dflash.")

    def layout(self, taps: tuple[int, ...], mask: int) -> BlockLayout:
        return BlockLayout(
            taps,
            mask,
            block_size=self.depth,
            from_anchor=True,
            markov_rank=self.markov_rank,
            confidence=self.confidence,
        )


def _unused_token(target: Ends, corpus: Corpus, is_usable: list[bool]) -> int:
    """Choose the mask token, a row of the target's embedding. Prefer a special token that the data never uses."""
    counts = tally(corpus.documents)
    used = {*counts.prompts, *counts.replies, *target.stop_tokens}
    special = [token for token in target.pretrained.tokenizer.added_tokens_decoder if token < target.vocab_size]
    ranked = (*sorted(special, reverse=True), *reversed(range(target.vocab_size)))
    candidates = [token for token in ranked if is_usable[token]]
    return next((token for token in candidates if token not in used), max(candidates))
