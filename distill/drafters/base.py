"""Defines the interface that every draft family implements.

The anchor `a` is the newest settled token: the target has produced it but not yet read it. At depth `d` a drafter
may use target features before `a` and tokens up to `a + d`. It predicts token `a + d + 1`, and its teacher is the
target's output at `a + d`.
"""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

from distill import Batch, Document, Sampler, digest
from distill.drafters.layers import merge_lora
from distill.drafters.proposal import Level, Proposal, Reader, Shape, chain, tree
from distill.drafters.traits import Traits
from distill.runtime import CachePool
from distill.runtime.cpu.fused import use_fast_kernels
from distill.targets import Ends, Features, Pretrained

D = TypeVar("D", bound="Drafter")


@dataclass(frozen=True)
class Unroll:
    """Holds a draft's states at every anchor and depth of a batch."""

    states: Tensor  # [anchors, depth, hidden]
    valid: Tensor  # [anchors, depth]: the document reaches that far
    confidence: Tensor | None = None  # [anchors, depth]: the logit of the draft's own estimate of acceptance


class Drafting(Protocol):
    """Drafts for one sequence during decoding. It holds the KV cache, so the module stays stateless."""

    def propose(self, shape: Shape, sampler: Sampler) -> Proposal: ...

    def commit(self, tokens: Sequence[int], features: Tensor) -> None:
        """Record a round's tokens, with the target's taps [len(tokens), ...] at the position before each."""


@runtime_checkable
class CatchesUp(Protocol):
    """Declares a `Drafting` that leaves what is committed to its next proposal, unless it is asked to read it."""

    def catch_up(self) -> None:
        """Read the committed tokens before the anchor, as `Proposer.start` reads a prompt."""


class Proposer(Protocol):
    """Declares all that decoding needs from a draft."""

    feature_layers: tuple[int, ...]

    def start(self, tokens: Sequence[int], features: Tensor) -> Drafting:
        """Begin from a prompt and its first anchor, with the target's taps [len(tokens) - 1, ...] on the prompt."""


