"""Lets a draft and prompt lookup propose one chain together, and ends it when another token would not pay.

At each place the choice is to run the draft, to go on with lookup alone, or to stop. That choice, and the distribution
that a token is drawn from, depend only on earlier tokens, so the output stays exactly the target's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from distill import Sampler, Sampling, argmax, require
from distill.drafters.base import CatchesUp, Drafter
from distill.drafters.proposal import Level, Proposal, Reader, Shape
from distill.sampling import draw
from eval.with_lookup.chances import Chances, Options, joint_options, lookup_options
from eval.with_lookup.matches import Match, Matches
from eval.with_lookup.prices import Prices

_MEMORY = 0.95  # What is left of a round's evidence after the next round.


class WithLookup:
    """Wraps a draft of any family. `weights` is its calibration; those that are missing take their defaults."""

    def __init__(self, draft: Drafter, prices: Prices, weights: Mapping[str, float]) -> None:
        self.draft = draft
        self.prices = prices
        self.weights = weights
        self.feature_layers = draft.feature_layers
        self.index = {token: index for index, token in enumerate(draft.vocabulary.tolist())}
        self.tokens = list(self.index)
        self.vocabulary = draft.vocabulary.cpu()

    def start(self, tokens: Sequence[int], features: Tensor) -> "PairDrafting":
        return PairDrafting(self, tokens, features)

    def record(self) -> dict[str, Any]:
        """Return the `with_lookup` of report.json."""
        return {"costs": asdict(self.prices), "calibrated": bool(self.weights)}

    def options(
        self, logits: Tensor, matches: Mapping[int, Match], *, depth: int, sampling: Sampling
    ) -> tuple[Options, Tensor]:
        """Describe the draft's favourite and lookup's candidates. Also return the draft's distribution."""
        q = (logits.float().softmax(-1) if sampling.greedy else sampling.probabilities(logits))[0].cpu()
        tokens = (self.tokens[int(argmax(q))], *matches)
        values = q.numpy()
        known = {token: float(values[self.index[token]]) if token in self.index else None for token in tokens}
        return joint_options(matches, known, depth), q


@dataclass
class _Ratio:
    """Estimates a ratio of two sums over recent rounds. With no news it drifts back to `prior`, which is hopeful."""

    prior: float
    above: float = 0.0
    below: float = 0.0

    @property
    def value(self) -> float:
        return max(0.0, (self.above + self.prior) / (self.below + 1))

    def add(self, above: float, below: float) -> None:
        self.above += above
        self.below += below

    def fade(self) -> None:
        self.above *= _MEMORY
        self.below *= _MEMORY


@dataclass
class _Chain:
    """Holds the proposal of the round in progress."""

    depth: int
    sampler: Sampler
    tokens: list[int] = field(default_factory=list)
    distributions: list[Tensor] = field(default_factory=list)  # When sampling: what each token was drawn from.
    options: list[list[Options]] = field(default_factory=list)  # Those of each place that was scored.
    confidences: list[float] = field(default_factory=list)  # The likeliest token's chance, where the draft ran.
    survival: float = 1.0  # The chance that all of it is accepted.
    cost: float = 1.0
    ended: bool = False


