"""Computes the training loss of a batch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distill import Batch, Document
from distill.drafters import Drafter, HasHeadInput
from distill.objectives.base import Chunk, Objective, Teacher, chain_acceptance
from distill.objectives.on_policy import anchor_weights
from distill.objectives.states import StateLoss
from distill.targets import Features


class Narrowed(NamedTuple):
    """Holds both sides of the loss for a part of the draft's vocabulary."""

    teacher: Teacher
    head: Callable[[Tensor], Tensor]  # From the draft's `head_input` to logits.


@dataclass
class Loss:
    """Applies both heads and an objective chunk by chunk, so that the chunk's size bounds the logits' memory."""

    objective: Objective
    teacher: Teacher
    depth: int
    _: KW_ONLY
    depth_decay: float = 0.8
    chunk: int = 512  # Predictions whose logits exist at one time.
    on_policy: float = 0.0  # The share of the anchors' weight that goes to where rounds begin.
    state_loss: StateLoss | None = None
    narrowed: Narrowed | None = field(default=None, init=False, repr=False)  # The present step's shortlist, if any.
    _compiled: Callable[[Chunk], Tensor] | None = field(default=None, init=False, repr=False)

    def compile(self) -> None:
        """Have torch fuse the objective's many passes over the logits."""
        self._compiled = torch.compile(self.objective.__call__, dynamic=True)

    def weights(self, valid: Tensor) -> Tensor:
        """Return the decay by depth [anchors, depth], which is 0 past the end of a reply."""
        return valid * self.depth_decay ** torch.arange(self.depth, device=valid.device)

    def total_weight(self, document: Document, anchors: Sequence[int]) -> float:
        """Return the sum of `weights` for a document's ascending anchors, computed on the host."""
        spans = [(bisect_left(anchors, span.start), span.stop) for span in document.spans]
        counts = (sum(bisect_left(anchors, end - d, first) - first for first, end in spans) for d in range(self.depth))
        return sum(self.depth_decay**d * count for d, count in enumerate(counts))

    def __call__(
        self, drafter: Drafter, batch: Batch, features: Features, progress: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and counts [3, depth] of predictions, accepted ones, and accepted chains.

        Each chunk is differentiated at once and its logits freed. The returned loss carries those gradients,
        so one `backward` finishes the step, with nothing computed twice.
        """
        unroll = drafter.unroll(batch, features.taps, self.depth)
        chain, _ = batch.chain(self.depth)
        previous = batch.tokens[chain]
        teacher = self.narrowed.teacher if self.narrowed else self.teacher
        labels = teacher.draft_index[batch.labels[chain]]
        weights = self.weights(unroll.valid)
        parts, distinct = batch.chunks(max(1, self.chunk // self.depth), self.depth)
        positions, rows = _unique(chain, distinct)
        final = features.final.index_select(0, positions)
        trainable = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
        head_gradients: dict[int, Tensor] = {}
        state_gradients = torch.empty_like(unroll.states)
        values = []
        measured = []
        for part, taught in parts:
            states = unroll.states[part].detach().requires_grad_()
            chunk = Chunk(
                logits=self._logits(drafter, states, previous[part]),
                labels=labels[part],
                valid=unroll.valid[part],
                weights=weights[part],
                progress=progress,
                teacher=teacher,
                final=final[taught],
                rows=rows[part] - taught.start,
                masks=batch.masks_at(positions[taught]),
            )
            value = self._chunk_loss(drafter, chunk, states, previous_tokens=previous[part])
            state_gradients[part], *gradients = torch.autograd.grad(value, [states, *trainable], allow_unused=True)
            for index, gradient in enumerate(gradients):
                if gradient is not None:
                    head_gradients[index] = head_gradients[index] + gradient if index in head_gradients else gradient
            values.append(value.detach())
            measured.append(chunk.measured)
            del chunk, value  # Or two chunks' logits would exist at once.
        total = torch.stack(values).sum()
        acceptance, survival = (torch.cat(each) for each in zip(*measured, strict=True))
        rates = torch.stack([torch.ones_like(acceptance), acceptance, chain_acceptance(acceptance, survival)])
        if self.on_policy:  # The rounds are known only here, so this reaches the states and not the head's own weights.
            state_gradients *= anchor_weights(batch, survival, self.on_policy)[:, None, None]
        if unroll.confidence is not None:
            total = total + F.binary_cross_entropy_with_logits(unroll.confidence, acceptance, weights, reduction="sum")
        surrogate = (unroll.states * state_gradients).sum()
        for index, gradient in head_gradients.items():
            surrogate = surrogate + (trainable[index] * gradient).sum()
        return total + (surrogate - surrogate.detach()), (rates * unroll.valid).sum(1)

    def _logits(self, drafter: Drafter, states: Tensor, previous_tokens: Tensor) -> Tensor:
        if self.narrowed and isinstance(drafter, HasHeadInput):
            return self.narrowed.head(drafter.head_input(states))
        return drafter.training_logits(states, previous_tokens)

    def _chunk_loss(self, drafter: Drafter, chunk: Chunk, states: Tensor, previous_tokens: Tensor) -> Tensor:
        """Add up the objective and any further losses of a chunk."""
        value = (self._compiled or self.objective)(chunk)
        extra = drafter.extra_loss(states, previous_tokens, chunk.logits, chunk.labels, self.teacher.temperature)
        if extra is not None:
            value = value + chunk.weighted(extra)
        if self.state_loss and isinstance(drafter, HasHeadInput):
            value = value + chunk.weighted(self.state_loss(drafter.head_input(states), chunk.final, chunk.rows))
        return value


def _unique(chain: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `chain.unique(return_inverse=True)` from a known `count`, so as not to wait for the device."""
    first = chain[:, 0]
    last = chain[:, -1]
    skipped = F.pad((first[1:] - last[:-1] - 1).clamp(min=0), (1, 0)).cumsum(0)
    rows = chain - (first[:1] + skipped)[:, None]
    return chain.new_zeros(count).scatter_(0, rows.flatten(), chain.flatten()), rows