class Drafter(nn.Module, ABC):
    """The base class of draft models. A family implements `unroll` and `logits` to train, and `start` to decode."""

    vocabulary: Tensor  # [draft vocabulary]: the ascending target ids that `logits` scores
    parallel = False  # Whether one pass drafts all depths, so that a shorter proposal costs the draft no less.
    replays_bundles: ClassVar[bool] = False  # Whether a replay may join documents that share a prefix.
    is_fallback: ClassVar[bool] = False  # It takes a checkpoint that it recognises only if no other family does.

    def __init__(self, target: Ends, feature_layers: Sequence[int], vocabulary: Tensor) -> None:
        super().__init__()
        self.feature_layers = tuple(feature_layers)
        self.runtime = target.runtime
        self.target_vocab_size = target.vocab_size
        self.caches = CachePool(target.runtime)
        self.register_buffer("vocabulary", vocabulary, persistent=False)

    @abstractmethod
    def unroll(self, batch: Batch, features: Tensor, depth: int) -> Unroll:
        """Compute the states that decoding would reach from each anchor, along the batch's own tokens."""

    @abstractmethod
    def logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        """Map states [..., hidden] and tokens [...] to logits [..., draft vocabulary], in training and decoding."""

    @abstractmethod
    def start(self, tokens: Sequence[int], features: Tensor) -> Drafting:
        """Begin decoding a sequence, as `Proposer.start` describes."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the draft into an existing folder, in the runtime's precision and the layout that engines load."""

    @classmethod
    @abstractmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """Return whether a checkpoint with this config.json belongs to the family."""

    @classmethod
    @abstractmethod
    def load(cls, pretrained: Pretrained, target: Ends) -> Self:
        """Load a saved draft as a trainable fp32 module on the target's device."""

    @classmethod
    def traits(cls, pretrained: Pretrained, target: Pretrained) -> Traits:
        """Describe a saved draft from its config, and refuse one that does not fit the target."""
        return Traits(cls.__name__)

    def training_logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        """Return the logits that the objective scores. A family overrides this if `logits` rules some tokens out."""
        return self.logits(states, previous_tokens)

    def frozen_head_weight(self) -> Tensor | None:
        """Return the weight [draft vocabulary, hidden] that alone turns `head_input` into logits, if it is frozen."""
        return None

    def extra_loss(
        self, states: Tensor, previous_tokens: Tensor, logits: Tensor, labels: Tensor, temperature: float
    ) -> Tensor | None:
        """Return the family's own loss [...] per prediction, if any, from `training_logits` and the chunk's labels."""
        return None

    def change_vocabulary(self, vocabulary: Tensor, target: Ends) -> None:
        """Score other tokens, and keep what was learnt about those that stay. A family may lack this."""
        raise NotImplementedError

    def prepare_for_inference(self) -> Self:
        """Put this module on the target's precision and kernels. After that it can only decode."""
        merge_lora(self)
        cast_parameters(self, self.runtime.dtype)
        use_fast_kernels(self.requires_grad_(False).eval(), self.runtime.kernels)
        return self

    def blocks(self) -> list[nn.Module]:
        """List the units that `train.checkpoint_activations` computes again in the backward pass."""
        return [module for name, module in self.named_modules() if name.endswith(".mlp")]

    @torch.no_grad()
    def grow(
        self, anchor: int, shape: Shape, sampler: Sampler, logits_at: Reader, confidence_at: Reader | None = None
    ) -> Proposal:
        """Grow a chain or a tree. `logits_at(level)` [width, draft vocabulary] scores what follows each token."""
        root = Level(0, torch.full((1,), anchor, device=self.vocabulary.device))
        if shape.grower:
            return shape.grower(root, logits_at)
        if shape.nodes:
            proposal = tree(root, shape, sampler, vocabulary=self.vocabulary, logits_at=logits_at)
        else:
            proposal = chain(
                root, shape, sampler, vocabulary=self.vocabulary, logits_at=logits_at, confidence_at=confidence_at
            )
        if proposal.probabilities is None:
            return proposal
        widened = proposal.probabilities.new_zeros(len(proposal.tokens), self.target_vocab_size)
        return replace(proposal, probabilities=widened.index_copy_(1, self.vocabulary, proposal.probabilities))


class HasHeadInput(ABC):
    """Marks a draft that `train.state_weight` applies to."""

    @abstractmethod
    def head_input(self, states: Tensor) -> Tensor:
        """Return what the head reads, which that loss pulls towards the target's final state."""


def recognising_classes(config: dict[str, Any]) -> list[type[Drafter]]:
    """Return the imported classes that take a draft with this config.json. Users' classes and subclasses come first."""
    found = [each for each in _subclasses(Drafter) if not inspect.isabstract(each) and each.recognises(config)]
    return [each for each in found if not each.is_fallback] or found


def _subclasses(parent: Any) -> Iterator[type[Drafter]]:
    ours_first = sorted(parent.__subclasses__(), key=lambda each: not each.__module__.startswith("distill."))
    for child in reversed(ours_first):
        yield from _subclasses(child)
        yield child


def copy_draft(draft: D) -> D:
    """Return a copy that has its own parameters, and shares all else, such as buffers and caches."""
    frozen = [value for value in vars(draft).values() if isinstance(value, Tensor | Pretrained)]
    return copy.deepcopy(draft, {id(value): value for value in (draft.caches, *draft.buffers(), *frozen)})


def merged_copy(draft: D) -> D:
    """Return a copy to save from, with any LoRA adapters folded in."""
    twin = copy_draft(draft)
    merge_lora(twin)
    return twin


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast only a module's parameters. Unlike `module.to(dtype)`, this leaves RoPE's frequencies in fp32."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)


@dataclass(frozen=True)
class Corpus:
    """Holds the documents of a run, and the function that gives the target's features for them."""

    documents: Sequence[Document]
    features: Callable[[Sequence[Document]], Features]
    known_key: str | None = None  # Saves computing `key`, which reads every document.

    @cached_property
    def key(self) -> str:
        return self.known_key or digest([document.key for document in self.documents])