class PairDrafting:
    """Drafts for one sequence, and learns from its verified tokens when running the draft pays."""

    def __init__(self, pair: WithLookup, tokens: Sequence[int], features: Tensor) -> None:
        self.pair = pair
        self.device = features.device
        self.drafting = pair.draft.start(tokens, features)
        self.matches = Matches(tokens)
        self.chances = Chances(pair.weights)
        self.speed = _Ratio(2.0)  # Tokens per plain step, which turns a cost into the tokens that it must gain.
        # The share of lookup's misses that the draft makes good, at its first place and at later ones.
        self.first_recovery = _Ratio(0.5)
        self.later_recovery = _Ratio(0.5)
        # Observed acceptance minus the top token's probability, as a share of what that leaves.
        self.sampling_bonus = _Ratio(0.3)
        self.chain: _Chain | None = None

    def propose(self, shape: Shape, sampler: Sampler) -> Proposal:
        self.chain = chain = _Chain(shape.depth, sampler)
        self.prices = self.pair.prices.at_context(len(self.matches.tokens))
        self._look_ahead(chain)
        if self._draft_pays(chain):
            self.drafting.propose(Shape(shape.depth, grower=self._grow), sampler)
            require(chain.confidences, "eval.with_lookup needs a family whose proposals come from Drafter.grow.")
        while not chain.ended:
            self._extend(chain, self.alone)
        drawn_from = torch.stack(chain.distributions).to(self.device) if chain.distributions else None
        return Proposal(torch.tensor(chain.tokens, dtype=torch.long, device=self.device), drawn_from)

    def catch_up(self) -> None:
        if isinstance(self.drafting, CatchesUp):
            self.drafting.catch_up()

    def commit(self, tokens: Sequence[int], features: Tensor) -> None:
        self.drafting.commit(tokens, features)
        self.matches.settle(tokens)
        chain = self.chain
        self.chain = None
        if chain:
            for ratio in (self.speed, self.sampling_bonus, self.first_recovery, self.later_recovery):
                ratio.fade()
            self.speed.add(len(tokens), chain.cost)
            for token, scored in zip(tokens, chain.options, strict=False):
                for options in scored:
                    self.chances.learn(options, token)
            for token, proposed, confidence in zip(tokens, chain.tokens, chain.confidences, strict=False):
                self.sampling_bonus.add((token == proposed) - confidence, 1 - confidence)

    def _grow(self, level: Level, logits_at: Reader) -> Proposal:
        """Extend the chain with the draft's help for as long as that pays, and return that part of it."""
        chain = self.chain
        assert chain is not None, "only `propose` hands this method to the draft"
        while True:
            chain.cost += self.prices.later if level.depth else self.prices.first
            logits = logits_at(level)
            options, q = self.pair.options(logits, self.candidates, depth=level.depth, sampling=chain.sampler.sampling)
            chain.options[-1].append(options)
            self._extend(chain, options, q)
            tokens = torch.tensor(chain.tokens, dtype=torch.long, device=self.device)
            if chain.ended or not self._draft_pays(chain):
                return Proposal(tokens)
            level = Level(level.depth + 1, tokens[-1:], level.depth)

    def _look_ahead(self, chain: _Chain) -> None:
        """Find lookup's candidates for the chain's next place."""
        self.candidates = self.matches.candidates()
        self.alone = lookup_options(self.candidates)
        self.lookup_chances = self.chances.estimate(self.alone)
        self.lookup_chance = max(self.lookup_chances.tolist(), default=0.0)
        chain.options.append([self.alone])

    def _draft_pays(self, chain: _Chain) -> bool:
        """Return whether the rest of the chain gains more with the draft than with lookup alone, after their costs."""
        alone = self.lookup_chance
        left = chain.depth - len(chain.tokens)
        first = alone + (1 - alone) * min(1.0, self.first_recovery.value)
        later = alone + (1 - alone) * min(1.0, self.later_recovery.value)
        reached = chain.survival * (later if chain.tokens else first)
        price = self._cost_in_tokens(self.prices.later if chain.tokens else self.prices.first)
        rest_drafted = self._gain(reached, later, cost=self.prices.later, places=left - 1)
        rest_copied = self._gain(reached, alone, cost=0, places=left - 1)
        return reached - price + max(rest_drafted, rest_copied) > self._gain(chain.survival, alone, cost=0, places=left)

    def _gain(self, survival: float, chance: float, *, cost: float, places: int) -> float:
        """Return the tokens that more places would gain beyond their price, if each has this chance and cost."""
        price = self._cost_in_tokens(cost)
        return sum(max(0.0, survival * chance**place - price) for place in range(1, places + 1))

    def _cost_in_tokens(self, cost: float) -> float:
        """Return the tokens that could be decoded in the time that drafting at `cost` and verifying one place take."""
        return max(1.0, self.speed.value) * (cost + self.prices.width)

    def _extend(self, chain: _Chain, options: Options, q: Tensor | None = None) -> None:
        """Add a token to the chain or end it. `q` is the draft's distribution, if the draft has run."""
        chances = self.lookup_chances if q is None else self.chances.estimate(options)
        chance = max(chances.tolist(), default=0.0)
        is_sampled = not chain.sampler.sampling.greedy
        if q is not None:
            chain.confidences.append(chance)
            if is_sampled:
                chance += (1 - chance) * min(1.0, self.sampling_bonus.value)
            recovery = self.later_recovery if chain.tokens else self.first_recovery
            recovery.add(chance - self.lookup_chance, 1 - self.lookup_chance)
        if chain.survival * chance <= self._cost_in_tokens(0):
            chain.ended = True
            return
        token = options.tokens[chances.argmax()]
        if is_sampled:
            distribution = torch.zeros(self.pair.draft.target_vocab_size)
            if q is None:
                distribution[token] = 1
            else:  # The options get their calibrated chances, and all other tokens share the rest as the draft would.
                distribution[self.pair.vocabulary] = q
                distribution[options.tokens] = 0
                distribution *= (1 - chances.sum()) / distribution.sum().clamp(min=1e-30)
                distribution[options.tokens] = torch.from_numpy(chances).float()
                distribution /= distribution.sum()
                token = int(draw(distribution[None], chain.sampler.uniforms(1).cpu()))
            chain.distributions.append(distribution)
        chain.tokens.append(token)
        chain.survival *= chance
        chain.cost += self.prices.width
        chain.ended = len(chain.tokens) == chain.depth
        if not chain.ended:
            self.matches.append(token)
            self._look_ahead(chain)
