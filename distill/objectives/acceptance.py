"""Defines the objectives that optimise acceptance directly."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distill import require
from distill.objectives.base import Chunk, Objective, chain_acceptance
from distill.objectives.divergences import forward_kl


@dataclass
class TotalVariation(Objective):
    """Minimises one minus the acceptance rate. Its gradient is proportional to q, so it stalls from random weights."""

    def __call__(self, chunk: Chunk) -> Tensor:
        return chunk.weighted(1 - chunk.overlap)


@dataclass
class Lk(Objective):
    """Minimises the LK hybrid: forward KL where acceptance is low, handing over to total variation as it rises."""

    eta: float = 3.0  # Forward KL's share is exp(-eta * acceptance).

    def __post_init__(self) -> None:
        require(self.eta >= 0, f"objective.eta is {self.eta}; use 0 or more.")

    def __call__(self, chunk: Chunk) -> Tensor:
        share = torch.exp(-self.eta * chunk.overlap.detach())  # Per token, so that chunking changes nothing.
        return chunk.weighted(share * forward_kl(chunk) + (1 - share) * (1 - chunk.overlap))


@dataclass
class Accept(Objective):
    """Minimises the expected number of the chain's tokens that are not accepted.

    It has almost no gradient from random weights, so it takes over from forward KL during the first `warmup` of
    training. Forward KL keeps a weight of `kl_weight`.
    """

    warmup: float = 0.3
    kl_weight: float = 0.1

    def __post_init__(self) -> None:
        for name, value in (("warmup", self.warmup), ("kl_weight", self.kl_weight)):
            require(0 <= value <= 1, f"objective.{name} is {value}; use a value from 0 to 1.")

    def __call__(self, chunk: Chunk) -> Tensor:
        share = (1 - self.kl_weight) * (min(1.0, chunk.progress / self.warmup) if self.warmup else 1.0)
        # Later depths already count less, by the chance of reaching them, so the decay by depth does not apply.
        missed = ((1 - chain_acceptance(chunk.overlap, chunk.survival)) * chunk.valid).sum()
        return share * missed + (1 - share) * chunk.weighted(forward_kl(chunk))


@dataclass
class Dpace(Objective):
    """Minimises D-PACE: cross-entropy, with each position weighted by its share in the chain's expected length.

    The draft's confidence counts as at least `smoothing`, so that late positions learn while early ones still fail.
    """

    smoothing: float = 0.5

    def __post_init__(self) -> None:
        require(0 <= self.smoothing <= 1, f"objective.smoothing is {self.smoothing}; use a value from 0 to 1.")

    def __call__(self, chunk: Chunk) -> Tensor:
        log_q = chunk.label_log_q
        known = chunk.labels >= 0
        confidence = (1 - self.smoothing) * log_q.detach().exp() * known + self.smoothing
        weights = (confidence.cumprod(1) * chunk.valid).flip(1).cumsum(1).flip(1)
        return -(weights * log_q * known).sum()
