"""Holds the settings of DSpine, and starts the transfer space of a draft that has none yet."""

from dataclasses import dataclass, replace
from typing import Any

from distill import require
from distill.drafters.base import Corpus, Drafter
from distill.drafters.block.config import BlockLayout
from distill.drafters.block.dspine.config import DspineLayout, DspineSizes, DspineTraits
from distill.drafters.block.dspine.model import Dspine
from distill.drafters.block.model import Block
from distill.drafters.block.walk_recipe import WalkRecipe
from distill.targets import Ends, Pretrained


@dataclass
class DspineRecipe(WalkRecipe):
    """Builds a DSpine draft. `init` may also name a DFlash draft, which keeps its attention and gets an injection."""

    stable_name = "distill.drafters.block.dspine.DspineRecipe"
    family_traits = DspineTraits("dspine")
    block_class = Dspine
    bare_parameters = ("gate_bias",)

    transfer_dim: int | None = None  # The size of a feature. None for 1,024, or the target's width if that is less.
    message_dim: int = DspineSizes.message_dim
    transition_top_k: int = DspineSizes.transition_top_k  # The tokens that each slot can propose.

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("transfer_dim", "message_dim", "transition_top_k"):
            size = getattr(self, name)
            require(size is None or size >= 1, f"drafter.{name} is {size}; use 1 or more.")

    def layout(self, taps: tuple[int, ...], mask: int) -> BlockLayout:
        return replace(super().layout(taps, mask), causal=True)

    def extend_layout(self, layout: BlockLayout) -> DspineLayout:
        sizes = DspineSizes(self.transfer_dim or 0, self.message_dim, self.transition_top_k)
        return DspineLayout(**vars(layout), sizes=sizes)

    def new(self, target: Ends, corpus: Corpus) -> Block:
        draft: Any = super().new(target, corpus)
        draft.start_transfer_space(target, first=draft.bigram_rank if self.writes_heads else 0)
        return draft

    def warm(self, pretrained: Pretrained, target: Ends, corpus: Corpus) -> Drafter:
        draft: Any = super().warm(pretrained, target, corpus)
        if self.family is Block:
            draft.start_transfer_space(target)
        return draft
