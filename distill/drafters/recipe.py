"""Defines the recipe, which builds the draft that training starts from: a new one, or a saved one."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch

from distill import require
from distill.drafters.base import Corpus, Drafter, recognising_classes
from distill.drafters.checkpoint import open_draft, weight_files
from distill.drafters.layers import add_lora, decoder_settings, hidden_linears
from distill.drafters.traits import Traits
from distill.drafters.vocab import choose_vocabulary, refreshed_vocabulary
from distill.targets import Ends, Pretrained


def _kept_vocabulary(stored: dict[str, Any]) -> bool | None:
    """Return the value under which a run from before `drafter.new_vocabulary` has the vocabulary that it began with."""
    return False if stored.get("drafter.init") else None


class Deepening(NamedTuple):
    """Says how training ends: the last `share` of its steps are unrolled to `depth`."""

    depth: int  # The tokens after an anchor that training predicts.
    share: float


@dataclass
class Recipe(ABC):
    """Holds a family's settings, and builds a draft from them. A YAML file in conf/drafter names it as `_target_`."""

    family_traits: ClassVar[Traits | None] = None  # Names the family, and says which engines serve it.
    takes_dialogues: ClassVar[bool] = False  # Whether its `unroll` knows the branches in a `Batch`.

    depth: int = 1
    vocab_size: int | None = None  # The tokens that the draft can propose; None for all.
    init: str | None = None  # A saved draft to start from, whose taps and sizes are kept.
    lora_rank: int = 0  # 0 trains in full.
    # With `init`: true chooses `vocab_size` tokens anew, false keeps the saved ones, and None goes by their coverage.
    new_vocabulary: bool | None = field(default=None, kw_only=True, metadata={"absent": _kept_vocabulary})
    # The share of the reply tokens that a new vocabulary must then add to replace the saved one.
    vocabulary_gain: float = field(default=0.1, kw_only=True, metadata={"absent": 0.1})

    def __post_init__(self) -> None:
        require(self.depth >= 1, f"drafter.depth is {self.depth}; use 1 or more.")
        size = self.vocab_size
        require(size is None or size >= 2, f"drafter.vocab_size is {size}; use 2 or more, or null for all tokens.")
        require(self.lora_rank >= 0, f"drafter.lora_rank is {self.lora_rank}; use 0 (train in full) or more.")

    @property
    @abstractmethod
    def family(self) -> type[Drafter]: ...

    @property
    @abstractmethod
    def default_lr(self) -> float:
        """Return the peak learning rate. A shipped family with taps gets a rate by its width in place of this one."""

    @abstractmethod
    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        """Return the taps. This runs before any weights load, so it is also the place to refuse a target."""

    @abstractmethod
    def new(self, target: Ends, corpus: Corpus) -> Drafter:
        """Build a new draft, as a trainable fp32 module on the target's device."""

    def traits(self, target: Pretrained) -> Traits:
        """Describe the new draft that these settings would give."""
        return replace(self.family_traits or Traits(self.family.__name__), reduced=self.reduces(target))

    def layer_settings(self, target: Any) -> dict[str, Any]:
        """Return the sizes of a new draft's layers, given the target's config. By default they are the target's."""
        return decoder_settings(target)

    @property
    def layer_count(self) -> int:
        """Return about how many layers of those sizes the draft has."""
        return 1

    @property
    def is_pretrained(self) -> bool:
        """Return whether training starts from weights that predict tokens already."""
        return self.init is not None

    @property
    def takes_shortlist(self) -> bool:
        """Return whether `train.shortlist` applies, for which the draft needs a `frozen_head_weight`."""
        return False

    def reduces(self, target: Pretrained) -> bool:
        """Return whether `vocab_size` leaves out some of the target's tokens."""
        return (self.vocab_size or math.inf) < target.config.vocab_size

    def for_engine(self, engine: str, target: Pretrained, corpus: Corpus) -> Self:
        """Return these settings with the defaults that depend on the serving engine filled in."""
        return self

    def continued(self, draft: str) -> Self:
        """Return the settings that train on from a draft that these have made. Its vocabulary follows the replies."""
        return replace(self, init=draft, new_vocabulary=None, vocabulary_gain=0.0)

    def for_resuming(self) -> Self:
        """Return a recipe for the same draft that may skip costly first values of the weights that train."""
        return self

    def warm_traits(self, saved: Traits) -> Traits:
        """Describe the draft that `warm` would make of a saved one."""
        return saved

    def deepening(self, decoded_depth: int) -> Deepening:
        """Return how training ends for a draft that will propose `decoded_depth` tokens. Most families keep `depth`."""
        return Deepening(self.depth, share=0.0)

    def warm(self, pretrained: Pretrained, target: Ends, corpus: Corpus) -> Drafter:
        """Load a saved draft to train further, as a trainable fp32 module on the target's device."""
        return self.family.load(pretrained, target)

    def freeze(self, draft: Drafter) -> None:  # noqa: B027  Most families train all that they own.
        """Freeze the heads and embeddings that should not train."""

    def build(self, target: Ends, corpus: Corpus) -> Drafter:
        """Build the draft that training starts from."""
        if pretrained := self.open_init():
            draft = self.warm(pretrained, target, corpus)
            self._fit_vocabulary(draft, target, corpus)
        else:
            draft = self.new(target, corpus)
        if self.lora_rank:
            add_lora(draft, self.lora_rank, list(hidden_linears(draft)))
        self.freeze(draft)
        return draft

    def _fit_vocabulary(self, draft: Drafter, target: Ends, corpus: Corpus) -> None:
        """Give a saved draft the vocabulary that `new_vocabulary` asks for."""
        learnt = draft.vocabulary.cpu()
        if self.new_vocabulary:
            vocabulary = choose_vocabulary(corpus.documents, self.vocab_size, target.vocab_size, learnt=learnt)
        elif self.new_vocabulary is None and len(learnt) < target.vocab_size:
            vocabulary = refreshed_vocabulary(corpus.documents, learnt, target.vocab_size, gain=self.vocabulary_gain)
        else:
            return
        if torch.equal(vocabulary, learnt):
            return
        try:
            draft.change_vocabulary(vocabulary.to(draft.vocabulary.device), target)
        except NotImplementedError:
            fault = f"A saved {type(draft).__name__} cannot take another vocabulary."
            require(not self.new_vocabulary, f"{fault} Unset drafter.vocab_size, or train a new draft.")

    def origin(self, target: Pretrained) -> Pretrained | None:
        """Return the checkpoint whose weights the draft starts from, if any."""
        return self.open_init()

    def keys_needing_layers(self, target: Pretrained) -> list[str]:
        """List the settings under which a new draft copies the target's layers, which a server cannot hand over."""
        return []

    def open_init(self) -> Pretrained | None:
        """Return the saved draft that `init` names, if any, and refuse one of another family."""
        if self.init is None:
            return None
        pretrained, config = open_draft(self.init)
        kind = config.get("architectures")
        fits = self.family in recognising_classes(config)
        require(fits, f"drafter.init is a {kind}, not of the chosen family. Set drafter= to match it.")
        if not pretrained.base:
            weight_files(pretrained)  # A draft with no safetensors is refused before the replies are written.
        return pretrained
