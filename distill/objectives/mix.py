"""Defines the objectives that choose among others, or add them up by weight."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distill import require
from distill.objectives.acceptance import Accept
from distill.objectives.base import Chunk, Objective
from distill.objectives.divergences import ForwardKl


@dataclass
class Auto(Objective):
    """Uses forward KL for greedy decoding and `Accept` for sampling, which won the comparison in docs/results.md."""

    stable_name = "distill.objectives.auto.Auto"

    def __call__(self, chunk: Chunk) -> Tensor:
        return (ForwardKl() if chunk.teacher.sampling.greedy else Accept())(chunk)


@dataclass
class Mix(Objective):
    """Minimises a weighted sum of other objectives."""

    weights: dict[str, float] = field(default_factory=dict)
    terms: dict[str, Any] = field(default_factory=dict)  # Objectives, by the same names.

    def __post_init__(self) -> None:
        unknown = ", ".join(self.weights.keys() - self.terms.keys())
        require(not unknown, f"objective.weights names {unknown}; the terms are {', '.join(self.terms)}.")
        usable = any(self.weights.values()) and all(weight >= 0 for weight in self.weights.values())
        require(usable, "objective.weights needs a weight above 0 and none below, such as objective.weights.kl=1.")

    def __call__(self, chunk: Chunk) -> Tensor:
        return torch.stack([weight * self.terms[name](chunk) for name, weight in self.weights.items() if weight]).sum()
