"""Finds the families, and opens a saved draft of any of them."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill import UserError
from distill.drafters.base import Drafter, Proposer
from distill.drafters.checkpoint import open_draft, require_whole, weight_files
from distill.drafters.lookup.proposer import Lookup
from distill.drafters.recipe import Recipe
from distill.drafters.traits import Traits
from distill.targets import Pretrained, Target

LOOKUP = "lookup"
NATIVE = "native"


@functools.cache
def shipped_families() -> dict[str, tuple[type[Recipe], Traits]]:
    """Import each folder beside this file, and return the recipes found there, by their family's name."""
    folders = [f"{__package__}.{m.name}" for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if m.ispkg]
    values: list[Any] = [value for folder in folders for value in vars(importlib.import_module(folder)).values()]
    found = [(v, v.family_traits) for v in values if getattr(v, "__dict__", {}).get("family_traits")]
    found.sort(key=lambda each: (each[1].native, each[1].standalone, each[1].parallel, each[1].family))
    return {each[1].family: each for each in found}


def is_native(name: str | None) -> bool:
    """Return whether a draft's name asks for the target's own head. A draft folder of that name goes first."""
    return name == NATIVE and not Path(NATIVE, "config.json").exists()


def has_native(target: Pretrained) -> bool:
    return any(recipe.ships_with(target) for recipe, _ in shipped_families().values())


def extract_native(target: Pretrained, cache: Path) -> str:
    """Copy the target's own head into the cache, where it is a draft like any other, and return its folder."""
    recipes = [recipe for recipe, traits in shipped_families().values() if traits.native]
    recipe = next((each for each in recipes if each.ships_with(target)), recipes[0])  # Which then says why not.
    return str(recipe.extract(target, cache.absolute() / "heads-v1"))


def drafter_classes(base: Any = Drafter) -> Iterator[type[Drafter]]:
    """Yield the imported classes that load drafts. Subclasses and users' classes come before ours."""
    shipped_families()
    for family in reversed(sorted(base.__subclasses__(), key=lambda c: not c.__module__.startswith("distill."))):  # noqa: C413
        yield from drafter_classes(family)
        if not inspect.isabstract(family) and "recognises" in vars(family):
            yield family


def locate(name: str) -> tuple[type[Drafter], Pretrained]:
    """Find the class and the files of a draft folder, a run folder or a hub id. No weights are read."""
    pretrained, config = open_draft(name)
    for family in drafter_classes():
        if family.recognises(config):
            return family, pretrained
    raise UserError(
        f"{name} is no kind of draft that is known here (architectures: {config.get('architectures')}). "
        "For a family of your own, also pass its drafter= config, which imports it."
    )


def load_draft(name: str, target: Target) -> Proposer:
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
    family.load(pretrained, Target.outline(target))
