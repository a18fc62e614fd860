"""Judges drafts beside a target that `target.shards` spreads over ranks, where our own loop's timings mislead.

The host, and not the device, bounds each of its passes. So a step takes many times an engine's, a draft looks free
beside it, and a whole test takes most of a day. The counts are exact all the same.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import nn

from distill import Finding
from distill.data import Conversation
from distill.drafters import LOOKUP, Drafter, Proposer, Shape
from distill.run import ranks
from distill.targets import Target
from eval.costs import RoundCosts
from eval.judges.base import Choice, Contenders
from eval.judges.loop import LoopJudge
from eval.judges.replay import measure_by_replay
from eval.result import Result
from eval.select import Comparison, Lineup

_FEW_PROMPTS = 8
_WIDENING = 0.02  # Of a plain step: what verifying one more token is taken to cost.
_MISLEADING = Finding(
    "sharded_timings",
    "A draft costs almost nothing beside the slow steps of a sharded target, so no engine will reach this speedup. "
    "The accept length holds. Measure the speedup with serve.launch=true.",
    blocks=True,
)


class ShardedJudge(LoopJudge):
    """Decodes as little as it can, and chooses by what the rounds would cost in an engine."""

    def preview(self, prompts: Sequence[Conversation]) -> None:
        """Log nothing, since the speedups would hold nowhere else."""

    def select(self, drafts: Mapping[str, str], prompts: Sequence[Conversation], timed_limit: int) -> Choice:
        return super().select(drafts, prompts, min(timed_limit, _FEW_PROMPTS))

    def _rank(self, timed: Comparison, drafts: Mapping[str, Proposer]) -> Comparison:
        target = self.inputs.target
        shapes = [candidate.shape for candidate in timed.runs]
        shards = self.inputs.config.target.shards
        costs = {name: costs_by_weights(target, draft, shapes, shards=shards) for name, draft in drafts.items()}
        return timed.rank_by(costs)

    def _result(
        self, contenders: Contenders, prompts: Sequence[Conversation], lineup: Lineup, comparison: Comparison
    ) -> Result:
        return super()._result(contenders, prompts, lineup, self._rank(comparison, lineup.drafts))

    def measure(self, contenders: Contenders, prompts: Sequence[Conversation]) -> Result:
        """Decode all the prompts only if no engine does. Beside one, a replay of one batch of replies is enough."""
        if not contenders.alone:
            return super().measure(contenders, prompts).add_findings(_MISLEADING)
        if contenders.drafts[0] == LOOKUP:  # It has no weights to replay.
            return replace(super().measure(contenders, prompts[:_FEW_PROMPTS]), prompts=prompts)
        return ranks.on_first_replica(lambda: measure_by_replay(self, contenders, prompts))


def costs_by_weights(target: Target, draft: Proposer, shapes: Sequence[Shape], *, shards: int) -> RoundCosts:
    """Model rounds in plain steps, where a pass costs the weights that one device reads, as it does in an engine."""
    layers = sum(_layer_weights(target.decoder, {target.vocab_size}))
    hidden = target.config.hidden_size
    step = 0.0
    parallel = False
    if isinstance(draft, Drafter):  # Each shard runs the whole draft.
        tokens = len(draft.vocabulary)
        own = sum(_layer_weights(draft, {tokens, target.vocab_size})) + tokens * hidden
        step = own / ((layers + target.vocab_size * hidden) / shards)
        parallel = draft.parallel

    def cost(shape: Shape) -> float:
        return 1 + step * (1 if parallel else shape.depth) + _WIDENING * (shape.nodes or shape.depth)

    depths = sorted({1, *(shape.depth for shape in shapes)})
    return RoundCosts(
        plain=1.0,
        rounds={depth: cost(Shape(depth)) for depth in depths},
        plain_prefill=0.0,
        prefill=0.0,
        trees={shape: cost(shape) for shape in shapes if shape.nodes},
        parallel=parallel,
    )


def _layer_weights(module: nn.Module, vocabularies: Container[int]) -> Iterator[int]:
    """Yield the sizes of a module's weights, except for the tables with a row for each token."""
    return (weight.numel() for weight in module.parameters() if weight.ndim and len(weight) not in vocabularies)
