"""The default objective."""

from dataclasses import dataclass

from torch import Tensor

from distill.objectives.acceptance import Accept
from distill.objectives.base import Chunk, Objective
from distill.objectives.divergences import ForwardKl


@dataclass
class Auto(Objective):
    """What won docs/recipes.md's comparison: forward KL for greedy decoding, and acceptance itself for sampling."""

    def __call__(self, chunk: Chunk) -> Tensor:
        return (ForwardKl() if chunk.teacher.sampling.greedy else Accept())(chunk)
