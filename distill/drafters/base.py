"""The one drafter interface.

The anchor `a` is the newest settled token: the target has produced it but not yet read it. At depth `d` a drafter
may use target features before `a` and tokens up to `a + d`. It predicts token `a + d + 1`, and its teacher is the
target's output at `a + d`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from distill.batch import Batch, Document
from distill.errors import require
from distill.pretrained import Pretrained
from distill.runtime.cache import CachePool
from distill.runtime.fused import tune
from distill.sampling import Sampler
from distill.target import Features, Target


@dataclass(frozen=True)
class Unroll:
    states: Tensor  # [anchors, depth, hidden]
    valid: Tensor  # [anchors, depth]: the document reaches that far


@dataclass(frozen=True)
class Shape:
    """What to propose: a chain of at most `depth` tokens."""

    depth: int


@dataclass(frozen=True)
class Proposal:
    tokens: Tensor  # [length], as target ids
    probabilities: Tensor | None = None  # [length, target vocabulary] that they were drawn from; None if not drawn


class DraftState(Protocol):
    """One sequence being decoded. It holds the KV cache, so the module stays stateless."""

    def propose(self, shape: Shape, sampler: Sampler) -> Proposal: ...

    def commit(self, tokens: Sequence[int], features: Tensor) -> None:
        """Record a round's tokens, with the target's taps [len(tokens), ...] at the position before each."""


class Proposer(Protocol):
    """All that decoding needs of a draft."""

    feature_layers: tuple[int, ...]

    def start(self, tokens: Sequence[int], features: Tensor) -> DraftState:
        """Begin from a prompt and its first anchor, with the target's taps [len(tokens) - 1, ...] on the prompt."""


class Drafter(nn.Module, ABC):
    vocabulary: Tensor  # [draft vocabulary]: the ascending target ids that `logits` scores

    def __init__(self, target: Target, feature_layers: Sequence[int], vocabulary: Tensor) -> None:
        super().__init__()
        self.feature_layers = tuple(feature_layers)
        self.runtime, self.target_vocab_size = target.runtime, target.vocab_size
        self.caches = CachePool(target.runtime)
        self.register_buffer("vocabulary", vocabulary, persistent=False)

    @abstractmethod
    def unroll(self, batch: Batch, features: Tensor, depth: int) -> Unroll:
        """The states that decoding would reach from each anchor along the batch's own tokens."""

    @abstractmethod
    def logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        """[..., hidden] and [...] -> [..., draft vocabulary]: one head for training and decoding."""

    @abstractmethod
    def start(self, tokens: Sequence[int], features: Tensor) -> DraftState:
        """See `Proposer`."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write into an existing folder, in the runtime's precision and the layout that engines load."""

    @classmethod
    @abstractmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """Whether a checkpoint with this config.json belongs to the family."""

    @classmethod
    @abstractmethod
    def load(cls, source: Pretrained, target: Target) -> Self:
        """A trainable fp32 module on the target's device."""

    def tuned(self) -> Self:
        """Put this module on the target's precision and kernels. After that it can only decode."""
        cast_parameters(self, self.runtime.dtype)
        tune(self.requires_grad_(False).eval(), self.runtime.kernels)
        return self

    @torch.no_grad()
    def chain(self, anchor: int, depth: int, sampler: Sampler, state_at: Callable[[int, Tensor], Tensor]) -> Proposal:
        """Draw tokens one by one. `state_at(d, token a + d [1])` gives the state [1, hidden] at depth d."""
        token = torch.full((1,), anchor, device=self.vocabulary.device)
        tokens, distributions = [], []
        for d in range(depth):
            index, probabilities = sampler.pick(self.logits(state_at(d, token), token))
            token = self.vocabulary[index]
            tokens.append(token)
            if probabilities is not None:
                distributions.append(probabilities)
        if not distributions:
            return Proposal(torch.cat(tokens))
        widened = distributions[0].new_zeros(depth, self.target_vocab_size)
        return Proposal(torch.cat(tokens), widened.index_copy_(1, self.vocabulary, torch.cat(distributions)))


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `module.to(dtype)`, this leaves RoPE's frequencies in fp32."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)


@dataclass(frozen=True)
class Corpus:
    """The training documents, from which a new draft takes its vocabulary and scales."""

    documents: Sequence[Document]
    features: Callable[[Sequence[Document]], Features]


@dataclass
class Recipe(ABC):
    """A family's settings. A YAML file in conf/drafter names its class as `_target_`."""

    depth: int = 1
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        require(self.depth >= 1, f"drafter.depth is {self.depth}; use 1 or more.")
        size = self.vocab_size
        require(size is None or size >= 2, f"drafter.vocab_size is {size}; use 2 or more, or null for all tokens.")

    @property
    @abstractmethod
    def default_lr(self) -> float: ...

    @abstractmethod
    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        """The taps. This runs before any weights load, so it is also the place to refuse a target."""

    @abstractmethod
    def build(self, target: Target, corpus: Corpus) -> Drafter:
        """A trainable fp32 module on the target's device."""
