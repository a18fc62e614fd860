"""Defines what drafts and the loss need of a target: its embedding, last norm and head, without its layers."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distill import Batch, Document, terms_of
from distill.runtime import Runtime
from distill.runtime.cpu.fused import use_fast_kernels
from distill.runtime.cpu.int16 import Int16Linear
from distill.targets.grammars import Guide, with_masks
from distill.targets.pretrained import Pretrained


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Wrap a weight and a bias in a frozen linear layer, without copying them."""
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return layer


class FrozenHead:
    """Applies a fixed head that gradients pass through. It is no module, so a draft neither trains nor saves it."""

    def __init__(self, weight: Tensor, kernels: str, packed: Callable[[Tensor], Tensor] | None = None) -> None:
        self.weight = weight.detach()
        self._kernels = kernels
        self._packed = packed
        self._apply: Callable[[Tensor], Tensor] | None = None

    def __call__(self, states: Tensor) -> Tensor:
        if self._apply is None and states.is_cpu and torch.is_autocast_enabled("cpu"):
            # For strided states, torch would copy a frozen weight for each anchor.
            return F.linear(states.contiguous(), self._rounded)
        states = states.to(self.weight.dtype)
        return F.linear(states, self.weight) if self._apply is None else self._apply(states)

    @cached_property
    def _rounded(self) -> Tensor:
        """Return the weight in bf16. Autocast would round a frozen one again for every chunk of the loss."""
        return self.weight.bfloat16()

    def prepare_for_inference(self) -> Self:
        """Return an inference-only copy, which reuses the target's own head where it has the same rows."""
        head = copy.copy(self)
        head._apply = self._packed or use_fast_kernels(linear_of(self.weight), self._kernels)
        return head

    def with_weight(self, weight: Tensor) -> "FrozenHead":
        return FrozenHead(weight.to(self.weight), self._kernels)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Ends:
    """Holds the two ends of a target, its embedding and its head. `Target` adds the layers between them."""

    products: str | None = None  # bf16 or int16 in the copy that `Target.for_training` makes.

    def __init__(
        self,
        pretrained: Pretrained,
        runtime: Runtime,
        embedding: Any,
        head: Any,
        *,
        factor: float = 1.0,
        norm: Any = None,
    ) -> None:
        """`factor` scales the logits, besides what `after_head` does. A `Target` has its last `norm` in its decoder."""
        self.pretrained = pretrained
        self.config = pretrained.config
        self.runtime = runtime
        self.embedding: nn.Embedding = embedding
        self.norm = norm
        self.head_weight: Tensor = head.weight
        self.head_bias: Tensor | None = head.bias
        self.vocab_size = len(head.weight)
        self._head: Any = use_fast_kernels(head, runtime.kernels)
        self._factor = factor

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return self.pretrained.stop_tokens

    def guide(self, prompt: Sequence[int]) -> Guide | None:
        """Return what holds a new reply to the constraints of its prompt, if that has any."""
        terms = terms_of(prompt)
        return None if terms == terms.unconstrained else Guide(self.pretrained.grammars, terms)

    def until_end(self, prompt: Sequence[int], reply: Sequence[int]) -> tuple[int, ...]:
        """Cut a reply that was written elsewhere where its prompt's constraints end it."""
        guide = self.guide(prompt)
        return tuple(guide.accept(reply) if guide else reply)

    def pack(
        self, documents: Sequence[Document], device: torch.device, anchors: Sequence[Sequence[int]] | None = None
    ) -> Batch:
        """Pack documents as `Batch.pack` does, with the masks of their grammars."""
        batch = Batch.pack(documents, device, anchors)
        has_grammar = any(any(document.grammars) for document in documents)
        return with_masks(batch, documents, self.pretrained.grammars) if has_grammar else batch

    @staticmethod
    def outline(pretrained: Pretrained) -> "Ends":
        """Return ends of the right sizes that hold no weights, beside which a draft's files can be checked."""
        config = pretrained.config
        runtime = Runtime(torch.device("cpu"), torch.float32, "stock", cuda_graphs=False)
        zeros = torch.zeros(1).expand(config.vocab_size, config.hidden_size)
        return Ends(pretrained, runtime, nn.Embedding.from_pretrained(zeros), head=linear_of(zeros))

    def logits(self, final: Tensor) -> Tensor:
        """Turn final states [..., hidden] into logits [..., vocabulary] in fp32."""
        return self._scale_logits(self._head(final.to(self.runtime.dtype)))

    def partial_head(self, vocabulary: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function like `logits` that scores only some tokens, at their share of the cost."""
        if len(vocabulary) == self.vocab_size:
            return self.logits
        weight = self.head_weight[vocabulary]
        bias = None if self.head_bias is None else self.head_bias[vocabulary]
        if self.products == "bf16":  # Or autocast would round them for every chunk of the loss.
            weight = weight.bfloat16()
            bias = None if bias is None else bias.bfloat16()
        head = linear_of(weight, bias)
        apply = Int16Linear(head) if self.products == "int16" else head
        return lambda final: self._scale_logits(apply(final.to(weight.dtype)))

    def frozen_head(self, vocabulary: Tensor) -> FrozenHead:
        """Return the head's bare weights for some tokens, as a draft uses them."""
        if len(vocabulary) < self.vocab_size:
            return FrozenHead(self.head_weight[vocabulary], self.runtime.kernels)
        return FrozenHead(self.head_weight, self.runtime.kernels, self._head if self.head_bias is None else None)

    def _scale_logits(self, logits: Tensor) -> Tensor:
        logits = after_head(self.config, logits).float()
        return logits if self._factor == 1 else logits * self._factor


def after_head(config: Any, logits: Tensor) -> Tensor:
    """Scale or cap logits where the config asks for it, as Granite, Cohere and Gemma 2 do."""
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits
