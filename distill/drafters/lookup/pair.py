"""Lets a draft and prompt lookup propose one chain together, and ends it when another token would not pay.

At each place the choice is to run the draft, to go on with lookup alone, or to stop. That choice, and the distribution
that a token is drawn from, depend only on earlier tokens, so the output stays exactly the target's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from distill import Sampler, Sampling, argmax, require
from distill.drafters.base import Drafter
from distill.drafters.lookup.chances import Chances, Options, joint_options, lookup_options
from distill.drafters.lookup.matches import Match, Matches
from distill.drafters.proposal import Level, Proposal, Reader, Shape
from distill.sampling import draw

_MEMORY = 0.95  # What is left of a round's evidence after the next round.


@dataclass(frozen=True)
class Costs:
    """Holds what a round's parts cost, in plain decoding steps."""

    first: float  # The draft's first token.
    later: float  # Each later token of the draft.
    width: float  # Each proposed token's share of the verification.
    # Pairs of a context's length and `width` there, which grows because each verified token attends to the context.
    widths: tuple[tuple[int, float], ...] = ()

    def at(self, context: int) -> "Costs":
        """Return the costs after so many tokens. Beyond the lengths in `widths`, the nearest one holds."""
        if not self.widths:
            return self
        lengths, widths = zip(*self.widths, strict=True)
        return replace(self, width=float(np.interp(context, lengths, widths)))


class WithLookup:
    """Wraps a draft of any family. `weights` is its calibration; those that are missing take their defaults."""

    def __init__(self, draft: Drafter, costs: Costs, weights: Mapping[str, float]) -> None:
        self.draft = draft
        self.costs = costs
        self.weights = weights
        self.feature_layers = draft.feature_layers
        self.index = {token: index for index, token in enumerate(draft.vocabulary.tolist())}
        self.tokens = list(self.index)
        self.vocabulary = draft.vocabulary.cpu()

    def start(self, tokens: Sequence[int], features: Tensor) -> "_State":
        return _State(self, tokens, features)

    def options(
        self, logits: Tensor, matches: Mapping[int, Match], depth: int, sampling: Sampling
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
        self.above = self.above + above
        self.below = self.below + below

    def fade(self) -> None:
        self.above = _MEMORY * self.above
        self.below = _MEMORY * self.below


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


class _State:
    def __init__(self, pair: WithLookup, tokens: Sequence[int], features: Tensor) -> None:
        self.pair = pair
        self.device = features.device
        self.draft = pair.draft.start(tokens, features)
        self.matches = Matches(tokens)
        self.chances = Chances(pair.weights)
        self.speed = _Ratio(2.0)  # Tokens per plain step, which turns a cost into the tokens that it must gain.
        # The share of lookup's misses that the draft makes good, at its first place and at later ones.
        self.recovery = _Ratio(0.5), _Ratio(0.5)
        self.luck = _Ratio(0.3)  # How often a drawn token is accepted, beyond the likeliest token's chance.
        self.chain: _Chain | None = None

    def propose(self, shape: Shape, sampler: Sampler) -> Proposal:
        self.chain = chain = _Chain(shape.depth, sampler)
        self.costs = self.pair.costs.at(len(self.matches.tokens))
        self._look_ahead(chain)
        if self._draft_pays(chain):
            self.draft.propose(Shape(shape.depth, grower=self._grow), sampler)
            require(chain.confidences, "eval.with_lookup needs a family whose proposals come from Drafter.grow.")
        while not chain.ended:
            self._extend(chain, self.alone)
        drawn_from = torch.stack(chain.distributions).to(self.device) if chain.distributions else None
        return Proposal(torch.tensor(chain.tokens, dtype=torch.long, device=self.device), drawn_from)

    def commit(self, tokens: Sequence[int], features: Tensor) -> None:
        self.draft.commit(tokens, features)
        self.matches.settle(tokens)
        chain = self.chain
        self.chain = None
        if chain:
            for ratio in (self.speed, self.luck, *self.recovery):
                ratio.fade()
            self.speed.add(len(tokens), chain.cost)
            for token, scored in zip(tokens, chain.options, strict=False):
                for options in scored:
                    self.chances.learn(options, token)
            for token, proposed, confidence in zip(tokens, chain.tokens, chain.confidences, strict=False):
                self.luck.add((token == proposed) - confidence, 1 - confidence)

    def _grow(self, level: Level, logits_at: Reader) -> Proposal:
        """Extend the chain with the draft's help for as long as that pays, and return that part of it."""
        chain = self.chain
        costs = self.costs
        assert chain is not None, "only `propose` hands this method to the draft"
        while True:
            chain.cost += costs.later if level.depth else costs.first
            options, q = self.pair.options(logits_at(level), self.candidates, level.depth, chain.sampler.sampling)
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
        self.lookup_chances = self.chances.of(self.alone)
        self.lookup_chance = max(self.lookup_chances.tolist(), default=0.0)
        chain.options.append([self.alone])

    def _draft_pays(self, chain: _Chain) -> bool:
        """Return whether the rest of the chain gains more with the draft than with lookup alone, after their costs."""
        costs = self.costs
        alone = self.lookup_chance
        left = chain.depth - len(chain.tokens)
        first, later = (alone + (1 - alone) * min(1.0, ratio.value) for ratio in self.recovery)
        chance, cost = (later, costs.later) if chain.tokens else (first, costs.first)
        reached = chain.survival * chance
        rest = max(self._gain(reached, later, costs.later, left - 1), self._gain(reached, alone, 0, left - 1))
        return reached - self._price(cost) + rest > self._gain(chain.survival, alone, 0, left)

    def _gain(self, survival: float, chance: float, cost: float, places: int) -> float:
        """Return the tokens that more places would gain beyond their price, if each has this chance and cost."""
        price = self._price(cost)
        return sum(max(0.0, survival * chance**place - price) for place in range(1, places + 1))

    def _price(self, cost: float) -> float:
        """Return the tokens that could be decoded in the time that drafting at `cost` and verifying one place take."""
        return max(1.0, self.speed.value) * (cost + self.costs.width)

    def _extend(self, chain: _Chain, options: Options, q: Tensor | None = None) -> None:
        """Add a token to the chain or end it. `q` is the draft's distribution, if the draft has run."""
        chances = self.lookup_chances if q is None else self.chances.of(options)
        chance = max(chances.tolist(), default=0.0)
        is_sampled = not chain.sampler.sampling.greedy
        if q is not None:
            chain.confidences.append(chance)
            chance += is_sampled * (1 - chance) * min(1.0, self.luck.value)
            self.recovery[bool(chain.tokens)].add(chance - self.lookup_chance, 1 - self.lookup_chance)
        if chain.survival * chance <= self._price(0):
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
        chain.survival = chain.survival * chance
        chain.cost = chain.cost + self.costs.width
        chain.ended = len(chain.tokens) == chain.depth
        if not chain.ended:
            self.matches.append(token)
            self._look_ahead(chain)
