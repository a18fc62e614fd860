"""Lists the shipped families, and opens a saved draft of any family. No other file imports a family's folder."""

from dataclasses import replace
from pathlib import Path

from distill import UserError
from distill.drafters.base import Drafter, Proposer, recognising_classes
from distill.drafters.block import Dflash2Recipe, DflashRecipe, DsparkRecipe
from distill.drafters.block.dspine import DspineRecipe
from distill.drafters.checkpoint import open_draft, require_whole, weight_files
from distill.drafters.eagle3 import Eagle3Recipe
from distill.drafters.lm import LmRecipe
from distill.drafters.lookup import Lookup
from distill.drafters.mtp import MtpRecipe, extract_head, ships_head
from distill.drafters.recipe import Recipe
from distill.drafters.traits import Traits
from distill.targets import Ends, Pretrained

LOOKUP = "lookup"
NATIVE = "native"
# In the order in which messages and the plan list them.
_RECIPES: tuple[type[Recipe], ...] = (
    Eagle3Recipe,
    DflashRecipe,
    Dflash2Recipe,
    DsparkRecipe,
    DspineRecipe,
    LmRecipe,
    MtpRecipe,
)


def shipped_families() -> dict[str, tuple[type[Recipe], Traits]]:
    """Return each shipped family's recipe and traits, by the family's name."""
    return {each.family_traits.family: (each, each.family_traits) for each in _RECIPES if each.family_traits}


def untrained_sibling(recipe: Recipe) -> str | None:
    """Return the model that a standalone draft starts from, which could itself serve as a draft."""
    return recipe.sibling if isinstance(recipe, LmRecipe) else None


def is_native(name: str | None) -> bool:
    """Return whether a draft's name asks for the target's own head. A draft folder of that name goes first."""
    return name == NATIVE and not Path(NATIVE, "config.json").exists()


def has_native(target: Pretrained) -> bool:
    """Return whether the target's files hold a head of its own."""
    return ships_head(target)


def extract_native(target: Pretrained, cache: Path) -> str:
    """Copy the target's own head into the cache, where it is a draft like any other, and return its folder."""
    return str(extract_head(target, cache.absolute() / "heads-v1"))


def locate(name: str) -> tuple[type[Drafter], Pretrained]:
    """Find the class and the files of a draft folder, a run folder or a hub id. No weights are read."""
    pretrained, config = open_draft(name)
    for family in recognising_classes(config):
        if "recognises" in vars(family):  # A subclass that only inherits the method has no format of its own.
            return family, pretrained
    raise UserError(
        f"{name} is no kind of draft that is known here (architectures: {config.get('architectures')}). "
        "For a family of your own, also pass its drafter= config, which imports it."
    )


def load_draft(name: str, target: Ends) -> Proposer:
    """Load a draft for decoding, in the target's precision and on its kernels."""
    if name == LOOKUP:
        return Lookup()
    family, pretrained = locate(name)
    require_whole(pretrained)
    return family.load(pretrained, target).prepare_for_inference()


def saved_traits(name: str, target: Pretrained) -> Traits:
    """Describe a saved draft. A class with a format of its own does not inherit its parent's description."""
    family, pretrained = locate(name)
    return family.traits(pretrained, target) if "traits" in vars(family) else Traits(family.__name__)


def planned_traits(recipe: Recipe, target: Pretrained) -> Traits:
    """Describe the draft that a recipe starts from."""
    if not recipe.init:
        return recipe.traits(target)
    traits = recipe.warm_traits(saved_traits(recipe.init, target))
    return replace(traits, reduced=recipe.reduces(target)) if recipe.new_vocabulary else traits


def require_fitting(name: str, target: Pretrained) -> None:
    """Refuse a draft whose config does not fit the target, or that has no weights, before the target loads."""
    if saved_traits(name, target).layout:
        weight_files(locate(name)[1])


def require_loadable(name: str, target: Pretrained) -> None:
    """Check that a draft has exactly the tensors of its architecture. The target's weights are not read."""
    family, pretrained = locate(name)
    require_whole(pretrained)
    family.load(pretrained, Ends.outline(target))
