"""Holds the settings of EAGLE-3, and initialises a new draft."""

import math
from dataclasses import dataclass, field, replace

from transformers import LlamaConfig

from distill import require
from distill.drafters.base import Corpus, Drafter
from distill.drafters.eagle3.config import Eagle3Layout, Eagle3Traits, usual_taps
from distill.drafters.eagle3.heads import write_heads
from distill.drafters.eagle3.model import Eagle3
from distill.drafters.feedback import DEEP_SHARE, require_deepening
from distill.drafters.init_layer import copy_layers, require_copyable
from distill.drafters.recipe import Deepening
from distill.drafters.traits import Traits
from distill.drafters.vocab import choose_vocabulary
from distill.drafters.written import WrittenRecipe
from distill.targets import Ends, Pretrained

_MOST_DEVICES = 16  # Of an engine's tensor parallelism.
_NORM = {"absent": False, "derived": True}


@dataclass
class Eagle3Recipe(WrittenRecipe):
    """Builds an EAGLE-3 draft, whose head starts as the target's and stays frozen unless `train_head` is set."""

    stable_name = "distill.drafters.eagle3.Eagle3Recipe"
    family = Eagle3
    family_traits = Eagle3Traits("eagle3")
    takes_dialogues = True

    depth: int = field(default=3, metadata={"derived": True})  # When training begins.
    # When it ends; None for the largest of `eval.depths`.
    final_depth: int | None = field(default=None, kw_only=True, metadata={"absent": None})
    # The share of steps at `final_depth`.
    deep_share: float = field(default=DEEP_SHARE, kw_only=True, metadata={"absent": 0.0, "derived": True})
    vocab_size: int | None = field(default=32000, metadata={"derived": True})
    train_head: bool = False
    # With `heads` at None, take a number that splits among devices as the target's does.
    splittable_heads: bool = field(default=True, metadata={"absent": False})
    # EAGLE-3.1's norms, which llama.cpp does not serve: one for each tap, and the last one before the next depth.
    fc_norm: bool = field(default=False, kw_only=True, metadata=_NORM)
    norm_output: bool = field(default=False, kw_only=True, metadata=_NORM)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_deepening(self.depth, self.final_depth, self.deep_share)
        three = self.taps is None or len(self.taps) == 3
        require(three, f"drafter.taps is {self.taps}; the layout that all engines load takes three.")

    def deepening(self, decoded_depth: int) -> Deepening:
        return Deepening(self.final_depth or max(self.depth, decoded_depth), self.deep_share)

    @property
    def takes_shortlist(self) -> bool:
        return not self.train_head

    def published_taps(self, layers: int) -> list[int]:
        return usual_taps(layers)

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        require_copyable(target, self.init_layer, count=1)
        width = target.config.hidden_size
        heads = self.heads or 1
        require(self.init or width % heads == 0, f"drafter.heads is {heads}; it must divide the width, {width}.")
        if pretrained := self.open_init():
            saved = self.family.traits(pretrained, target).layout.variants
            for name, is_wanted in (("fc_norm", self.fc_norm), ("norm_output", self.norm_output)):
                fault = f"drafter.init was trained without {name}, which would undo what it has learnt."
                require(saved[name] or not is_wanted, f"{fault} Unset drafter.{name}, or train a new draft.")
        return super().feature_layers(target)

    def traits(self, target: Pretrained) -> Traits:
        return replace(super().traits(target), config=self._config(target), layout=self._layout(target))

    def _layout(self, target: Pretrained) -> Eagle3Layout:
        return Eagle3Layout(self.feature_layers(target), fc_norm=self.fc_norm, norm_output=self.norm_output)

    def _config(self, target: Pretrained) -> LlamaConfig:
        settings = self.layer_settings(target.config)
        return self.apply_window(LlamaConfig(**settings, num_hidden_layers=1, vocab_size=target.config.vocab_size))

    def usual_heads(self, most: int, width: int) -> int:
        """Return as many of the target's heads as divide the width, and split among devices as the target's do."""
        step = math.gcd(most, width, _MOST_DEVICES) if self.splittable_heads else 1
        return next(heads for heads in range(most, 0, -step) if width % heads == 0)

    def new(self, target: Ends, corpus: Corpus) -> Eagle3:
        config = self._config(target.pretrained)
        vocabulary = choose_vocabulary(corpus.documents, self.vocab_size, target.vocab_size)
        layout = self._layout(target.pretrained)
        draft = Eagle3(config, target, layout, vocabulary=vocabulary).to(target.runtime.device)
        draft.calibrate(corpus, new=True)
        copy_layers(target.pretrained, self.init_layer, [draft.midlayer])
        draft.lm_head.weight.data.copy_(target.head_weight[draft.vocabulary])
        if self.writes_heads:
            write_heads(draft, corpus)
        return draft

    def freeze(self, draft: Drafter) -> None:
        draft.get_submodule("lm_head").requires_grad_(self.train_head)
