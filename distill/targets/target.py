"""Runs the target: on our static cache, which is the fast path, or on transformers' own, which is the general path."""

import copy
import functools
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from distill import Document, UserError, first_line, image_key, log, require, strip_marks, terms_of
from distill.images import Images
from distill.runtime import IMPLEMENTATION, CachedStep, CachePool, KVCache, PackedStep, Runtime, needing_memory
from distill.runtime.attention import pass_width
from distill.runtime.cpu.compiled import COMPILED
from distill.runtime.cpu.fused import use_fast_kernels, with_rounded_products
from distill.targets.ends import Ends, after_head
from distill.targets.general import ModelCache, ModelCaches
from distill.targets.gpu_kernels import WITHOUT_HUB, choose_experts, fetch_hub_kernels, suggesting_hub_kernels
from distill.targets.lora import Switch, add_adapters
from distill.targets.pretrained import Pretrained, text_decoder
from distill.targets.probe import LENGTH, Probe
from distill.targets.sharding import shard
from distill.targets.support import CHAINS_ONLY, refusal, require_supported, why_general

T = TypeVar("T")
FINAL = -1  # As a tap, the final state: what leaves the last norm.
_PROMPT = 5  # Of the probe's tokens, the first are a prompt, and those up to `_ACCEPTED` are accepted.
_ACCEPTED = 7
_TOO_LARGE = "Set features.mode=engine or runtime.precision=bf16. target.shards under torchrun works too, but is slow."


class Features(NamedTuple):
    """Holds the target's hidden states at some positions."""

    taps: Tensor  # [..., taps * hidden]: the residual stream entering each tapped layer
    final: Tensor  # [..., hidden]: after the last norm, so the head turns it into the exact distribution


