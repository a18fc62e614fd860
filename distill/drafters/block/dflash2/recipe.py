"""Holds the settings of DFlash2, and builds a draft of it: a new one, a saved one, or a saved DFlash extended."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from distill import require
from distill.drafters.base import Corpus, Drafter
from distill.drafters.block.config import BlockLayout
from distill.drafters.block.dflash2.config import Dflash2Layout, Dflash2Sizes, Dflash2Traits
from distill.drafters.block.dflash2.model import Dflash2
from distill.drafters.block.model import Block
from distill.drafters.block.recipe import DflashRecipe
from distill.drafters.checkpoint import open_draft, read_fields
from distill.drafters.traits import Traits
from distill.targets import Ends, Pretrained


@dataclass
class Dflash2Recipe(DflashRecipe):
    """Builds a DFlash2 draft. `init` may also name a DFlash draft, which then gets new parts of these sizes."""

    stable_name = "distill.drafters.block.Dflash2Recipe"
    family_traits = Dflash2Traits("dflash2")
    block_class = Dflash2

    conv_kernel_size: int = Dflash2Sizes.conv_kernel_size  # The slots that a convolution reads, its own included.
    conv_group_size: int = Dflash2Sizes.conv_group_size  # The channels that share an offset to the kernel.
    selector_rank: int = Dflash2Sizes.selector_rank
    selector_top_k: int = Dflash2Sizes.selector_top_k  # The tokens that each slot can propose.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sizes.require_positive("drafter.")

    @property
    def sizes(self) -> Dflash2Sizes:
        return Dflash2Sizes(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Dflash2Sizes)})

    @property
    def family(self) -> type[Block]:  # type: ignore[override]
        """Return the class that reads `init`, which is DFlash's for a draft that is to be extended."""
        return Block if self.init and Block.recognises(open_draft(self.init)[1]) else Dflash2

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        tokens = self.vocab_size
        sizes = self.sizes
        if pretrained := self.open_init():
            if not self.new_vocabulary:
                tokens = read_fields(pretrained).get("draft_vocab_size")
            saved = self.family.traits(pretrained, target)
            is_dspark = saved.family == "dspark"
            require(not is_dspark, "drafter.init is a dspark, which dflash2 cannot extend. Set drafter=dspark.")
            sizes = self.warm_traits(saved).layout.sizes
        size = target.config.vocab_size
        sizes.require_fit("drafter.", target.config.hidden_size, min(tokens or size, size))
        return super().feature_layers(target)

    def layout(self, taps: tuple[int, ...], mask: int) -> BlockLayout:
        return self._extend_layout(super().layout(taps, mask))

    def warm_traits(self, saved: Traits) -> Traits:
        saved = super().warm_traits(saved)
        if saved.family != "dflash":
            return saved
        layout = self._extend_layout(saved.layout)
        return Dflash2Traits("dflash2", reduced=saved.reduced, config=saved.config, layout=layout)

    def warm(self, pretrained: Pretrained, target: Ends, corpus: Corpus) -> Drafter:
        saved: Any = super().warm(pretrained, target, corpus)
        if isinstance(saved, Dflash2):
            return saved
        draft = Dflash2(saved.config, target, self._extend_layout(saved.layout), vocabulary=saved.vocabulary)
        draft.load_state_dict(draft.state_dict() | saved.state_dict())
        draft.embedding = saved.embedding
        draft.head = saved.head
        draft.mask_vector = saved.mask_vector
        return draft.to(target.runtime.device)

    def freeze(self, draft: Drafter) -> None:
        if self.family is Block:  # LoRA freezes these too, but here they have learnt nothing yet.
            for name, parameter in draft.named_parameters():
                if name.endswith(("_codebook", "base_kernel")):
                    parameter.requires_grad_()

    def _extend_layout(self, layout: BlockLayout) -> Dflash2Layout:
        return Dflash2Layout(**vars(layout), sizes=self.sizes)
