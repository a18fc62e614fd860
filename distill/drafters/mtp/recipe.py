"""Holds the settings for fine-tuning the MTP head that a target ships with."""

from dataclasses import dataclass, field

from distill import require
from distill.drafters.base import Corpus
from distill.drafters.feedback import DEEP_SHARE, require_deepening
from distill.drafters.mtp.config import MtpTraits
from distill.drafters.mtp.model import Mtp
from distill.drafters.recipe import Deepening, Recipe
from distill.drafters.traits import Traits
from distill.targets import FINAL, Ends, Pretrained


@dataclass
class MtpRecipe(Recipe):
    """Starts from the target's own head, or from `init`. The embedding and the output head stay the target's."""

    stable_name = "distill.drafters.mtp.MtpRecipe"
    family = Mtp
    family_traits = MtpTraits("mtp")
    takes_dialogues = True

    depth: int = 3  # When training begins.
    # When it ends; None for the largest of `eval.depths`.
    final_depth: int | None = field(default=None, kw_only=True, metadata={"absent": None})
    # The share of steps at `final_depth`.
    deep_share: float = field(default=DEEP_SHARE, kw_only=True, metadata={"absent": 0.0})

    def __post_init__(self) -> None:
        super().__post_init__()
        require_deepening(self.depth, self.final_depth, self.deep_share)
        require(self.vocab_size is None, "Engines give an MTP head the target's vocabulary. Unset drafter.vocab_size.")

    @property
    def default_lr(self) -> float:
        return 1e-3 if self.lora_rank else 1e-4

    @property
    def is_pretrained(self) -> bool:
        return True

    def deepening(self, decoded_depth: int) -> Deepening:
        return Deepening(self.final_depth or max(self.depth, decoded_depth), self.deep_share)

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        self.traits(target)  # Refuses a target that has no head.
        return (FINAL,)

    def traits(self, target: Pretrained) -> Traits:
        return Mtp.traits(self.open_init() or target.base or target, target)

    def new(self, target: Ends, corpus: Corpus) -> Mtp:
        return Mtp.load(target.pretrained.base or target.pretrained, target)
