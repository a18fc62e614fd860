"""What a draft is, known from its config alone: enough to say how, and whether, an engine serves it."""

from dataclasses import dataclass
from typing import Any

from distill.checkpoint import weight_files
from distill.drafters import block_config, eagle3_config
from distill.drafters.block import Block
from distill.drafters.block_config import BlockLayout
from distill.drafters.block_recipes import DflashRecipe
from distill.drafters.eagle3 import Eagle3, Eagle3Recipe
from distill.drafters.eagle3_config import Eagle3Layout
from distill.drafters.fields import read_fields
from distill.drafters.lm import VOCABULARY_FILE, Lm, LmRecipe
from distill.drafters.loading import locate
from distill.drafters.recipe import Recipe
from distill.pretrained import Pretrained
from distill.vocab import require_same_tokens


@dataclass(frozen=True)
class Traits:
    family: str  # eagle3, dflash, dspark or lm; a user's own goes by its class.
    reduced: bool = False  # It proposes only some of the target's tokens.
    config: Any = None  # Of its decoder, where that is known.
    layout: Eagle3Layout | BlockLayout | None = None


def saved_traits(name: str, target: Pretrained) -> Traits:
    family, source = locate(name)
    if family is Lm:
        require_same_tokens(source, target)
        return Traits("lm", source.file(VOCABULARY_FILE) is not None, source.config)
    size = target.config.vocab_size
    reduced = (read_fields(source).get("draft_vocab_size") or size) < size
    if family is Eagle3:
        return Traits("eagle3", reduced, *eagle3_config.read_layout(source, target))
    if family is Block:
        config, layout = block_config.read_layout(source, target)
        return Traits(layout.family, reduced, config, layout)
    return Traits(family.__name__)


def require_fitting(name: str, target: Pretrained) -> None:
    """All that can be refused before the target loads."""
    if saved_traits(name, target).layout:
        weight_files(locate(name)[1])


def planned_traits(recipe: Recipe, target: Pretrained) -> Traits:
    if recipe.init:
        return saved_traits(recipe.init, target)
    taps, reduced = recipe.feature_layers(target), (recipe.vocab_size or 1 << 62) < target.config.vocab_size
    if isinstance(recipe, LmRecipe):
        return Traits("lm", reduced, recipe.origin(target).config)
    if isinstance(recipe, Eagle3Recipe):
        return Traits("eagle3", reduced, None, Eagle3Layout(taps))
    if isinstance(recipe, DflashRecipe):
        layout = recipe.layout(taps, 0)
        return Traits(layout.family, reduced, None, layout)
    return Traits(recipe.family.__name__)
