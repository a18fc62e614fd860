"""Holds the settings of DFlash2."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from distill.drafters.base import Corpus, Drafter
from distill.drafters.block.config import BlockLayout
from distill.drafters.block.dflash2.config import Dflash2Layout, Dflash2Sizes, Dflash2Traits
from distill.drafters.block.dflash2.model import Dflash2
from distill.drafters.block.walk_recipe import WalkRecipe
from distill.targets import Ends


@dataclass
class Dflash2Recipe(WalkRecipe):
    """Builds a DFlash2 draft. `init` may also name a DFlash draft, which then gets new parts of these sizes."""

    stable_name = "distill.drafters.block.Dflash2Recipe"
    family_traits = Dflash2Traits("dflash2")
    block_class = Dflash2
    bare_parameters = ("_codebook", "base_kernel")

    conv_kernel_size: int = Dflash2Sizes.conv_kernel_size  # The slots that a convolution reads, its own included.
    conv_group_size: int = Dflash2Sizes.conv_group_size  # The channels that share an offset to the kernel.
    selector_rank: int = Dflash2Sizes.selector_rank
    selector_top_k: int = Dflash2Sizes.selector_top_k  # The tokens that each slot can propose.
    # Whether the selector also learns a label that is no candidate, in place of the last one. It can never choose it.
    force_label: bool = field(default=False, metadata={"absent": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sizes.require_positive("drafter.")

    @property
    def sizes(self) -> Dflash2Sizes:
        return Dflash2Sizes(**{each.name: getattr(self, each.name) for each in dataclasses.fields(Dflash2Sizes)})

    def extend_layout(self, layout: BlockLayout) -> Dflash2Layout:
        return Dflash2Layout(**vars(layout), sizes=self.sizes)

    def build(self, target: Ends, corpus: Corpus) -> Drafter:
        draft: Any = super().build(target, corpus)
        draft.forces_label = self.force_label
        return draft