class Target(Ends):
    """Runs a plain transformers model, with a cache that rolls back and taps on its residual stream."""

    is_general = False  # Whether it runs on transformers' own cache, and not on our static one.
    pads = True  # Whether prompts of different lengths can share a batch.
    images: Images | None = None

    @needing_memory("while loading the target", _TOO_LARGE)
    def __init__(
        self,
        pretrained: Pretrained,
        runtime: Runtime,
        mesh: DeviceMesh | None = None,
        general: bool = False,
        images: Images | None = None,
    ) -> None:
        """Load the model, and set it up in the fastest way that gives its own logits.

        With a mesh, its ranks hold it together, and must all make the same calls. `general` rules out the fast
        path. So do `images`, which the stock model reads with its own masks and positions.
        """
        require_supported(pretrained)
        runtime = runtime if mesh is None else replace(runtime, kernels="stock", cuda_graphs=False, hub_kernels=False)
        self.pretrained = pretrained
        self.images = images
        self._mesh = mesh
        asked = "target.general_path is set" if general else "the prompts have images" if images else None
        reason = why_general(pretrained.config) or asked
        attentions = "sdpa", "eager"
        attempts = itertools.product(
            attentions if reason else (IMPLEMENTATION, *attentions), (runtime.kernels, "stock")
        )
        model = probe = None
        for attention, kernels in dict.fromkeys(attempts):
            self.runtime = replace(runtime, kernels=kernels)
            self.is_general = attention != IMPLEMENTATION
            model = model or self._load()
            try:
                probe = probe or Probe(model, runtime.dtype == torch.float32 and not pretrained.is_quantised)
                model.set_attn_implementation(attention)
                if not self.is_general:
                    choose_experts(text_decoder(model), runtime)
                stock = model
                # Other kernels change it for good.
                model = model if kernels == "stock" else None
                self._set_up(stock, probe)
                break
            except Exception as error:  # A model can raise anything.
                if isinstance(error, torch.distributed.DistError | torch.OutOfMemoryError) or "gloo" in str(error):
                    raise
                fault = error
                reason = reason or first_line(error)
        else:
            fix = f"\n{WITHOUT_HUB}" if runtime.hub_kernels else ""
            raise UserError(f"{refusal(pretrained)}: {first_line(fault)}{fix}") from fault
        if self.is_general:
            log.info("%s runs on the general path (%s).", pretrained.name, reason)
        if kernels != runtime.kernels:
            log.info("%s runs on stock kernels, since its code does not work with others.", pretrained.name)

    def _load(self) -> Any:
        device = self.runtime.device if self._mesh is None else "cpu"
        fetches = self.runtime.hub_kernels
        with suggesting_hub_kernels(self.pretrained, self.runtime) if self._mesh is None else nullcontext():
            model = self.pretrained.load(
                self.runtime.dtype, device, "eager", whole=bool(self.images), hub_kernels=fetches
            )
        add_adapters(model, self.pretrained)
        model.requires_grad_(False)
        if fetches:
            fetch_hub_kernels(model, self.pretrained.name)
        if self._mesh is not None:
            shard(model, self.pretrained, self._mesh)
            model.to(self.runtime.device)
        return model

    def _set_up(self, model: Any, probe: Probe) -> None:
        """Take the model's parts and put them on our kernels. Raise an error if they do not give the model's logits."""
        factor = probe.factor(after_head(self.pretrained.config, probe.bare))
        embedding = model.get_input_embeddings()
        super().__init__(self.pretrained, self.runtime, embedding, model.get_output_embeddings(), factor=factor)
        self._wrapper: Any = model.base_model if self.images else None
        self._use_decoder(use_fast_kernels(text_decoder(model), self.runtime.kernels, not self.is_general))
        self._probed = _check_rollback(self, probe)
        _check_packing(self, probe)
        if self.is_general:
            try:
                _check_padding(self, probe)
            except (ValueError, RuntimeError, IndexError):
                self.pads = False

    def _use_decoder(self, decoder: Any) -> None:
        self.decoder = decoder
        self._layers = decoder_layers(decoder)
        self._adapters = Switch(decoder, self.pretrained)
        self.caches: Any = ModelCaches(decoder) if self.is_general else CachePool(self.runtime)
        self._spare = self.new_cache()
        self._hooks: dict[int, Any] = {}
        self._tapped: dict[int, Tensor] = {}

    def for_training(self) -> Self:
        """Return the target that writes replies, features and teacher logits: this one, or a faster, rounded copy."""
        if self.products or not (products := self.runtime.rounded_products):
            return self
        self._tap(())
        parts = torch.nn.ModuleDict({"decoder": self.decoder, "head": self._head, "wrapper": self._wrapper})
        twin = copy.copy(self)
        copied = with_rounded_products(parts, products)
        twin._use_decoder(copied.decoder)
        twin._head = copied.head
        twin._wrapper = copied.wrapper
        twin.products = products
        return twin

    def new_cache(self, rows: int = 1, capacity: int = 256) -> Any:
        return ModelCache(self.decoder) if self.is_general else KVCache(self.runtime, rows, capacity)

    def adapt(self, ids: Sequence[int]) -> None:
        """Switch to the adapter of a prompt, or to the base. It holds for `forward`; all that take ids call this."""
        self._adapters.select(terms_of(ids).adapter)

    def forward(
        self,
        cache: KVCache | ModelCache,
        tokens: Tensor,
        start: Sequence[int],
        taps: tuple[int, ...] = (),
        row: int = 0,
        visible: Tensor | None = None,
    ) -> Features:
        """Run tokens [rows, width], each row following the first `start[i]` positions of its row of the cache."""
        if isinstance(cache, KVCache):
            options = taps, self._adapters.active
            parts = cache.run(self._cached_pass, tokens, start=start, row=row, options=options, visible=visible)
            return Features(*parts)
        require(visible is None, f"{self.pretrained.name} {CHAINS_ONLY}. Unset eval.tree_nodes.")
        if row or len(set(start)) > 1:
            raise ValueError("on the general path, a pass covers all rows and starts at one place")
        cache.rewind(start[0], tokens.shape[1])
        return self.append(cache, tokens, taps)

    def prefill(
        self, cache: KVCache | ModelCache, ids: Sequence[int], taps: tuple[int, ...] = (), *, start: int = 0
    ) -> Features:
        """Run a prompt, with its images and any tokens after it, and give [1, tokens, ...].

        The first `start` tokens are left out, and the cache must hold them already.
        """
        if isinstance(cache, ModelCache) and not start:
            return self.prefill_rows(cache, [ids], taps)
        self.adapt(ids)
        tokens = torch.tensor([strip_marks(ids[start:])], device=self.runtime.device)
        if isinstance(cache, ModelCache):
            return self.append(cache, tokens, taps)
        return self.forward(cache, tokens, [start], taps)

    def prefill_rows(self, cache: ModelCache, rows: Sequence[Sequence[int]], taps: tuple[int, ...] = ()) -> Features:
        """Run prompts on the general path, padded on the left. All have one adapter, and images or none."""
        self.adapt(rows[0])
        device = self.runtime.device
        width = max(map(len, rows))
        tokens = torch.tensor([[0] * (width - len(row)) + strip_marks(row) for row in rows], device=device)
        if image_key(rows[0]) is None:
            cache.begin(torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device))
            return self.append(cache, tokens, taps)
        if self.images is None:
            raise ValueError("the target was loaded without its vision model")
        inputs = self.images.inputs(rows).to(device, self.runtime.dtype)
        with cache.reading_images(self.decoder, inputs["attention_mask"]) as arguments:
            parts = [self._pass(self._wrapper, taps, **inputs, **arguments)]
        if cache.length < width:
            parts.append(self.append(cache, tokens[:, cache.length :], taps))
        return _concatenate(parts)

    def features_of(
        self, cache: KVCache | ModelCache, document: Document, taps: tuple[int, ...], *, start: int = 0
    ) -> Features:
        """Run a document, giving [tokens, ...]. The trunk of a dialogue runs once, whatever branches from it.

        `start` is as for `prefill`, and no branch may fork before it.
        """
        (_, length), *branches = document.segments
        if not branches:
            return Features(*(part[0] for part in self.prefill(cache, document.marked_tokens, taps, start=start)))
        self.adapt(document.prompt)
        tokens = torch.tensor([document.tokens], device=self.runtime.device)
        trunk, *tails = tokens.split([length, *(rows for _, rows in branches)], 1)
        order = sorted(range(len(tails)), key=lambda index: branches[index][0])
        parts = dict[int, Features]()
        if isinstance(cache, KVCache):  # A branch overwrites the trunk from its fork on, so the latest goes first.
            pieces = [self.forward(cache, trunk[:, start:], [start], taps)]
            parts = {index: self.forward(cache, tails[index], [branches[index][0]], taps) for index in order[::-1]}
        else:  # A recurrent state cannot go back, so each branch runs on a copy of the cache at its fork.
            if not start:
                cache.begin()
            pieces = []
            for index in order:
                if cache.length < branches[index][0]:
                    pieces.append(self.append(cache, trunk[:, cache.length : branches[index][0]], taps))
                parts[index] = self.append(cache.copy(), tails[index], taps)
            pieces.append(self.append(cache, trunk[:, cache.length :], taps))
        return Features(*(part[0] for part in _concatenate([*pieces, *(parts[index] for index in sorted(parts))])))

    def forward_packed(self, sequences: Sequence[Sequence[int]], taps: tuple[int, ...]) -> Features:
        """Run whole sequences, giving [tokens, ...]. They share one pass only where that keeps them apart."""
        is_mixed = len({terms_of(each).adapter for each in sequences}) > 1
        # A recurrent state would leak into the next sequence, and fused layers always write a cache.
        if is_mixed or self.is_general or self.runtime.kernels == COMPILED:
            parts = [self.prefill(self._spare, each, taps) for each in sequences]
            return Features(*(part[0] for part in _concatenate(parts)))
        self.adapt(sequences[0])
        rows = [strip_marks([*itertools.chain(*sequences)]), [i for each in sequences for i in range(len(each))]]
        # From pinned memory, the copy does not wait for the GPU to finish the micro-batch before.
        host = torch.tensor(rows, pin_memory=self.runtime.device.type == "cuda")
        tokens, positions = host.to(self.runtime.device, non_blocking=True).split(1)
        step = PackedStep([len(each) for each in sequences])
        features = self._pass(self.decoder, taps, tokens, position_ids=positions, use_cache=False, step=step)
        return Features(*(part[0] for part in features))

    def cache_bytes(self, tokens: int) -> int:
        return self._probed.size(tokens)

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

    def _cached_pass(self, step: CachedStep, tokens: Tensor, taps: tuple[int, ...], adapter: str | None) -> Features:
        """Run a pass. The `adapter` only gives each one a CUDA graph of its own."""
        return self._pass(self.decoder, taps, tokens, position_ids=step.positions, use_cache=False, step=step)

    def append(self, cache: ModelCache, tokens: Tensor, taps: tuple[int, ...]) -> Features:
        """Run tokens after all that a cache of the general path holds."""
        # Padding is dealt with in the first pass only, and a rollback undoes only the last.
        is_whole = cache.mask is not None or cache.records
        pieces = [tokens] if is_whole else tokens.split(pass_width(cache.length + tokens.shape[1], tokens.device), 1)
        return _concatenate([self._pass(self.decoder, taps, piece, **cache.arguments(piece)) for piece in pieces])

    @torch.no_grad()
    def _pass(self, model: Any, taps: tuple[int, ...], *inputs: Tensor, **arguments: Any) -> Features:
        self._tap(tuple(tap for tap in taps if tap != FINAL))
        final = model(*inputs, **arguments).last_hidden_state
        tapped = [final if tap == FINAL else _one_stream(self._tapped.pop(tap), final) for tap in taps]
        return Features(torch.cat(tapped, -1) if taps else final[..., :0], final)

    def _tap(self, taps: tuple[int, ...]) -> None:
        """Put hooks on the tapped layers alone, so that plain decoding pays for none."""
        if taps != tuple(self._hooks):
            for hook in self._hooks.values():
                hook.remove()
            keep = {tap: functools.partial(_keep, self._tapped, tap) for tap in taps}
            self._hooks = {t: self._layers[t].register_forward_pre_hook(keep[t], with_kwargs=True) for t in taps}


