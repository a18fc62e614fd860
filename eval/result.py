"""Defines the one result of a test, whether our loop, an engine or a replay measured it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distill import Finding, Sampling
from distill.data import Conversation
from distill.drafters import LOOKUP
from distill.drafters.loading import NATIVE
from eval.counts import Counted
from eval.decode import Decoded
from eval.misses import Misses
from eval.outputs import Difference
from eval.select import Comparison
from eval.served.levels import ServedLevel
from eval.stats import Estimate, accept_length

SIBLING = "sibling"
INCUMBENT = "incumbent"
RIVALS = (LOOKUP, NATIVE, SIBLING, INCUMBENT)  # The roles of a draft's alternatives, and their keys in a report.


@dataclass(frozen=True)
class Conditions:
    """Says what was measured, and on what. A host that only talks to a server knows the first four."""

    draft: str | None
    target: dict[str, Any]  # Its model, revision and fingerprint.
    sampling: Sampling
    max_new_tokens: int
    min_confidence: float = 0.0
    block_verification: bool = False
    draft_identity: dict[str, Any] | None = None
    trained_for: dict[str, Any] | None = None
    target_path: str | None = None
    with_images: bool = False
    stop_tokens: list[int] | None = None
    template: str | None = None
    template_args: dict[str, Any] | None = None
    runtime: dict[str, Any] | None = None
    versions: dict[str, str] | None = None
    training_curve: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class InLoop:
    """Holds what our own loop decoded and timed."""

    comparison: Comparison
    differences: list[Difference] | None  # Of the greedy outputs; None when sampling.
    examples: list[dict[str, Any]]
    images: dict[int, list[str]]  # The files of the images, by the index of their prompt.
    with_lookup: dict[str, Any] | None = None


@dataclass(frozen=True)
class ByReplay:
    """Holds the rounds that a draft would take along a server's replies. Nothing is timed."""

    depth: int
    runs: Mapping[int, list[Decoded]]  # By depth.
    native_runs: Mapping[int, list[Decoded]]  # Those of the target's own head, if it has one.


@dataclass(frozen=True)
class InEngine:
    """Holds what an engine served at each concurrency."""

    engine: str
    levels: Sequence[ServedLevel]  # In ascending order.
    tuning: list[dict[str, Any]] | None = None  # None for servers that the user has started.
    predicted: Sequence[Decoded] = ()  # For those, our own loop's replies at their depth.

    @property
    def is_tuned(self) -> bool:
        return self.tuning is not None

    @property
    def headline(self) -> ServedLevel:
        """Return the level that the verdict is for: the highest that was tuned, or else a lone request."""
        return self.levels[-1] if self.is_tuned else self.levels[0]


@dataclass(frozen=True)
class Selected:
    """Says how a training run chose the draft."""

    checkpoint: str
    table: list[dict[str, Any]]
    tested_on: str  # A hash of the test's prompts and conditions.


@dataclass(frozen=True)
class Diagnosis:
    """Holds what a replay of the draft along the test's replies has shown."""

    counts: list[Counted]  # One for each reply.
    others: dict[str, list[Counted]]  # Those of other drafts at the same depth, by their role.
    by_depth: list[float]  # The accept length at each depth, from 1 to the test's.
    misses: list[Misses]
    ceiling: float


@dataclass(frozen=True)
class Forecast:
    """Says what the same job would reach with `scale` times the prompts, and how long it would take."""

    scale: int
    accept_length: Estimate
    minutes: float


@dataclass(frozen=True)
class Outlook:
    forecasts: list[Forecast]
    advice: str  # One sentence.


@dataclass(frozen=True)
class Result:
    """Holds a test's measurements and findings. The engine's figures head it if there are any."""

    conditions: Conditions
    prompts: Sequence[Conversation]
    findings: Sequence[Finding] = ()
    loop: InLoop | None = None
    replay: ByReplay | None = None
    engine: InEngine | None = None
    selected: Selected | None = None
    diagnosis: Diagnosis | None = None  # None for prompt lookup.
    outlook: Outlook | None = None
    prompts_trained_on: int = 0
    tuned_on_test: bool = False
    names: dict[str, str] = field(default_factory=dict)  # Of several drafts, by the overrides in which they differ.
    confirm_with: list[str] | None = None  # The overrides that repeat the test in an engine.

    def add_findings(self, *findings: Finding) -> "Result":
        """Return a copy that has these findings too."""
        return replace(self, findings=[*self.findings, *findings])

    @property
    def own_test(self) -> tuple[int, list[Decoded]] | None:
        """Return the depth and the replies of a trained draft's test without an engine, if it had one."""
        if self.loop and self.conditions.draft_identity:
            winner = self.loop.comparison.winner
            return winner.depth, self.loop.comparison.runs[winner]
        return (self.replay.depth, self.replay.runs[self.replay.depth]) if self.replay else None

    @property
    def own_accept_length(self) -> float | None:
        return accept_length(self.own_test[1]) if self.own_test else None
