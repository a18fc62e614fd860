"""Defines an objective, and the distributions of the draft and the target that it compares."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distill import Sampling, argmax
from distill.objectives.cross_entropy import SoftCrossEntropy
from distill.objectives.log_softmax import LogSoftmaxAt
from distill.targets import Ends
from distill.targets.grammars import forbid

TINY = 1e-12
_WARPED_ROWS = 8  # On a CPU, so that the copies of the target's whole logits stay in its caches.


def cached_property(compute: Callable[[Any], Any]) -> Any:
    """Cache a property without the lock that functools takes in Python 3.11, which `torch.compile` cannot trace."""
    slot = f"_known_{compute.__name__}"

    def get(owner: Any) -> Any:
        if not hasattr(owner, slot):
            setattr(owner, slot, compute(owner))
        return getattr(owner, slot)

    return property(get, doc=compute.__doc__)


class Mass(NamedTuple):
    """Holds the target's probabilities for the whole draft vocabulary, or for the few tokens that top-k may keep."""

    values: Tensor  # [rows, tokens]
    tokens: Tensor | None = None  # [rows, tokens]: indices into the draft's vocabulary, or -1 where the value is 0
    scores: Tensor | None = None  # [rows, tokens]: set if `values` is their softmax


@dataclass
class Teacher:
    """Computes the target's side of the loss, for one draft vocabulary and sampling setting."""

    target: Ends
    vocabulary: Tensor
    sampling: Sampling
    greedy_temperature: float = 1.0

    @property
    def temperature(self) -> float:
        """Return the loss's temperature. Greedy decoding has no spread to learn from, so its target is softened."""
        return self.greedy_temperature if self.sampling.greedy else self.sampling.temperature

    @cached_property
    def _head(self) -> Callable[[Tensor], Tensor]:
        return self.target.partial_head(self.vocabulary)

    @cached_property
    def draft_index(self) -> Tensor:
        """Return each token's index in the draft's vocabulary, or -1, as a tensor [target vocabulary]."""
        index = self.vocabulary.new_full((self.target.vocab_size,), -1)
        return index.index_copy_(0, self.vocabulary, torch.arange(len(self.vocabulary), device=index.device))

    @torch.no_grad()
    def mass(self, final: Tensor, masks: Tensor | None = None) -> Mass:
        """Turn the target's final states [rows, hidden] into its probabilities on the draft's vocabulary.

        When sampling, these are the target's own probabilities, which sum to less than 1 on a reduced vocabulary.
        When greedy, only their ratios matter, so the rest of the head is skipped.
        `masks` [rows, bytes] say which tokens a grammar allows.
        """
        if self.sampling.greedy:
            logits = self._head(final)
            logits = logits if masks is None else forbid(logits, masks, self.vocabulary)
            scores = logits if self.temperature == 1 else logits / self.temperature
            return Mass(scores.softmax(-1), scores=scores)
        logits = self.target.logits(final)
        logits = logits if masks is None else forbid(logits, masks)
        candidates = self.sampling.candidates(logits)
        if candidates is not None:
            tokens = self.draft_index[candidates]
            return Mass(self.sampling.probabilities(logits.gather(1, candidates)) * (tokens >= 0), tokens)
        if not logits.is_cpu or torch.compiler.is_compiling():  # Each number of pieces would compile anew.
            return Mass(self._probabilities(logits))
        return Mass(torch.cat([*map(self._probabilities, logits.split(_WARPED_ROWS))]))

    def _probabilities(self, logits: Tensor) -> Tensor:
        probabilities = self.sampling.probabilities(logits)
        return probabilities if len(self.vocabulary) == self.target.vocab_size else probabilities[:, self.vocabulary]