def _check_rollback(target: Target, probe: Probe) -> Any:
    """Prefill, verify a proposal that goes wrong, go on from where it did, and take a step. Return the cache."""
    tokens = probe.tokens
    cache = target.new_cache() if target.is_general else KVCache(replace(target.runtime, cuda_graphs=False))
    first = target.forward(cache, tokens[:, :_PROMPT], [0], taps=(0,))
    if first.taps.shape != first.final.shape:
        raise ValueError("what enters its layers is not one hidden state for each token")
    proposal = torch.cat([tokens[:, _PROMPT:_ACCEPTED], tokens[:, :2]], 1)
    verified = target.forward(cache, proposal, [_PROMPT]).final[:, : _ACCEPTED - _PROMPT]
    probe.compare(target.logits(torch.cat([first.final, verified], 1)[0]), "through the cache")
    later = target.forward(cache, tokens[:, _ACCEPTED:-1], [_ACCEPTED]).final
    probe.compare(target.logits(later[0]), "after a rollback", _ACCEPTED)
    step = target.forward(cache, tokens[:, -1:], [LENGTH - 1]).final
    probe.compare(target.logits(step[0]), "in a step of one token", LENGTH - 1)
    return cache


def _check_packing(target: Target, probe: Probe) -> None:
    """Pack a document behind another, of which it must see nothing."""
    ids = probe.tokens[0].tolist()
    final = target.forward_packed([ids[::-1], ids], ()).final[LENGTH:]
    probe.compare(target.logits(final), "behind another document")


