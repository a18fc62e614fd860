"""Lists the peers, with the settings among which the benchmark searches, and imports them."""

import importlib
import importlib.metadata
from dataclasses import dataclass, field
from typing import Any

from bench.peers.learner import PeerLearner
from bench.peers.trials import BLOCK, EAGLE3
from distill import UserError, require

VERSIONS = {"speculators": "0.9.0", "SpecForge": "0.2.0"}
_CLASSES = {"speculators": "Speculators", "SpecForge": "SpecForge"}
# Their own requirements would bring another torch and transformers, and SGLang.
INSTALL = (
    "pip install --no-deps --target ~/peers speculators==0.9.0 hs-connectors==0.9.0 specforge==0.2.0\n"
    "pip install --target ~/peers loguru openai pydantic-settings\n"
    "Then pass --packages ~/peers."
)
STAND_INS = {
    "speculators": "SDPA for FlexAttention, and its eager losses for the fused ones",
    "SpecForge": "its plain attention for FlexAttention, its reference loss for the Triton one, and nothing compiled",
}


@dataclass(frozen=True)
class Entry:
    """Describes one peer's draft of one kind."""

    side: str
    kind: str
    rates: tuple[float, ...]
    batch_sizes: tuple[int, ...]
    search_replies: int  # That each trial of the search trains on.
    settings: dict[str, Any] = field(default_factory=dict)  # Its own keys, in every trial.
    options: tuple[dict[str, Any], ...] = ()  # Each is tried at the best rate and batch size, and kept if it gains.


def _dspark_loss(labels: float, teacher: float, confidence: float) -> dict[str, float]:
    """Return SpecForge's keys for the weights of DSpark's three losses."""
    return {"dspark_ce_loss_alpha": labels, "dspark_l1_loss_alpha": teacher, "dspark_confidence_head_alpha": confidence}


# What our recipe does for a short greedy run, where speculators has a key for it.
_LIKE_OURS: tuple[dict[str, Any], ...] = ({"loss_fn": "ce"}, {"muon_momentum": 0.8})
# Both block drafters are DSparks: speculators' DFlash2 takes no smaller vocabulary, and SpecForge has no DFlash2.
ENTRIES = (
    Entry(
        "speculators", EAGLE3, rates=(0.003, 0.006, 0.012), batch_sizes=(4, 8), search_replies=160, options=_LIKE_OURS
    ),
    Entry(
        "SpecForge",
        EAGLE3,
        rates=(0.0005, 0.001, 0.002),
        batch_sizes=(1, 2),
        search_replies=64,
        settings={"ttt_length": 4},  # Its 7 take nearly twice the time.
    ),
    Entry("speculators", BLOCK, rates=(0.003, 0.006, 0.012), batch_sizes=(2, 4), search_replies=48, options=_LIKE_OURS),
    Entry(
        "SpecForge",
        BLOCK,
        rates=(0.001, 0.002, 0.004),
        batch_sizes=(1, 2),
        search_replies=24,
        # It scores all tokens. With its usual loss and every anchor, a reply takes seven times as long as speculators'.
        settings={"num_anchors": 40, "objective_chunk_blocks": 0, "loss_decay_gamma": 4.0, **_dspark_loss(1, 0, 0)},
        options=(_dspark_loss(0.1, 0.9, 1),),  # Its usual loss.
    ),
)


def learner_class(side: str) -> type[PeerLearner]:
    """Import a peer, and refuse one that is missing or of another release."""
    try:
        found = importlib.metadata.version(side)
        wanted = VERSIONS[side]
        require(found == wanted, f"This benchmark is for {side} {wanted}, and finds {found}. Run:\n{INSTALL}")
        return getattr(importlib.import_module(f"bench.peers.with_{side.lower()}"), _CLASSES[side])
    except ImportError as error:
        fix = f"Leave it out of --sides, or run:\n{INSTALL}"
        raise UserError(f"{side} cannot be imported ({error}). {fix}") from error
