"""Builds a walking drafter: a new one, a saved one, or a saved DFlash extended."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from distill import require
from distill.drafters.base import Corpus, Drafter
from distill.drafters.block.config import BlockLayout
from distill.drafters.block.model import Block
from distill.drafters.block.recipe import DflashRecipe
from distill.drafters.block.walk_config import WalkLayout, WalkTraits
from distill.drafters.checkpoint import open_draft, read_fields
from distill.drafters.traits import Traits
from distill.targets import Ends, Pretrained


@dataclass
class WalkRecipe(DflashRecipe):
    """Builds a draft that adds parts to DFlash. `init` may also name a DFlash draft, which then gets new ones."""

    family_traits: ClassVar[WalkTraits]
    bare_parameters: ClassVar[tuple[str, ...]]  # How the names of those end that it adds outside linear layers.

    @abstractmethod
    def extend_layout(self, layout: BlockLayout) -> WalkLayout:
        """Add the family's sizes to the layout of a DFlash."""

    @property
    def family(self) -> type[Block]:  # type: ignore[override]
        """Return the class that reads `init`, which is DFlash's for a draft that is to be extended."""
        return Block if self.init and Block.recognises(open_draft(self.init)[1]) else self.block_class

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        tokens = self.vocab_size
        taps = super().feature_layers(target)
        layout: Any = self.layout(taps, 0)
        if pretrained := self.open_init():
            if not self.new_vocabulary:
                tokens = read_fields(pretrained).get("draft_vocab_size")
            saved = self.family.traits(pretrained, target)
            fault = f"drafter.init is a {saved.family}, which {layout.family} cannot extend."
            require(saved.family in ("dflash", layout.family), f"{fault} Set drafter={saved.family}.")
            layout = self.warm_traits(saved).layout
        size = target.config.vocab_size
        layout.sizes.require_fit("drafter.", target.config.hidden_size, min(tokens or size, size))
        return taps

    def layout(self, taps: tuple[int, ...], mask: int) -> BlockLayout:
        return self.extend_layout(super().layout(taps, mask))

    def warm_traits(self, saved: Traits) -> Traits:
        saved = super().warm_traits(saved)
        if saved.family != "dflash":
            return saved
        layout = self.extend_layout(saved.layout)
        return replace(self.family_traits, reduced=saved.reduced, config=saved.config, layout=layout)

    def warm(self, pretrained: Pretrained, target: Ends, corpus: Corpus) -> Drafter:
        saved: Any = super().warm(pretrained, target, corpus)
        if self.family is not Block:
            return saved
        layout = self.extend_layout(saved.layout)
        draft = self.block_class(saved.config, target, layout, vocabulary=saved.vocabulary)
        draft.load_state_dict(draft.state_dict() | saved.state_dict())
        draft.embedding = saved.embedding
        draft.head = saved.head
        draft.mask_vector = saved.mask_vector
        return draft.to(target.runtime.device)

    def freeze(self, draft: Drafter) -> None:
        if self.family is Block:  # LoRA freezes these too, but here they have learnt nothing yet.
            for name, parameter in draft.named_parameters():
                if name.endswith(self.bare_parameters):
                    parameter.requires_grad_()
