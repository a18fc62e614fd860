"""Provides the cache of the general path, which is transformers' own and so needs no code for an architecture."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache


class ModelCache:
    """Lets transformers' cache be used like a `KVCache`: a pass says where it starts, and later tokens are dropped.

    All rows have one length, since they are padded on the left. Only the last pass can be rolled back.
    """

    def __init__(self, decoder: Any) -> None:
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

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order."""
        self.stock.reorder_cache(rows)
        self.mask = None if self.mask is None else self.mask[rows]
        self.shifts = None if self.shifts is None else self.shifts[rows]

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


class ModelCaches:
    """Stands in for a `CachePool`. These caches have no graphs to keep, so each one is new."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def lend(self, owner: Any) -> ModelCache:
        return ModelCache(self._decoder)
