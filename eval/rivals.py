"""Finds the drafts that a new one is held against: the untrained sibling, the target's own head, and the incumbent."""

from collections.abc import Sequence

from conf.schema import EvalConfig
from distill import UserError, log
from distill.drafters import LOOKUP
from distill.drafters.loading import NATIVE, require_fitting
from distill.run.origin import origin_of
from distill.targets import Pretrained
from eval.result import INCUMBENT, SIBLING


def named_rivals(settings: EvalConfig, target: Pretrained) -> dict[str, str]:
    """Return the rivals that the user has named, by their role. Refuse one that does not fit the target."""
    named = {role: name for role, name in ((SIBLING, settings.sibling), (INCUMBENT, settings.incumbent)) if name}
    for role, name in named.items():
        try:
            if name != LOOKUP:
                require_fitting(name, target)
        except UserError as error:
            raise UserError(f"eval.{role}: {error}") from None
    return named


def find_rivals(
    drafts: Sequence[str], settings: EvalConfig, target: Pretrained, native: str | None = None
) -> dict[str, str]:
    """Return the named rivals, the `native` head, and by default the sibling that a draft was distilled from."""
    rivals = named_rivals(settings, target) | ({NATIVE: native} if native and [native] != list(drafts) else {})
    sibling = next(filter(None, ((origin_of(draft) or {}).get(SIBLING) for draft in drafts)), None)
    if sibling and SIBLING not in rivals and sibling not in drafts:
        try:
            require_fitting(sibling, target)
        except UserError as error:
            log.warning("Warning: the untrained sibling is not compared. %s", error)
        else:
            rivals[SIBLING] = sibling
    return rivals
