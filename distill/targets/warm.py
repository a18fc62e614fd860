"""Reads each shared prefix once, and starts later passes from it, as an engine's prefix cache does."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from distill import Document, Prompt, image_key
from distill.runtime import KVCache
from distill.targets.general import ModelCache
from distill.targets.target import Features, Target

_HELD_TOKENS = 16384  # Beyond so many, the prefix that was used longest ago is dropped.


class Prefix(NamedTuple):
    """Describes the tokens with which a cache has been started."""

    length: int
    features: Features  # [length, ...]
    seconds: float  # What the target took to read them.


@dataclass
class _Held:
    state: Any  # The cache's snapshot.
    seconds: float
    features: dict[tuple[int, ...], Features]  # By the taps.


class WarmPrefixes:
    """Holds the target's keys, values and features for the prefixes that were used last."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._held = OrderedDict[Prompt, _Held]()

    def __contains__(self, tokens: Prompt) -> bool:
        return tokens in self._held

    def features_of(
        self, cache: KVCache | ModelCache, document: Document, taps: tuple[int, ...], cuts: Sequence[int] | None = None
    ) -> Features:
        """Compute a document's features, starting from its longest prefix that lies before all of its branches.

        `cuts` has the ascending lengths of its prefixes. By default they are those that are held.
        """
        forks = [fork for fork, _ in document.segments[1:]]
        # A branch repeats the last row that it shares, so it forks before the prefix ends. Only our cache goes back.
        room = min(forks, default=len(document.prompt)) + isinstance(cache, KVCache)
        if cuts is None:
            text = document.prompt[:-1] if image_key(document.prompt) is None else ()  # Images are read from the start.
            cuts = sorted(len(each) for each in self._held if len(each) <= room and text[: len(each)] == each)[-1:]
        usable = [cut for cut in cuts if cut <= room]
        if not usable:
            return self._target.features_of(cache, document, taps)
        prefix = self.start(cache, document.prompt[: usable[-1]], taps, within=usable[:-1])
        start = min([prefix.length, *forks])
        rest = self._target.features_of(cache, document, taps, start=start)
        return Features(*(torch.cat([held[:start], own]) for held, own in zip(prefix.features, rest, strict=True)))

    def start(
        self, cache: KVCache | ModelCache, tokens: Prompt, taps: tuple[int, ...], *, within: Sequence[int] = ()
    ) -> Prefix:
        """Put a prefix into a cache, from which a pass can then go on. The target reads it only if it has to.

        `within` has the lengths of shorter prefixes that it continues, which are then held too.
        """
        held = self._held.get(tokens)
        if held and taps in held.features:
            cache.restore(held.state)
        else:
            before = [self.start(cache, tokens[: within[-1]], taps, within=within[:-1])] if within else []
            clock = self._target.runtime.clock
            began = clock()
            read = self._target.prefill(cache, tokens, taps, start=within[-1] if within else 0)
            seconds = clock() - began + sum(each.seconds for each in before)
            parts = [*(each.features for each in before), Features(read.taps[0], read.final[0])]
            held = self._held[tokens] = held or _Held(cache.snapshot(len(tokens)), seconds, {})
            held.features[taps] = Features(*map(torch.cat, zip(*parts, strict=True)))
            held.seconds = min(held.seconds, seconds)  # The first pass of a width is the slowest.
        self._held.move_to_end(tokens)
        while len(self._held) > 1 and sum(map(len, self._held)) > _HELD_TOKENS:
            self._held.popitem(last=False)
        return Prefix(len(tokens), held.features[taps], held.seconds)