@dataclass
class Chunk:
    """Holds the predictions from some anchors. q is the draft's distribution and p the target's.

    Tensors are [anchors, depth] or [anchors, depth, draft vocabulary]. Each is computed when first asked for.
    """

    logits: Tensor
    labels: Tensor  # The reply's own token, as an index into the draft's vocabulary, or -1.
    valid: Tensor
    weights: Tensor  # The decay by depth; 0 where not valid.
    progress: float  # The share of training that is done.
    teacher: Teacher
    final: Tensor  # [rows, hidden]: the target's states, once each, although neighbouring anchors share them.
    rows: Tensor  # Which row of `final` teaches each prediction.
    masks: Tensor | None = None  # [rows, bytes]: the tokens that a grammar allows after each row of `final`

    @cached_property
    def log_q(self) -> Tensor:
        temperature = self.teacher.temperature
        return (self.logits if temperature == 1 else self.logits.float() / temperature).log_softmax(-1, torch.float32)

    @cached_property
    def q(self) -> Tensor:
        return self.log_q.exp()

    @cached_property
    def _mass(self) -> Mass:
        return self.teacher.mass(self.final, self.masks)

    @cached_property
    def _p(self) -> Tensor:
        mass = self._mass.values
        return mass if self.teacher.sampling.greedy else mass / mass.sum(-1, True).clamp(min=TINY)

    @cached_property
    def _support(self) -> Tensor | None:
        """Return the tokens [anchors, depth, few] outside which p is 0, as in `Mass`, if the teacher names them."""
        return None if self._mass.tokens is None else self._mass.tokens[self.rows]

    @cached_property
    def _log_q_at_label_and_support(self) -> Tensor:
        label = self.labels.clamp(min=0)[..., None]
        tokens = torch.cat([label, torch.where(self._support >= 0, self._support, label)], -1)
        return LogSoftmaxAt.apply(self.logits, tokens, self.teacher.temperature)

    @cached_property
    def _log_q_on_support(self) -> Tensor:
        """Return `log_q` for the tokens that `_mass` has values for, which are all that most objectives need."""
        return self.log_q if self._support is None else self._log_q_at_label_and_support[..., 1:]

    @cached_property
    def label_log_q(self) -> Tensor:
        """Return `log_q` of the reply's own token. Where the draft's vocabulary lacks that, the value is void."""
        if self.teacher.sampling.greedy or self._support is None:  # When greedy, this needs no teacher.
            return self.at_labels(self.log_q)
        return self._log_q_at_label_and_support[..., 0]

    @cached_property
    def _label_mass(self) -> Tensor:
        if self._support is None:
            return self._mass.values[self.rows, self.labels.clamp(min=0)]
        return (self._mass.values[self.rows] * (self._support == self.labels[..., None])).sum(-1)

    @cached_property
    def p(self) -> Tensor:
        """Return the target's distribution, renormalised on the draft's vocabulary."""
        p = self._p
        if self._mass.tokens is not None:
            p = p.new_zeros(len(p), self.logits.shape[-1]).scatter_add_(1, self._mass.tokens.clamp(min=0), p)
        return torch.embedding(p, self.rows)

    @cached_property
    def entropy(self) -> Tensor:
        """Return the entropy of the target's distribution p."""
        p = self._p
        scores = self._mass.scores
        if scores is None or not p.is_cpu:
            return -p.clamp(min=TINY).log_().mul_(p).sum(-1)[self.rows]
        # On a CPU, a logarithm for each token would take longer than the softmax did.
        return (scores.amax(-1) - p.amax(-1).log() - (p * scores).sum(-1))[self.rows]

    @cached_property
    def _likeliest(self) -> Tensor:
        return argmax(self.logits.detach())

    @cached_property
    def cross_entropy(self) -> Tensor:
        """Return the cross-entropy of q against p."""
        if self._support is not None or not (self.logits.is_cpu and self.logits.dtype == torch.bfloat16):
            return -(torch.embedding(self._p, self.rows) * self._log_q_on_support).sum(-1)
        losses = SoftCrossEntropy.apply(
            self.logits.flatten(0, 1), self._likeliest.flatten(), self._p, self.rows.flatten(), self.teacher.temperature
        )
        return losses.view_as(self.rows)

    @cached_property
    def overlap(self) -> Tensor:
        """Return the chance that verification accepts the draft's token at each position, given that it gets there."""
        if self.teacher.sampling.greedy:
            return self.survival  # A match of argmaxes has no gradient, so q of the target's argmax stands in.
        q = self.q if self._support is None else self._log_q_on_support.exp()
        return torch.minimum(q, torch.embedding(self._mass.values, self.rows)).sum(-1)

    @cached_property
    def survival(self) -> Tensor:
        """Return the chance that the reply's token at each position came as an accepted proposal, given that token."""
        q = self.label_log_q.exp() * (self.labels >= 0)
        if self.teacher.sampling.greedy:
            return q
        return (q / self._label_mass.clamp(min=TINY)).clamp(max=1)

    @cached_property
    def measured(self) -> tuple[Tensor, Tensor]:
        """Return `overlap` and `survival` for metrics: with no gradient, and as true argmax matches when greedy."""
        if self.teacher.sampling.greedy:
            hits = (self._likeliest == self.labels).float()
            return hits, hits
        return self.overlap.detach(), self.survival.detach()

    def at_labels(self, values: Tensor) -> Tensor:
        return values.gather(2, self.labels.clamp(min=0)[..., None])[..., 0]

    def weighted(self, losses: Tensor) -> Tensor:
        return (losses * self.weights).sum()


def chain_acceptance(overlap: Tensor, survival: Tensor) -> Tensor:
    """Return the chance [anchors, depth] that a chain is accepted through each depth.

    On replies sampled from the target this is unbiased. The product of the overlaps is not: it counts the future
    of every earlier token, also of those that the draft would not have proposed.
    """
    reached = [torch.ones_like(survival[:, 0])]
    for column in survival.unbind(1)[:-1]:  # The gradient of cumprod would wait for the device.
        reached.append(reached[-1] * column)
    return overlap * torch.stack(reached, 1)


@dataclass
class Objective(ABC):
    """Scores the draft's predictions against the target. A file in conf/objective names a subclass as `_target_`."""

    @abstractmethod
    def __call__(self, chunk: Chunk) -> Tensor:
        """Return the loss, summed over the chunk. The caller divides by the weights of the whole step."""
