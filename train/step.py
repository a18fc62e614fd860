"""Takes the optimiser steps that train a draft."""

import gc
import math
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from conf.schema import TrainConfig
from distill import Batch, digest, log, require, tally
from distill.drafters import Corpus, Deepening, Drafter
from distill.objectives.loss import Loss
from distill.run import ranks
from distill.runtime import needing_memory, returning_memory
from distill.targets import Features
from train.data.feed import Feed
from train.distributed import Parallel
from train.optim import build_optimizers, lr_factor, whole
from train.shortlist import Shortlist

_LEAST_CHUNK = 64
SMALLER_STEP = (
    "Lower train.micro_batch_tokens, train.micro_batch_anchors or train.chunk, or set "
    "train.checkpoint_activations=true or distributed.fsdp=true. The run resumes with any of these changed."
)
_DIVERGED = (
    "Lower train.lr. That starts a new run; to keep what this one has learnt, set drafter.init to a folder in its "
    "checkpoints/."
)


class Trainer:
    """Takes training steps. A step depends only on weights, optimisers and its number, so resuming needs no more."""

    def __init__(
        self,
        drafter: Drafter,
        loss: Loss,
        corpus: Corpus,
        config: TrainConfig,
        *,
        lr: float,
        seed: int,
        fsdp: bool = False,
        deepening: Deepening | None = None,
        bundles: bool = False,
        drawn: int = 0,
    ) -> None:
        turns = tally(corpus.documents).turns
        if turns > len(corpus.documents):  # The batch size counts replies.
            config = replace(config, batch_size=max(1, round(config.batch_size * len(corpus.documents) / turns)))
        self.drafter = drafter
        self.loss = loss
        self.corpus = corpus
        self.config = config
        self.lr = lr
        self.seed = seed
        self.parallel = Parallel(
            drafter, loss, fsdp=fsdp, recompute=config.checkpoint_activations, compiles=config.compile
        )
        self.feed = Feed(
            corpus,
            config,
            seed,
            device=drafter.runtime.device,
            splits=bool(drafter.feature_layers),
            bundles=bundles,
            drawn=drawn,
            pack=loss.teacher.target.pack,
        )
        self.optimizers = build_optimizers(drafter, config, lr)
        self.steps = config.max_steps or math.ceil(config.epochs * len(corpus.documents) / config.batch_size)
        self._shortlist = Shortlist(loss.teacher, corpus.documents, config.shortlist) if config.shortlist else None
        self._first_depth = loss.depth
        self._deepening = deepening or Deepening(loss.depth, share=0.0)

    def pace(self, taken: int, seconds: float) -> None:
        """Under `train.minutes`, plan as many steps as fit at the speed so far. The schedule follows the plan."""
        if self.config.minutes is not None and taken:
            fitting = max(taken, round(taken * 60 * self.config.minutes / seconds))
            self.steps = min(fitting, self.config.max_steps or fitting)

    @needing_memory("in a training step", SMALLER_STEP)
    def step(self, step: int) -> dict[str, float]:
        """Take step number `step`, counted from 0, and return its metrics."""
        runtime = self.drafter.runtime
        began = runtime.clock()
        self._deepen(step)
        self.feed.await_features(step)
        loss, counts = self.accumulate(step)
        samples = self.feed.step(step).samples
        norm = float(whole(torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), self.config.clip)))
        require(math.isfinite(float(loss) + norm), f"The loss is not finite at step {step + 1}. {_DIVERGED}")
        lr = self.update(step)

        acceptance, chains = (counts[1:] / counts[0].clamp(min=1)).tolist()
        (seconds,) = ranks.highest(runtime.clock() - began)
        return {
            "train/step_seconds": seconds,
            "train/loss": float(loss),
            "train/lr": lr,
            "train/grad_norm": norm,
            "train/tokens_per_second": sum(sample.document.length for sample in samples) / seconds,
            "train/predicted_accept_length": 1 + sum(chains),
            **{f"train/acceptance_{depth}": value for depth, value in enumerate(acceptance, 1)},
        }

    def accumulate(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Accumulate a whole step's gradients, and return its loss and counts. Nothing here waits for the device.

        If any rank runs out of memory, all lower their sizes and begin again.
        """
        self._deepen(step)
        with self.parallel.accumulating():
            self._narrow(step)
            while (sums := self._try_passes(step)) is None:
                self.drafter.zero_grad()
                self._lower_sizes(step)
        total, counts = sums
        return ranks.sum_over_replicas(total), ranks.sum_over_replicas(counts)

    def _narrow(self, step: int) -> None:
        """Give the loss the step's shortlist."""
        if self._shortlist and (head := self.drafter.frozen_head_weight()) is not None:
            documents = (sample.document for micro in self.feed.step(step).plan for sample in micro.samples)
            self.loss.narrowed = self._shortlist.narrow(head, documents)

    def _try_passes(self, step: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Run this rank's micro-batches, and return their loss and counts, or None if some rank lacked the memory."""
        loaded = self.feed.load(step)
        sums = None
        with suppress(torch.OutOfMemoryError):
            sums = self._run_passes(step, loaded)
        if ranks.target_mesh():  # The other shards need this one for the features of their remaining micro-batches.
            deque(loaded, maxlen=0)
        (has_failed,) = ranks.highest(sums is None)
        return None if has_failed else sums

    def _run_passes(self, step: int, loaded: Iterator[tuple[Batch, Features]]) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(int(digest([self.seed, step, ranks.replica()])[:15], 16))  # For a family with dropout.
        samples, plan = self.feed.step(step)
        device = self.drafter.runtime.device
        # Dividing by the weights of the whole step makes the result independent of how it is cut and shared.
        weight = sum(self.loss.total_weight(sample.document, sample.anchors) for sample in samples)
        total = torch.zeros((), device=device)
        counts = torch.zeros(3, self.loss.depth, device=device)
        has_long_document = device.type == "cpu" and any(micro.continues for micro in plan)
        with returning_memory() if has_long_document else nullcontext():
            for batch, features in loaded:
                loss, own = self.parallel.backward(
                    batch, features, progress=step / self.steps, scale=ranks.replicas() / weight
                )
                total = total + loss / weight
                counts = counts + own
        return total, counts

    def _lower_sizes(self, step: int) -> None:
        """Halve the micro-batch and the chunk for the rest of the job, or give up if neither can be smaller."""
        can_halve_chunk = self.loss.chunk >= 2 * _LEAST_CHUNK
        if not self.feed.shrink(step) and not can_halve_chunk:
            raise torch.OutOfMemoryError
        if can_halve_chunk:
            self.loss.chunk //= 2
        self.config = replace(self.feed.config, chunk=self.loss.chunk)
        sizes = " ".join(f"train.{key}={value}" for key, value in self.sizes.items() if value)
        log.warning("Warning: the GPU ran out of memory, so the step is repeated with %s.", sizes)
        gc.collect()  # The failed pass's tensors may be caught in cycles.
        self.feed.await_features(step)

    @property
    def sizes(self) -> dict[str, Any]:
        """Return the keys of `train` that bound a step's memory and not its result, with their present values."""
        return {key: getattr(self.config, key) for key in ("micro_batch_tokens", "micro_batch_anchors", "chunk")}

    def _deepen(self, step: int) -> None:
        """Set the step's depth. Deeper steps take fewer anchors, so that they need the same time and memory."""
        share = self._deepening.share
        is_deep = share and step >= (1 - share) * self.steps
        self.loss.depth = self._deepening.depth if is_deep else self._first_depth
        self.feed.thin(self._first_depth / self.loss.depth)

    def update(self, step: int) -> float:
        """Step the optimisers at the scheduled learning rate, clear the gradients, and return that rate."""
        lr = self.lr * lr_factor(step, self.steps, warmup=self.config.warmup, decay=self.config.decay)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        return lr

    def require_finite(self, step: int) -> None:
        """Raise an error if the weights are not finite: even a finite gradient can give an update that overflows."""
        norm = torch.nn.utils.get_total_norm([p for p in self.drafter.parameters() if p.requires_grad])
        require(whole(norm).isfinite(), f"The weights are not finite after step {step}. {_DIVERGED}")
