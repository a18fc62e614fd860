"""Estimates what a serving engine takes. No engine has been timed on a GPU, so these are the roughest figures."""

from dataclasses import dataclass
from typing import Self

from distill import Document
from eval.judges.engine import Pace
from train.paper.device import PaperTarget
from train.paper.gpus import HOST_BYTES, Gpu
from train.paper.weights import WeightBytes
from train.timing import running_tokens

_SHARE = 0.6  # Of the time, in which its kernels read the weights and the cache, multiply, or exchange results.
_MEMORY_SHARE = 0.9  # Of each GPU, which vLLM takes by default.
_WORKING_BYTES = 3e9  # On each GPU, for activations and CUDA graphs.
_START_SECONDS = 120  # Besides reading the weights.
_PREFILL_TOKENS = 8192  # In one pass.


@dataclass(frozen=True)
class PaperServer:
    """Describes a server on some GPUs by its target's sizes. Bytes are those of all its GPUs together."""

    gpu: Gpu
    devices: int
    weight_bytes: float
    token_flops: float
    active_bytes: float  # The weights that a single token reads.
    state_bytes: float  # Of a request, whatever its length.
    token_bytes: float  # Of a request, for each of its tokens.
    summed_bytes: int  # What the GPUs add up for a token, each time.
    sums: int  # In a pass.

    @classmethod
    def of(cls, target: PaperTarget, weights: WeightBytes, document: Document, *, devices: int, shards: int) -> Self:
        """Describe the server of a target, whose arithmetic is counted on a document."""
        clock = target.runtime.meter.clock
        before = clock.flops
        target.forward_packed([document.marked_tokens], ())
        flops = (clock.flops - before) / document.length
        plain_weights = weights.plain / target.runtime.dtype.itemsize
        return cls(
            gpu=clock.gpu,
            devices=devices,
            weight_bytes=weights.ends + weights.stored,
            token_flops=flops,
            active_bytes=2 * target.head_weight.numel() + flops / 2 * weights.stored / plain_weights,
            state_bytes=shards * target.cache_bytes(0),
            token_bytes=shards * (target.cache_bytes(1024) - target.cache_bytes(0)) / 1024,
            summed_bytes=2 * target.config.hidden_size,
            sums=2 * target.config.num_hidden_layers,
        )

    @property
    def start_seconds(self) -> float:
        return _START_SECONDS + self.weight_bytes / HOST_BYTES

    def least_bytes(self, longest: int, available: int) -> int:
        """Return what each of its GPUs, or of fewer `available` ones, needs to serve a request of `longest` tokens."""
        return round((self.weight_bytes + self._request_bytes(longest)) / min(self.devices, available) + _WORKING_BYTES)

    def prefill_seconds(self, tokens: int) -> float:
        """Return a request's share of the passes that read many requests at once."""
        return self._pass_seconds(_PREFILL_TOKENS, cached=0) * tokens / _PREFILL_TOKENS

    def reply_seconds(self, document: Document, concurrency: int) -> float:
        """Return a reply's share of the time, among as many of so many requests as the memory holds."""
        request = self._request_bytes(running_tokens(document))
        free = self.devices * (_MEMORY_SHARE * 1e9 * self.gpu.memory_gb - _WORKING_BYTES) - self.weight_bytes
        rows = max(1, min(concurrency, int(free / request)))
        step = self._pass_seconds(rows, cached=rows * request)
        return self.prefill_seconds(len(document.prompt)) + len(document.reply) * step / rows

    def pace(self, document: Document) -> Pace:
        """Return the pace of one request alone."""
        token = self._pass_seconds(1, cached=self._request_bytes(running_tokens(document)))
        return Pace(self.start_seconds, self._pass_seconds(len(document.prompt), cached=0), token)

    def _request_bytes(self, tokens: int) -> float:
        return self.state_bytes + tokens * self.token_bytes

    def _pass_seconds(self, tokens: int, cached: float) -> float:
        read = min(self.weight_bytes, tokens * self.active_bytes)  # Few tokens reach only some of a mixture's experts.
        products = max(tokens * self.token_flops / self.gpu.flops, read / self.gpu.bandwidth)
        summing = self.sums * self.gpu.summing_seconds(tokens * self.summed_bytes, self.devices)
        return ((products + cached / self.gpu.bandwidth) / self.devices + summing) / _SHARE
