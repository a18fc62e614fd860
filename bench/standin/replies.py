"""Runs the product's scheduler of replies on made-up lengths, and prices each pass as an H100 would. No model runs."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench.standin import operators
from bench.standin.hollow import hollow
from bench.standin.ledger import LEDGER
from bench.standin.reply_prices import LAUNCH_SECONDS, PRICES, ROW_SECONDS, Prices, hybrid_prices, paged_attention
from bench.standin.roofline import BYTES
from distill import Sampling
from distill.runtime import PagedCache, Runtime
from distill.runtime.paged import PAGE
from distill.targets import Features, ReplyWriter
from distill.targets.generation.base import ReplyRow

_FREE = 84.3e9
_PREFILL_FLOPS = 450e12  # What the product's unfused prefill reaches.
_RECORDING = 4  # Eager passes that a graph costs: two to warm up, one to record, and as long again to instantiate.

Sizes = Sequence[tuple[int, int]]  # The tokens of each prompt and of its reply.


def draw_sizes(count: int, longest_prompt: int, limit: int) -> Sizes:
    source = random.Random(0)

    def draw(median: int, spread: float, most: int) -> int:
        return max(2, min(most, round(source.lognormvariate(math.log(median), spread))))

    return [(draw(120, 1.0, longest_prompt), draw(380, 0.8, limit)) for _ in range(count)]


@dataclass
class Bill:
    sizes: Sizes
    seconds: dict[str, float] = field(default_factory=dict)  # By what they are spent on.
    counts: Counter[str] = field(default_factory=Counter)

    def charge(self, item: str, seconds: float) -> None:
        self.seconds[item] = self.seconds.get(item, 0) + seconds

    @property
    def hours(self) -> float:
        """Return the hours for 100,000 replies."""
        return sum(self.seconds.values()) / len(self.sizes) * 1e5 / 3600

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        tokens = sum(reply for _, reply in self.sizes)
        needed = sum((reply - 1) * (prompt + reply / 2) for prompt, reply in self.sizes)
        shares = ", ".join(f"{item} {seconds / total:.0%}" for item, seconds in sorted(self.seconds.items()))
        return (
            f"{self.hours:.2f} h per 100k (modelled), {tokens / total:.0f} tokens/s; mean reply "
            f"{tokens / len(self.sizes):.0f}, {tokens / self.counts['steps']:.0f} rows, "
            f"reads {self.counts['keys'] / needed:.2f}x the keys needed; {shares}"
        )


class PricedTarget:
    """Takes the place of a target on the fast path. Its passes go through the real cache, and run no layer."""

    is_general = False
    products = None

    def __init__(self, prices: Prices, bill: Bill) -> None:
        self.runtime = replace(Runtime.choose(), cuda_graphs=prices.has_graphs)
        self.prices = prices
        self.bill = bill

    def rows_that_fit(self, capacity: int) -> int:
        return int((_FREE - self.prices.weights) / 2 / (self.prices.token_bytes * capacity))

    def forward(self, cache: PagedCache, tokens: Tensor, start: list[int], *, taps: Any, row: int) -> None:
        prices = self.prices
        rows, width = tokens.shape
        if width > 1 or row:
            gathering = 2 * rows * (max(start) + width + cache.page) * prices.token_bytes / BYTES
            self.bill.charge("prefill", max(prices.eager, rows * width * prices.flops / _PREFILL_FLOPS + gathering))
            return
        with LEDGER.counting() as counts:
            (shape,) = cache.run(_describe_step, tokens, start=start)
        columns, extent = shape.tolist()
        attention = paged_attention(prices, rows, columns=columns, extent=extent)
        self.bill.counts.update(steps=1, keys=extent * cache.page)
        self.bill.charge("graphs", counts["captures"] * _RECORDING * prices.eager)
        if prices.has_graphs:
            self.bill.charge("weights", prices.step(rows) + ROW_SECONDS * rows)
            self.bill.charge("attention", attention)
        else:
            self.bill.charge("steps", max(prices.step(0), attention))

    def adapt(self, _: Sequence[int]) -> None:
        """Do nothing, since there are no adapters."""

    def copy_pages(self, pages: Any, _: Any) -> None:
        launches = 4 * self.prices.layers if len(pages) else 0
        moved = 4 * len(pages) * PAGE * self.prices.token_bytes
        self.bill.charge("copies", max(launches * LAUNCH_SECONDS, moved / BYTES))


def _describe_step(step: Any, tokens: Tensor) -> tuple[Tensor]:
    """Return the step's sizes in a tensor, so that a graph's replay gives those that it was recorded with."""
    return (torch.cat([tokens.new_full((1,), size) for size in (step.table.shape[1], step.extent)]),)


@dataclass
class PricedCache:
    """Takes the place of a `ModelCache`. Each change of its rows or places copies what it holds."""

    bill: Bill
    can_join: bool
    rows: int = 0
    length: int = 0

    def select(self, rows: Tensor) -> None:
        self.rows = len(rows)
        self._copy(has_states=True)

    def trim(self, length: int) -> None:
        if length < self.length:
            self.length = length
            self._copy(has_states=False)

    def join(self, other: "PricedCache", rows: tuple[int, int]) -> None:
        self.length = other.length = max(self.length, other.length)
        other._copy(has_states=False)
        self.rows = sum(rows)
        self._copy(has_states=True)

    def _copy(self, has_states: bool) -> None:
        prices = hybrid_prices()
        size = self.length * prices.token_bytes + (prices.state_bytes if has_states else 0)
        self.bill.charge("copies", 2 * self.rows * size / BYTES)


class PricedHybrid:
    """Takes the place of a target on the general path."""

    is_general = True
    pads = True
    products = None

    def __init__(self, bill: Bill, joins: bool) -> None:
        self.runtime = Runtime.choose()
        self.prices = hybrid_prices()
        self.bill = bill
        self.joins = joins

    def rows_that_fit(self, capacity: int) -> int:
        prices = self.prices
        return int((_FREE - prices.weights) / 2 / (prices.state_bytes + prices.token_bytes * capacity))

    def adapt(self, _: Sequence[int]) -> None:
        """Do nothing, since there are no adapters."""

    def new_cache(self) -> PricedCache:
        return PricedCache(self.bill, can_join=self.joins)

    def prefill_rows(self, cache: PricedCache, rows: Sequence[Sequence[int]], _: Any) -> Any:
        cache.rows = len(rows)
        cache.length = max(map(len, rows))
        self.bill.charge("prefill", self.prices.prefill(cache.rows, cache.length))
        return SimpleNamespace(final=SimpleNamespace(shape=(cache.rows, cache.length)))

    def forward(self, cache: PricedCache, *_: Any, **__: Any) -> None:
        cache.length += 1
        self.bill.counts.update(steps=1, keys=cache.rows * cache.length)
        self.bill.charge("steps", self.prices.step(cache.rows, cache.length) + ROW_SECONDS * cache.rows)


def simulate(name: str, sizes: Sizes, limit: int) -> Bill:
    """Write replies of these sizes with the default settings, and return what that costs."""
    operators.kernel = hollow
    bill = Bill(sizes)

    class ScriptedWriter(ReplyWriter):
        def has_ended(self, row: ReplyRow) -> bool:
            return len(row.reply) >= sizes[row.prompt[0]][1]

        def extend(self, rows: list[ReplyRow], features: Features, spans: list[slice]) -> None:
            for row in rows:
                row.reply.append(0)

    target: Any = (
        PricedHybrid(bill, name == "hybrid") if name.startswith("hybrid") else PricedTarget(PRICES[name], bill)
    )
    prompts = [(number, *[0] * (prompt - 1)) for number, (prompt, _) in enumerate(sizes)]
    with mock.patch.object(PagedCache, "copy_pages", getattr(target, "copy_pages", None)):
        written = sum(len(document.reply) for document, _ in ScriptedWriter(target, Sampling(), limit).write(prompts))
    if written != sum(reply for _, reply in sizes):
        raise RuntimeError("the scheduler lost or repeated tokens")
    return bill
