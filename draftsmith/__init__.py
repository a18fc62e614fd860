"""Draftsmith's Python interface. docs/api.md describes it.

Its names are imported on first use, so that `import draftsmith` does not wait for torch.
"""

from typing import TYPE_CHECKING, Any

from draftsmith.imports import import_ours

if TYPE_CHECKING:
    from distill.batch import Batch
    from distill.drafters.base import Corpus, Drafter, DraftState, Unroll
    from distill.drafters.proposal import Level, Proposal, Shape
    from distill.drafters.recipe import Recipe
    from distill.drafters.traits import Traits
    from distill.errors import UserError
    from distill.objectives.base import Chunk, Objective
    from distill.sampling import Sampler
    from distill.targets import Pretrained, Target
    from draftsmith.commands import distill, evaluate, plan
    from draftsmith.speculator import Generation, Speculator, load

_MODULES = {
    "draftsmith.commands": ("distill", "evaluate", "plan"),
    "draftsmith.speculator": ("Generation", "Speculator", "load"),
    "distill.batch": ("Batch",),
    "distill.drafters.base": ("Corpus", "Drafter", "DraftState", "Unroll"),
    "distill.drafters.proposal": ("Level", "Proposal", "Shape"),
    "distill.drafters.recipe": ("Recipe",),
    "distill.drafters.traits": ("Traits",),
    "distill.errors": ("UserError",),
    "distill.objectives.base": ("Chunk", "Objective"),
    "distill.sampling": ("Sampler",),
    "distill.targets": ("Pretrained", "Target"),
}
__all__ = [
    "Batch",
    "Chunk",
    "Corpus",
    "DraftState",
    "Drafter",
    "Generation",
    "Level",
    "Objective",
    "Pretrained",
    "Proposal",
    "Recipe",
    "Sampler",
    "Shape",
    "Speculator",
    "Target",
    "Traits",
    "Unroll",
    "UserError",
    "distill",
    "evaluate",
    "load",
    "plan",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_ours(module), name)
    raise AttributeError(f"module 'draftsmith' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