def _check_padding(target: Target, probe: Probe) -> None:
    """Pad a row on the left in a batch, and take a step with that row alone."""
    ids = probe.tokens[0].tolist()
    cache = target.new_cache()
    first = target.prefill_rows(cache, [ids[::-1], ids[:_PROMPT]]).final[1, -_PROMPT:]
    cache.select(probe.tokens.new_ones(1))
    step = target.forward(cache, probe.tokens[:, _PROMPT : _PROMPT + 1], [LENGTH]).final[0]
    probe.compare(target.logits(torch.cat([first, step])), "with padding")
    if cache.can_join:  # A new row joins the longer one, and goes on alone.
        other = target.new_cache()
        target.prefill_rows(other, [ids[:_PROMPT]])
        cache.join(other, (1, 1))
        cache.select(probe.tokens.new_ones(1))
        cache.trim(_PROMPT + 1)
        step = target.forward(cache, probe.tokens[:, _PROMPT : _PROMPT + 1], [cache.length]).final[0]
        probe.compare(target.logits(step), "after joining a batch", _PROMPT)


def _concatenate(parts: Sequence[Features]) -> Features:
    return parts[0] if len(parts) == 1 else Features(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


def _keep(tapped: dict[int, Tensor], layer: int, _: Any, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
    tapped[layer] = inputs[0] if inputs else named["hidden_states"]


def _one_stream(tap: Tensor, final: Tensor) -> Tensor:
    """Average the residual streams of a model that has several, as vLLM does, and give the final state's precision."""
    if tap.ndim > final.ndim:
        tap = tap.mean(2 if tap.shape[:2] == final.shape[:2] else 0)
    return tap.to(final.dtype)


def decoder_layers(decoder: Any) -> Any:
    """Return a decoder's stack of layers, whatever the architecture calls it."""
    stacks = [child for child in decoder.children() if isinstance(child, torch.nn.ModuleList)]
    require(stacks, f"{type(decoder).__name__} has no plain stack of layers, so it is not supported.")
    return max(stacks, key=len)
