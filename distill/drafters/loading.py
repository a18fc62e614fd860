"""Opens a saved draft of any family."""

import inspect
from collections.abc import Iterator
from typing import Any

from distill.checkpoint import open_draft
from distill.drafters import block, eagle3, lm  # noqa: F401  Importing a family is what makes it known.
from distill.drafters.base import Drafter, Proposer
from distill.drafters.lookup import Lookup
from distill.errors import UserError
from distill.pretrained import Pretrained
from distill.target import Target

LOOKUP = "lookup"


def locate(name: str) -> tuple[type[Drafter], Pretrained]:
    """The family and files of a draft folder, a run folder or a hub id. No weights are read."""
    source, config = open_draft(name)
    for family in _families(Drafter):
        if family.recognises(config):
            return family, source
    raise UserError(
        f"{name} is no kind of draft that is known here (architectures: {config.get('architectures')}). "
        "For a family of your own, also pass its drafter= config, which imports it."
    )


def load_draft(name: str, target: Target) -> Proposer:
    """A draft ready for decoding, on the same tuned path as the target."""
    if name == LOOKUP:
        return Lookup()
    family, source = locate(name)
    return family.load(source, target).tuned()


def require_loadable(name: str, target: Pretrained) -> None:
    """That a draft has just the tensors of its architecture. The target's weights are not read."""
    family, source = locate(name)
    family.load(source, Target.outline(target))


def _families(base: Any) -> Iterator[type[Drafter]]:
    """Subclasses first, and the latest first, so that a user's family goes before ours."""
    for family in reversed(base.__subclasses__()):
        yield from _families(family)
        if not inspect.isabstract(family) and "recognises" in vars(family):
            yield family
