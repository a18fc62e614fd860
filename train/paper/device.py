"""Puts a target on a GPU on paper, where the job's own code runs it, trains a draft beside it and decodes."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from conf.schema import Config
from distill import Prompt, Sampler
from distill.runtime import CachePool, KVCache, Runtime
from distill.runtime.device import PRECISIONS
from distill.targets import Features, Pretrained, Target
from distill.targets.outline import Outline
from eval.measure import Bench
from train.paper import kernels
from train.paper.gpus import LAUNCH_SECONDS, Gpu
from train.paper.meter import META, Clock, Meter, parameter_on_meta

_SHARDED_LAUNCH_SECONDS = 2.5 * LAUNCH_SECONDS  # DTensor takes the host 2.6 ms a layer.
_GRAPH_WIDTH = 32  # A CUDA graph holds a pass of at most so many tokens a row.


@dataclass(frozen=True)
class PaperRuntime(Runtime):
    """Answers for the meta device as a GPU would, from a meter."""

    meter: Meter = field(kw_only=True)
    replays: bool = field(kw_only=True)  # Whether CUDA graphs are modelled. No real one is recorded.

    def autocast(self, training: bool = True) -> AbstractContextManager[object]:
        dtype = self.training_dtype if training else self.dtype
        return kernels.autocast() if dtype == torch.bfloat16 else nullcontext()

    def clock(self) -> float:
        return self.meter.clock.wait()

    def free_memory(self) -> int:
        return max(0, self.meter.clock.gpu.usable_bytes - self.meter.live)


@contextmanager
def on_paper(config: Config, gpu: Gpu) -> Iterator[PaperRuntime]:
    """Yield the runtime of a GPU on paper. Within the block, every module's weights are on it."""
    settings = config.runtime
    meter = Meter(Clock(gpu))
    runtime = PaperRuntime(
        device=META,
        dtype=PRECISIONS.get(settings.precision, torch.bfloat16),
        kernels="stock",
        cuda_graphs=False,
        training_precision=settings.training_precision if settings.training_precision in PRECISIONS else None,
        meter=meter,
        replays=settings.cuda_graphs and config.target.shards == 1,
    )
    placing = nn.modules.module.register_module_parameter_registration_hook(parameter_on_meta)
    with placing, warnings.catch_warnings(), kernels.gpu_kernels(), meter:
        warnings.filterwarnings("ignore", ".*to a meta parameter")  # A warm start's values are not needed.
        yield runtime


class _ReplayedCache(KVCache):
    """Spares the host the launches of a narrow pass, as its CUDA graph would."""

    runtime: PaperRuntime

    def run(self, forward: Any, *inputs: Tensor, **options: Any) -> tuple[Tensor, ...]:
        is_replayed = self.runtime.replays and inputs[0].shape[1] <= _GRAPH_WIDTH
        with self.runtime.meter.clock.launching(0.0) if is_replayed else nullcontext():
            return super().run(forward, *inputs, **options)


class ReplayedCaches(CachePool):
    def lend(self, owner: Any) -> KVCache:
        return _ReplayedCache(self.runtime)


@dataclass(frozen=True)
class _PlainOutline(Outline):
    """Stands for a checkpoint as it was before any quantisation, so that this machine needs no kernels for that."""

    @cached_property
    def quantisation(self) -> dict[str, Any]:
        return {}


class PaperTarget(Target):
    """Runs a target on paper, as one of its `shards` would."""

    runtime: PaperRuntime

    def __init__(self, pretrained: Pretrained, runtime: PaperRuntime, *, shards: int, general: bool) -> None:
        self._shards = shards
        outline = _PlainOutline(pretrained.name, pretrained.revision, pretrained.trust_remote_code)
        super().__init__(outline, runtime, general=general)
        if not self.cache_bytes(1):  # It attends by itself, which on a GPU the check of its logits would show.
            super().__init__(outline, runtime, general=True)
        if not self.is_general:
            self.caches = ReplayedCaches(runtime)
        gc.collect()  # What the checks at loading have left would count as the target's.

    def new_cache(self, rows: int = 1, capacity: int = 256) -> Any:
        return super().new_cache() if self.is_general else _ReplayedCache(self.runtime, rows, capacity)

    def forward(self, *arguments: Any, **options: Any) -> Features:
        with self._sharing():
            return super().forward(*arguments, **options)

    def forward_packed(self, sequences: Sequence[Sequence[int]], taps: tuple[int, ...]) -> Features:
        with self._sharing():
            return super().forward_packed(sequences, taps)

    def cache_bytes(self, tokens: int) -> int:
        return super().cache_bytes(tokens) // self._shards

    def _sharing(self) -> AbstractContextManager[None]:
        if self._shards == 1:
            return nullcontext()
        return self.runtime.meter.clock.launching(_SHARDED_LAUNCH_SECONDS, self._shards)


class PaperBench(Bench):
    """Decodes greedily, since the meta device has no random numbers."""

    def sampler(self, prompt: Prompt) -> Sampler:
        return Sampler(self.sampling)
