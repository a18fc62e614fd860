"""Prices the passes that write replies. Attention over pages and the general path are counted from the real code."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from bench.standin.ledger import LEDGER
from bench.standin.roofline import BYTES, Roofline
from distill.runtime import Layer, PagedCache, Runtime
from distill.runtime.paged import PagedStep
from distill.targets.general import ModelCache

ROW_SECONDS = 12e-6  # The host's work and the choice of a token, for each row of a step.
LAUNCH_SECONDS = 19e-6  # An eager pass of Qwen3-8B takes 43 ms, and has about 2,300 operators.
_DIM = 128


@dataclass(frozen=True)
class Prices:
    """Describes a target on the fast path, as one GPU sees it."""

    weights: float  # Bytes.
    layers: int
    heads: tuple[int, int]  # Of queries, and of keys.
    flops: float  # A token.
    step: Callable[[int], float]  # Seconds of a step of so many rows, besides their attention.
    eager: float  # The least seconds of a pass without a graph.
    has_graphs: bool = True

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads[1] * _DIM * 2


def _experts_step(rows: int) -> float:
    return 0.009 + 58e9 * (1 - (15 / 16) ** rows) / BYTES


PRICES = {
    "8b": Prices(16.4e9, 36, (32, 8), flops=14e9, step=lambda _: 0.0101, eager=0.043),
    "30b": Prices(61.1e9, 48, (32, 4), flops=5.5e9, step=_experts_step, eager=0.075),
    "70b-4": Prices(38.4e9, 80, (16, 2), flops=34e9, step=lambda _: 0.25, eager=0.25, has_graphs=False),
    "70b-8": Prices(21.3e9, 80, (8, 1), flops=17e9, step=lambda _: 0.25, eager=0.25, has_graphs=False),
}


def _count(work: Callable[[], object]) -> tuple[float, int]:
    """Return the device's seconds for some work, and its launches."""
    roofline = Roofline()
    LEDGER.observers.append(roofline)
    try:
        with LEDGER.counting() as counts, torch.no_grad():
            work()
    finally:
        LEDGER.observers.remove(roofline)
    return roofline.take()["ms"] / 1e3, counts["launches"]


@functools.cache
def paged_attention(prices: Prices, rows: int, *, columns: int, extent: int) -> float:
    """Return the seconds of all that the layers of a step do to store keys and to attend over so many pages."""
    cache = PagedCache(Runtime.choose(cuda_graphs=False), rows, extent - 1)
    table = torch.zeros(rows, columns, dtype=torch.long, device="cuda")
    step = PagedStep(cache, table[:, 0], table, width=1, extent=extent)
    step.storage(0, prices.heads[1], _DIM, torch.bfloat16)
    queries, keys = (table.new_zeros(rows, heads, 1, _DIM, dtype=torch.bfloat16) for heads in prices.heads)
    first, later = (_count(lambda: step.attend(Layer(0, None), queries, keys, keys))[0] for _ in range(2))
    return first + (prices.layers - 1) * later


# One of the eight periods of Qwen3.5-9B: three layers of gated DeltaNet and one of attention.
_PERIODS = 8
_HYBRID = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 4, "vocab_size": 64, "head_dim": 256}
_HYBRID |= {"num_attention_heads": 16, "num_key_value_heads": 4, "linear_num_key_heads": 16}
_HYBRID |= {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_HEAD_BYTES = 248320 * 4096 * 2


class HybridPrices:
    """Counts a hybrid's passes with transformers' own kernels at a few sizes, and takes them as linear in between."""

    def __init__(self) -> None:
        with torch.device("cuda"):
            config = AutoConfig.for_model("qwen3_5_text", **_HYBRID)
            self._decoder: Any = AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
        self.weights = _PERIODS * sum(each.nbytes for each in self._decoder.parameters()) + 2 * _HEAD_BYTES
        self._prefills, self._steps, caches = zip(*(self._run(*size) for size in _SIZES), strict=True)
        self.state_bytes = _PERIODS * caches[0].size(0)
        self.token_bytes = _PERIODS * caches[0].size(1) - self.state_bytes

    def _run(self, rows: int, width: int) -> tuple[tuple[float, int], tuple[float, int], ModelCache]:
        cache = ModelCache(self._decoder)
        mask = torch.ones(rows, width, dtype=torch.long)
        mask[0, 0] = 0  # Prompts differ in length, so some are padded.
        cache.begin(mask.cuda())
        tokens = torch.zeros(rows, width, dtype=torch.long, device="cuda")
        prefill, step = (
            _count(lambda each=each: self._decoder(each, **cache.arguments(each)))  # type: ignore[misc]
            for each in (tokens, tokens[:, :1])
        )
        return prefill, step, cache

    def prefill(self, rows: int, width: int) -> float:
        return _seconds(self._prefills, rows, width)

    def step(self, rows: int, length: int) -> float:
        return _seconds(self._steps, rows, length)


_SIZES = (32, 128), (32, 512), (128, 128)  # Rows and places.


def _seconds(counted: Any, rows: int, places: int) -> float:
    """Return the time of the device or of the host, whichever is longer, from the counts at `_SIZES`."""
    (base, launches), (longer, more_launches), (taller, _) = counted
    (least_rows, least_places), (_, most_places), (most_rows, _) = _SIZES
    per_place = (longer - base) / (least_rows * (most_places - least_places))
    per_row = (taller - base) / (most_rows - least_rows)
    device = base + per_row * (rows - least_rows) + per_place * rows * (places - least_places)
    host = launches + (more_launches - launches) * (places - least_places) / (most_places - least_places)
    return max(_PERIODS * device + _HEAD_BYTES / BYTES, _PERIODS * host * LAUNCH_SECONDS)


hybrid_prices = functools.cache(HybridPrices)
