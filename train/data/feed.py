"""Chooses each step's documents, shares them among the replicas, and loads them onto the device."""

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch

from conf.schema import TrainConfig
from distill import Batch, Document
from distill.drafters import Corpus
from distill.job import ranks
from distill.targets import Features
from train.data.features import FeatureSource


class Sample(NamedTuple):
    document: Document
    anchors: Sequence[int]


@dataclass(frozen=True)
class MicroBatch:
    samples: Sequence[Sample]
    counts: bool = True  # If false, it is a filler that only keeps this rank in step with the others.


class Step(NamedTuple):
    samples: list[Sample]  # The samples of all replicas.
    plan: list[MicroBatch]  # This replica's micro-batches.


class Feed:
    """Supplies each step's data. The order follows from the seed, so the step's number is the position in the data."""

    def __init__(
        self, corpus: Corpus, config: TrainConfig, seed: int, device: torch.device, lockstep: bool = False
    ) -> None:
        """Set up the feed. With `lockstep`, all ranks get equally many micro-batches."""
        self.corpus, self.config, self.seed, self.device, self.lockstep = corpus, config, seed, device, lockstep
        # Pinning on a thread's default GPU would take memory from rank 0.
        on_gpu = functools.partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, initializer=on_gpu)
        self._steps: dict[int, Future[Step]] = {}
        self._ahead: tuple[tuple[int, int], Future[tuple[Batch, Callable[[], Features]]]] | None = None
        self._share = 1.0

    def thin(self, share: float) -> None:
        """From now on, take only this share of the anchors of each document, and of each micro-batch."""
        if share != self._share:
            self._share, self._steps, self._ahead = share, {}, None

    def step(self, number: int) -> Step:
        """Return a step's samples and plan. A thread prepares the next, or a large batch would idle the device."""
        self._steps = {n: self._steps.get(n) or self._thread.submit(self._step, n) for n in (number, number + 1)}
        return self._steps[number].result()

    def _step(self, number: int) -> Step:
        samples = self.samples(number)
        return Step(samples, self._plan(samples))

    def samples(self, step: int) -> list[Sample]:
        """Return the documents and anchors that a step trains on, for all replicas together."""
        size, count, samples = self.config.batch_size, len(self.corpus.documents), []
        for number in range(step * size, (step + 1) * size):
            document = self.corpus.documents[_order(self.seed, number // count, count)[number % count]]
            anchors: Sequence[int] = document.anchors
            if (limit := math.ceil(self._share * len(anchors[: self.config.max_anchors]))) < len(anchors):
                anchors = sorted(random.Random(f"anchors {self.seed} {number}").sample(anchors, limit))
            samples.append(Sample(document, anchors))
        return samples

    def _plan(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        """Return this replica's micro-batches. Every rank works out all the shares, so none has to communicate."""
        shares = [self._packed(share) for share in _balanced(samples, ranks.replicas())]
        own, needed = shares[ranks.replica()], max(map(len, shares)) if self.lockstep else 1
        shortest = min(samples, key=lambda sample: len(sample.document.tokens))
        return own + [MicroBatch([Sample(shortest.document, shortest.anchors[:1])], False)] * (needed - len(own))

    def load(self, number: int) -> Iterator[tuple[Batch, Features]]:
        """Yield a step's micro-batches. While the device works on one, a thread reads the next into pinned memory."""
        plan, following = self.step(number).plan, self._steps[number + 1]
        for index in range(len(plan)):
            ready = self._ahead and self._ahead[0] == (number, index) and self._ahead[1].result()
            batch, features = ready or self._read(plan[index])
            if index + 1 < len(plan):
                self._ahead = (number, index + 1), self._thread.submit(self._read, plan[index + 1])
            else:
                self._ahead = (number + 1, 0), self._thread.submit(lambda: self._read(following.result().plan[0]))
            yield batch.to(self.device), features()

    def _read(self, micro: MicroBatch) -> tuple[Batch, Callable[[], Features]]:
        documents, source = [sample.document for sample in micro.samples], self.corpus.features
        batch = Batch.pack(documents, torch.device("cpu"), [sample.anchors for sample in micro.samples])
        features = source.staged(documents) if isinstance(source, FeatureSource) else lambda: source(documents)
        return batch.pinned() if self.device.type == "cuda" else batch, features

    def _packed(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        groups: list[list[Sample]] = []
        tokens = anchors = 0.0  # The room that is left in the last group.
        for sample in samples:
            if len(sample.document.tokens) > tokens or len(sample.anchors) > anchors:
                groups.append([])
                tokens = self.config.micro_batch_tokens
                anchors = self._share * (self.config.micro_batch_anchors or math.inf)
            groups[-1].append(sample)
            tokens, anchors = tokens - len(sample.document.tokens), anchors - len(sample.anchors)
        return [MicroBatch(group) for group in groups]


def _balanced(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    """Share out the samples, longest first, each to the least loaded replica: a step waits for its slowest rank."""
    sizes = [len(sample.document.tokens) + len(sample.anchors) for sample in samples]
    loads, shares = [0] * count, [list[int]() for _ in range(count)]
    for index in sorted(range(len(samples)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        loads[lightest] += sizes[index]
        shares[lightest].append(index)
    return [[samples[index] for index in sorted(share)] for share in shares]


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(count), count)
