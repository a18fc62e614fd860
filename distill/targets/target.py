"""Runs the target, and refuses a model that cannot be one."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from distill import UserError, first_line, require
from distill.runtime import IMPLEMENTATION, CachedStep, CachePool, KVCache, PackedStep, Runtime, Step, needing_memory
from distill.runtime.fused import use_fast_kernels, with_bf16_products
from distill.targets.head import FrozenHead
from distill.targets.pretrained import Pretrained, attention_sizes, layer_configs
from distill.targets.sharding import shard

T = TypeVar("T")


class Features(NamedTuple):
    """Holds the target's hidden states at some positions."""

    taps: Tensor  # [..., taps * hidden]: the residual stream entering each tapped layer
    final: Tensor  # [..., hidden]: after the last norm, so the head turns it into the exact distribution


class Target:
    """Runs a plain transformers model, with a cache that rolls back and taps on its residual stream."""

    bf16_products = False  # Whether this is the copy that `for_training` makes.

    @needing_memory("while loading the target", "Raise target.shards under torchrun, or set runtime.precision=bf16.")
    def __init__(self, source: Pretrained, runtime: Runtime, mesh: DeviceMesh | None = None) -> None:
        """Load and check the model. With a mesh, its ranks hold it together, and must all make the same calls."""
        require_supported(source)
        runtime = runtime if mesh is None else replace(runtime, kernels="stock", cuda_graphs=False)
        self.source, self.runtime, self.config, self._mesh = source, runtime, source.config, mesh
        model = source.load(runtime.dtype, runtime.device if mesh is None else "cpu", "eager").requires_grad_(False)
        if mesh is not None:
            shard(model, source, mesh)
            model.to(runtime.device)
        self.embedding: torch.nn.Embedding = model.get_input_embeddings()
        self.head_weight: Tensor = model.get_output_embeddings().weight
        self.head_bias: Tensor | None = model.get_output_embeddings().bias
        self.vocab_size = len(self.head_weight)
        self.stop_tokens = source.stop_tokens
        self.caches = CachePool(runtime)

        probe = torch.arange(3, 11, device=runtime.device)[None] % self.vocab_size
        expected = model(probe, use_cache=False).logits.float()
        model.set_attn_implementation(IMPLEMENTATION)
        use_fast_kernels(model, runtime.kernels)
        self.decoder, self._head = model.get_decoder(), model.get_output_embeddings()
        self._layers = decoder_layers(self.decoder)
        self._hooks: dict[int, Any] = {}
        self._tapped: dict[int, Tensor] = {}
        self._check(probe, expected)

    @classmethod
    def outline(cls, source: Pretrained) -> Self:
        """Return a target with sizes but no weights: a draft can be loaded beside it, but nothing can run."""
        target, config = cls.__new__(cls), source.config
        target.source, target.config, target.vocab_size = source, config, config.vocab_size
        target.runtime = Runtime(torch.device("cpu"), torch.float32, "stock", cuda_graphs=False)
        target.head_weight, target.head_bias = torch.zeros(1).expand(config.vocab_size, config.hidden_size), None
        target.embedding, target._head = torch.nn.Embedding.from_pretrained(target.head_weight), None
        return target

    def for_training(self) -> Self:
        """Return the target that writes replies, features and teacher logits: this one, or a copy in bf16."""
        runtime = self.runtime
        if self.bf16_products or runtime.training_dtype != torch.bfloat16 or not runtime.has_bf16_kernels:
            return self
        self._tap(())
        twin, parts = copy.copy(self), torch.nn.ModuleDict({"decoder": self.decoder, "head": self._head})
        twin.decoder, twin._head = with_bf16_products(parts).children()
        twin._layers, twin._hooks, twin._tapped, twin.bf16_products = decoder_layers(twin.decoder), {}, {}, True
        twin.caches = CachePool(runtime)
        return twin

    def forward(
        self,
        cache: KVCache,
        tokens: Tensor,
        start: Sequence[int],
        taps: tuple[int, ...] = (),
        row: int = 0,
        visible: Tensor | None = None,
    ) -> Features:
        """Run tokens [rows, width], each row following the first `start[i]` positions of its row of the cache."""
        return Features(*cache.run(self._cached_pass, tokens, start=start, row=row, options=(taps,), visible=visible))

    @torch.no_grad()
    def forward_packed(self, sequences: Sequence[Sequence[int]], taps: tuple[int, ...]) -> Features:
        """Run whole sequences in one pass with no cache, giving [tokens, ...]. The native kernels cannot do this."""
        rows = [[token for each in sequences for token in each], [i for each in sequences for i in range(len(each))]]
        tokens, positions = torch.tensor(rows, device=self.runtime.device).split(1)
        step = PackedStep([len(each) for each in sequences])
        return Features(*(part[0] for part in self._pass(step, tokens, positions, taps)))

    def logits(self, final: Tensor) -> Tensor:
        """Turn final states [..., hidden] into logits [..., vocabulary] in fp32."""
        return after_head(self.config, self._head(final.to(self.runtime.dtype))).float()

    def partial_head(self, vocabulary: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function like `logits` that scores only some tokens, at their share of the cost."""
        if len(vocabulary) == self.vocab_size:
            return self.logits
        weight, bias = self.head_weight[vocabulary], None if self.head_bias is None else self.head_bias[vocabulary]
        return lambda final: after_head(self.config, F.linear(final.to(weight.dtype), weight, bias)).float()

    def frozen_head(self, vocabulary: Tensor) -> FrozenHead:
        """Return the head's bare weights for some tokens, as a draft uses them."""
        if len(vocabulary) < self.vocab_size:
            return FrozenHead(self.head_weight[vocabulary], self.runtime.kernels)
        return FrozenHead(self.head_weight, self.runtime.kernels, self._head if self.head_bias is None else None)

    def cache_bytes(self, tokens: int) -> int:
        width = sum(kv_heads * dim for _, kv_heads, dim in map(attention_sizes, layer_configs(self.config)))
        return 2 * width * tokens * self.runtime.dtype.itemsize

    def rows_that_fit(self, capacity: int) -> int:
        """Return how many cache rows of `capacity` tokens fit in half of the free memory, and at least 1."""
        shards = 1 if self._mesh is None else self._mesh.size()
        return self.broadcast(max(1, shards * self.runtime.free_memory() // 2 // self.cache_bytes(capacity)))

    def broadcast(self, value: T) -> T:
        """Return the first shard's value on every shard, so that all take the same branch."""
        values = [value]
        if self._mesh is not None:
            torch.distributed.broadcast_object_list(values, group=self._mesh.get_group(), group_src=0)
        return values[0]

    def _cached_pass(self, step: CachedStep, tokens: Tensor, taps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        return self._pass(step, tokens, step.positions, taps)

    def _pass(self, step: Step, tokens: Tensor, positions: Tensor, taps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        self._tap(taps)
        final = self.decoder(tokens, position_ids=positions, use_cache=False, step=step).last_hidden_state
        tapped = [self._tapped.pop(tap) for tap in taps]
        return torch.cat(tapped, -1) if taps else final[..., :0], final

    def _tap(self, taps: tuple[int, ...]) -> None:
        """Put hooks on the tapped layers alone, so that plain decoding pays for none."""
        if taps != tuple(self._hooks):
            for hook in self._hooks.values():
                hook.remove()
            keep = functools.partial(_keep, self._tapped)
            self._hooks = {t: self._layers[t].register_forward_pre_hook(functools.partial(keep, t)) for t in taps}

    def _check(self, probe: Tensor, expected: Tensor) -> None:
        """Refuse a model whose own logits our cache, kernels and head do not reproduce."""
        refusal = f"{self.source.name} ({self.config.model_type}) is not supported as a target"
        cache = KVCache(Runtime(self.runtime.device, self.runtime.dtype, self.runtime.kernels, cuda_graphs=False))
        try:
            final = [self.forward(cache, probe[:, :5], [0], (0,)).final, self.forward(cache, probe[:, 5:], [5]).final]
        except (TypeError, AttributeError, IndexError, NotImplementedError, RuntimeError) as error:
            if isinstance(error, torch.distributed.DistError) or "gloo" in str(error):  # Another shard's fault.
                raise
            raise UserError(f"{refusal}: {first_line(error)}") from error
        gap = float((self.logits(torch.cat(final, 1)) - expected).norm() / expected.norm())
        tolerance = 1e-3 if self.runtime.dtype == torch.float32 else 0.15
        require(gap < tolerance, f"{refusal}: through our cache, its logits differ from its own by {gap:.1%}.")


def _keep(tapped: dict[int, Tensor], layer: int, _: Any, inputs: tuple[Tensor, ...]) -> None:
    tapped[layer] = inputs[0]


def require_supported(source: Pretrained) -> None:
    fix = "Use the model that it was made from."
    require(not source.is_quantised, f"{source.name} is quantised, which is not supported. {fix}")
    kinds = set(getattr(source.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    reason = "Rejected tokens can only be rolled back in full and sliding-window attention"
    require(
        not kinds, f"{source.name} has {', '.join(sorted(kinds))} layers. {reason}, so this model is not supported."
    )


def decoder_layers(decoder: Any) -> Any:
    """Return a decoder's stack of layers, whatever the architecture calls it."""
    stacks = [child for child in decoder.children() if isinstance(child, torch.nn.ModuleList)]
    require(stacks, f"{type(decoder).__name__} has no plain stack of layers, so it is not supported.")
    return max(stacks, key=len)


def after_head(config: Any, logits: Tensor) -> Tensor:
    """Scale or cap logits where the config asks for it, as Granite, Cohere and Gemma 2 do."""
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits
