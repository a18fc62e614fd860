"""Holds the settings of EAGLE-3, and initialises a new draft."""

from dataclasses import dataclass, replace

from transformers import LlamaConfig

from distill import require
from distill.drafters import Corpus, Drafter, Traits
from distill.drafters.eagle3.config import Eagle3Layout, Eagle3Traits, usual_taps
from distill.drafters.eagle3.model import Eagle3
from distill.drafters.layers import copy_layers, decoder_settings, require_copyable
from distill.drafters.tapped import TappedRecipe
from distill.drafters.vocab import choose_vocabulary
from distill.targets import Pretrained, Target


@dataclass
class Eagle3Recipe(TappedRecipe):
    """Builds an EAGLE-3 draft, whose head starts as the target's and stays frozen unless `train_head` is set."""

    stable_name = "distill.drafters.eagle3.Eagle3Recipe"
    family, family_traits = Eagle3, Eagle3Traits("eagle3")

    depth: int = 3
    vocab_size: int | None = 32000
    train_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        three = self.taps is None or len(self.taps) == 3
        require(three, f"drafter.taps is {self.taps}; the layout that all engines load takes three.")

    def usual_taps(self, layers: int) -> list[int]:
        return usual_taps(layers)

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        size, count = target.config.hidden_size, target.config.num_attention_heads
        require(size % count == 0, f"A Llama layer cannot have the target's {count} heads at width {size}. Use dflash.")
        require_copyable(target, self.init_layer, 1)
        return super().feature_layers(target)

    def traits(self, target: Pretrained) -> Traits:
        return replace(super().traits(target), layout=Eagle3Layout(self.feature_layers(target)))

    def new(self, target: Target, corpus: Corpus) -> Eagle3:
        config = LlamaConfig(**decoder_settings(target.config), num_hidden_layers=1, vocab_size=target.vocab_size)
        vocabulary = choose_vocabulary(corpus.documents, self.vocab_size, target.vocab_size)
        layout = Eagle3Layout(self.feature_layers(target.source))
        draft = Eagle3(config, target, layout, vocabulary).to(target.runtime.device)
        draft.calibrate(corpus, new=True)
        copy_layers(target.source, self.init_layer, [draft.midlayer])
        draft.lm_head.weight.data.copy_(target.head_weight[draft.vocabulary])
        return draft

    def freeze(self, draft: Drafter) -> None:
        draft.get_submodule("lm_head").requires_grad_(self.train_head)
