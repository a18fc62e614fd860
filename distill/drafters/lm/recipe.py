"""Holds the settings of a standalone draft, and initialises a new one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distill import require
from distill.drafters.base import Corpus, Drafter
from distill.drafters.lm.config import LmTraits
from distill.drafters.lm.model import Lm, load_model, require_standalone
from distill.drafters.recipe import Recipe
from distill.drafters.traits import Traits
from distill.drafters.vocab import choose_vocabulary, require_same_tokens
from distill.targets import Ends, Pretrained

_TARGET_LAYERS = 4


@dataclass
class LmRecipe(Recipe):
    """Builds a standalone draft from the checkpoint `model`, or else from some of the target's own layers."""

    stable_name = "distill.drafters.lm.LmRecipe"
    family = Lm
    family_traits = LmTraits("lm")
    takes_dialogues = True

    model: str | None = None  # A small model with the target's tokenizer; None starts from the target's own layers.
    layers: int | None = None  # Keep so many, evenly spread; None keeps all of `model`, or four of the target's.
    train_embeddings: bool = False  # Train the embedding and the head too.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.layers is None or self.layers >= 1, f"drafter.layers is {self.layers}; use 1 or more, or null.")

    @property
    def default_lr(self) -> float:
        if self.lora_rank:
            return 1e-3
        return 8e-5 if self.model or self.init else 5e-4

    @property
    def layer_count(self) -> int:
        return self.layers or _TARGET_LAYERS

    @property
    def is_pretrained(self) -> bool:
        return True

    @property
    def sibling(self) -> str | None:
        """Return `model` as a name that is valid in any working directory."""
        local = Path(self.model or "").expanduser()
        return str(local.absolute()) if self.model and local.is_dir() else self.model

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        pretrained = self.origin(target)
        require_standalone(pretrained)
        require_same_tokens(pretrained, target)
        available = pretrained.config.num_hidden_layers
        fits = self.layers is None or self.layers <= available
        require(fits, f"drafter.layers is {self.layers}, and {pretrained.name} has {available}.")
        return ()

    def traits(self, target: Pretrained) -> Traits:
        return replace(super().traits(target), config=self.origin(target).config)

    def new(self, target: Ends, corpus: Corpus) -> Lm:
        pretrained = self.origin(target.pretrained)
        available = pretrained.config.num_hidden_layers
        layers = self.layers or (available if self.model else max(1, min(_TARGET_LAYERS, available // 2)))
        model = load_model(pretrained, target, layers)
        vocabulary = choose_vocabulary(corpus.documents, self.vocab_size, target.vocab_size)
        return Lm(model, pretrained, target, vocabulary=vocabulary).to(target.runtime.device)

    def freeze(self, draft: Drafter) -> None:
        model: Any = draft.model
        for embedding in (model.get_input_embeddings(), model.get_output_embeddings()):
            embedding.requires_grad_(self.train_embeddings)

    def origin(self, target: Pretrained) -> Pretrained:
        sibling = Pretrained(self.model, trust_remote_code=target.trust_remote_code) if self.model else None
        return self.open_init() or sibling or target

    def keys_needing_layers(self, target: Pretrained) -> list[str]:
        return [] if self.model or self.init else ["drafter.model=null"]
