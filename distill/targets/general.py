"""Provides the cache of the general path, which is transformers' own and so needs no code for an architecture."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, cache_utils

# The layers whose whole state is known here. A subclass may hold more.
_JOINABLE = (
    cache_utils.DummyLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class ModelCache:
    """Lets transformers' cache be used like a `KVCache`: a pass says where it starts, and later tokens are dropped.

    All rows have one length, since they are padded on the left. Only the last pass can be rolled back.
    """

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._config = decoder.config
        names = inspect.signature(decoder.forward).parameters
        self._argument = "cache" if "cache" in names else "past_key_values"
        self._takes_positions = "position_ids" in names
        self.begin()

    def begin(self, mask: Tensor | None = None) -> None:
        """Empty the cache. `mask` [rows, width] tells the tokens of the first pass from their padding."""
        self.stock = DynamicCache(config=self._config)
        self.length = 0
        self.records = False
        self.mask = None if mask is None or mask.all() else mask
        # What each row's positions have over their places in the cache: padding and some images make it negative.
        self.shifts: Tensor | None = None if self.mask is None else -(self.mask == 0).sum(1, keepdim=True)

    def rewind(self, start: int, width: int) -> None:
        """Drop the tokens from `start` on, and get ready for a pass of `width` tokens that may be rolled back."""
        if start == 0:
            self.begin()
            return
        if self.records or start != self.length:
            self.stock.crop(start - self.length)  # Even a crop of none, which frees what was recorded.
        self.length = start
        if self.records or width > 1:  # Plain decoding never rolls back, and so does not pay for the record.
            self.stock.activate_past_recording(recurrent_states_to_keep=width)
            self.records = True

    def arguments(self, tokens: Tensor) -> dict[str, Any]:
        """Return the decoder's arguments for appending tokens [rows, width], and count those as cached."""
        start = self.length
        self.length += tokens.shape[1]
        arguments = {self._argument: self.stock, "use_cache": True}
        if self.mask is not None:
            arguments["attention_mask"] = F.pad(self.mask, (0, self.length - self.mask.shape[1]), value=1)
        if self._takes_positions:
            places = torch.arange(start, self.length, device=tokens.device).expand_as(tokens)
            arguments["position_ids"] = places if self.shifts is None else (places + self.shifts).clamp(min=0)
        return arguments

    @contextmanager
    def reading_images(self, decoder: Any, mask: Tensor) -> Iterator[dict[str, Any]]:
        """Yield the arguments for a first pass through a vision-language wrapper, and go on from its last positions."""
        width = mask.shape[1]

        def note(_: Any, __: Any, arguments: dict[str, Any]) -> None:
            positions = arguments.get("position_ids")  # [..., rows, width]; an image may take fewer than it has tokens.
            self.shifts = None if positions is None else positions[..., -1].reshape(-1, len(mask), 1)[-1] + 1 - width

        self.begin(mask)
        self.length = width
        with decoder.register_forward_pre_hook(note, with_kwargs=True):
            yield {self._argument: self.stock, "use_cache": True}

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.stock = copy.deepcopy(self.stock)
        return twin

    def snapshot(self, length: int) -> Self:
        """Return a copy of this cache, which must hold just so many tokens."""
        assert length == self.length
        return self.copy()

    def restore(self, snapshot: Any) -> None:
        vars(self).update(vars(snapshot.copy()))

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order."""
        self.stock.reorder_cache(rows)
        self.mask = None if self.mask is None else self.mask[rows]
        self.shifts = None if self.shifts is None else self.shifts[rows]

    @property
    def can_join(self) -> bool:
        """Return whether the rows can move to other places, which `join` and `trim` do."""
        # Keys that were rotated by their place, and queries that are scaled by it, would no longer fit.
        is_movable = self._takes_positions and not getattr(self._config, "attn_temperature_tuning", False)
        is_plain = vars(self.stock).keys() == vars(DynamicCache()).keys()  # A model may keep more on the cache.
        return is_movable and is_plain and all(_is_joinable(layer, self.length) for layer in self.stock.layers)

    def join(self, other: Self, rows: tuple[int, int]) -> None:
        """Append another cache's rows to these, and use it up. `rows` says how many each has."""
        length = max(self.length, other.length)
        masks = []
        shifts = []
        for cache, count in zip((self, other), rows, strict=True):
            mask, shift = cache._padding(count)
            masks.append(F.pad(mask, (length - cache.length, 0)))
            shifts.append(shift - (length - cache.length))
            cache._resize(length)
        for layer, more in zip(self.stock.layers, other.stock.layers, strict=True):
            if _has_keys(layer):
                layer.keys = torch.cat([layer.keys, more.keys])
                layer.values = torch.cat([layer.values, more.values])
            for name in ("conv_states", "recurrent_states"):
                states = getattr(layer, name, {})
                states |= {
                    key: torch.cat([own, getattr(more, name)[key]]) for key, own in states.items() if own is not None
                }
            vars(more).clear()  # Or both copies would be held until the last layer.
        self.mask = torch.cat(masks)
        self.shifts = torch.cat(shifts)

    def trim(self, length: int) -> None:
        """Keep the last `length` places. Those before them must be padding in every row."""
        if length < self.length and self.mask is not None:
            mask, shifts = self._padding(len(self.mask))
            self.mask = mask[:, -length:]
            self.shifts = shifts + self.length - length
            self._resize(length)

    def _padding(self, rows: int) -> tuple[Tensor, Tensor]:
        """Return the mask of all places [rows, length], and the shifts [rows, 1]."""
        none = torch.zeros(rows, 1, dtype=torch.long, device=self._decoder.device)
        mask = none[:, :0] if self.mask is None else self.mask
        return F.pad(mask, (0, self.length - mask.shape[1]), value=1), none if self.shifts is None else self.shifts

    def _resize(self, length: int) -> None:
        """Add or remove places on the left. Recurrent states have none."""
        for layer in self.stock.layers:
            if _has_keys(layer) and (extra := _places(layer, length) - layer.keys.shape[-2]):
                layer.keys = F.pad(layer.keys, (0, 0, extra, 0))
                layer.values = F.pad(layer.values, (0, 0, extra, 0))
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length += length - self.length if layer.cumulative_length else 0
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear = layer.cumulative_length_linear + length - self.length
        self.length = length

    def keep(self, start: int, path: Sequence[int]) -> None:
        """Do nothing: the accepted tokens of a chain are in their places already."""

    def size(self, tokens: int) -> int:
        """Estimate the bytes of one row of so many tokens, from what is held. Only keys and values grow."""
        total = 0.0
        for layer in self.stock.layers:
            for name, value in vars(layer).items():
                for part in value.values() if isinstance(value, dict) else [value]:
                    if isinstance(part, Tensor) and part.ndim > 1:
                        grows = not name.startswith(("conv", "recurrent"))
                        total += part[0].nbytes * (tokens / self.length if grows else 1)
        return round(total)


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _places(layer: Any, length: int) -> int:
    """Return how many of so many places a layer keeps."""
    return min(length, layer.sliding_window - 1) if layer.is_sliding else length


def _is_joinable(layer: Any, length: int) -> bool:
    return type(layer) in _JOINABLE and not (_has_keys(layer) and layer.keys.shape[-2] != _places(layer, length))


class ModelCaches:
    """Stands in for a `CachePool`. These caches have no graphs to keep, so each one is new."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def lend(self, owner: Any) -> ModelCache:
        return ModelCache(self._decoder)
