"""Chooses each step's documents, shares them among the replicas, and loads them onto the device."""

import functools
import itertools
import math
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from conf.schema import TrainConfig
from distill import Batch, UserError
from distill.drafters import Corpus
from distill.run import ranks
from distill.runtime import needing_memory
from distill.samples import Sample, bundle_samples
from distill.targets import Features
from train.data.features import FeatureReader
from train.data.stored_corpus import KeptDocuments

_LEAST_ANCHORS = 256  # In a part of a long document. Each part computes the keys of the whole context again.
_MORE_SHARDS = "Lower train.micro_batch_tokens, or raise target.shards. The run resumes with either changed."


@dataclass(frozen=True)
class MicroBatch:
    samples: Sequence[Sample]
    continues: bool = False  # It has more anchors of the document before it, and so the same features.


class NoFeatures(UserError):
    """A server has not given a step's features to some rank."""


class StepData(NamedTuple):
    samples: list[Sample]  # The samples of all replicas.
    plan: list[MicroBatch]  # This replica's micro-batches.


_Read = tuple[Batch, Callable[[], Features]]  # The function finishes the features on the device.


class Feed:
    """Supplies each step's data. The order follows from the seed, so the step's number is the position in the data."""

    def __init__(
        self,
        corpus: Corpus,
        config: TrainConfig,
        seed: int,
        device: torch.device,
        *,
        splits: bool = False,
        bundles: bool = False,
        drawn: int = 0,
        pack: Callable[..., Batch] = Batch.pack,
    ) -> None:
        """With `splits`, a document's anchors may be spread over micro-batches, and a dialogue's over replicas.

        With `bundles`, a replica's documents that share a prefix become one. `pack` may add their masks. The order
        goes on after the documents that earlier runs have `drawn`.
        """
        self.splits = splits
        self.bundles = bundles
        self._drawn = drawn
        self._to_batch = pack
        self._reader = corpus.features if isinstance(corpus.features, FeatureReader) else None
        self.corpus = corpus
        self.config = config
        self.seed = seed
        self.device = device
        # Pinning on a thread's default GPU would take memory from rank 0.
        on_gpu = functools.partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, initializer=on_gpu)
        self._steps: dict[int, Future[StepData]] = {}
        self._ahead: tuple[tuple[int, int], Future[_Read | None]] | None = None
        self._share = 1.0

    def thin(self, share: float) -> None:
        """From now on, take only this share of the anchors of each document, and of each micro-batch."""
        if share != self._share:
            self._share = share
            self._forget_plans()

    def shrink(self, number: int) -> bool:
        """Halve the limits on a micro-batch until a step is cut finer, and return whether that can be done.

        Every rank must call this, and gets the same limits.
        """
        samples = self._outlines(number)
        config = self.config
        before = _shapes(self._plan(samples, config))
        tokens = config.micro_batch_tokens
        anchors = config.micro_batch_anchors or tokens
        while tokens > 1 or anchors > _LEAST_ANCHORS:
            tokens = max(1, tokens // 2)
            anchors = max(min(anchors, _LEAST_ANCHORS), anchors // 2)
            config = replace(config, micro_batch_tokens=tokens, micro_batch_anchors=anchors)
            if any(ranks.highest(_shapes(self._plan(samples, config)) != before)):
                self.config = config
                self._forget_plans()
                return True
        return False

    def _forget_plans(self) -> None:
        self._steps = {}
        self._ahead = None

    def step(self, number: int) -> StepData:
        """Return a step's samples and plan. A thread prepares the next, or a large batch would idle the device."""
        self._steps = {n: self._steps.get(n) or self._thread.submit(self._step, n) for n in (number, number + 1)}
        return self._steps[number].result()

    def _step(self, number: int) -> StepData:
        samples = self._outlines(number)
        plan = self._plan(samples, self.config)
        if self._reader:
            self._reader.prefetch(number, [sample.document for micro in plan for sample in micro.samples])
        return StepData(samples, plan)

    def await_features(self, number: int) -> None:
        """Wait until servers have given all ranks a step's features, so that a failure stops them all before it."""
        self.step(number)
        if self._reader and (fault := self._reader.wait(number)):
            raise NoFeatures(fault)

    def _outlines(self, step: int) -> list[Sample]:
        """Return a step's samples, for all replicas. No tokens are read where the corpus can give sizes alone."""
        size = self.config.batch_size
        documents = self.corpus.documents
        samples = []
        outline = documents.outline if isinstance(documents, KeptDocuments) else documents.__getitem__
        count = len(documents)
        for number in range(self._drawn + step * size, self._drawn + (step + 1) * size):
            document = outline(epoch_order(self.seed, number // count, count)[number % count])
            rng = random.Random(f"anchors {self.seed} {number}")
            parts = list[Sequence[int]]()
            for span in document.spans:
                limit = math.ceil(self._share * len(span[: self.config.max_anchors]))
                parts.append(sorted(rng.sample(span, limit)) if limit < len(span) else span)
            samples.append(Sample(document, parts[0] if len(parts) == 1 else list(itertools.chain(*parts))))
        return samples

    def _plan(self, samples: Sequence[Sample], config: TrainConfig) -> list[MicroBatch]:
        """Return this replica's micro-batches. Every rank works out all the shares, so none has to communicate."""
        parts = list(_divide_dialogues(samples, ranks.replicas())) if self.splits else samples
        shares = ranks.balance([part.size for part in parts], ranks.replicas())
        own = [parts[index].whole() for index in shares[ranks.replica()]]
        if self.bundles and self._reader:
            anchors = self._share * (config.micro_batch_anchors or math.inf)
            own = list(
                bundle_samples(own, least=self._reader.least_prefix, tokens=config.micro_batch_tokens, anchors=anchors)
            )
        return self._pack(own, config)

    def load(self, number: int) -> Iterator[tuple[Batch, Features]]:
        """Yield a step's micro-batches. While the device works on one, a thread reads the next into pinned memory."""
        plan = self.step(number).plan
        following = self._steps[number + 1]
        for index in range(len(plan)):
            ready = self._ahead and self._ahead[0] == (number, index) and self._ahead[1].result()
            batch, features = ready or self._read(plan[index])
            if index + 1 < len(plan):
                self._ahead = (number, index + 1), self._thread.submit(self._read, plan[index + 1])
            else:
                self._ahead = (number + 1, 0), self._thread.submit(self._read_first, following)
            if not plan[index].continues:
                # The other shards may be waiting for this one inside the target, so the step cannot be repeated.
                with needing_memory("in a sharded target", _MORE_SHARDS) if ranks.target_mesh() else nullcontext():
                    last = features()
            yield batch.to(self.device), last

    def _read_first(self, step: Future[StepData]) -> _Read | None:
        plan = step.result().plan
        return self._read(plan[0]) if plan else None

    def _read(self, micro: MicroBatch) -> _Read:
        documents = [sample.document for sample in micro.samples]
        batch = self._to_batch(documents, torch.device("cpu"), [sample.anchors for sample in micro.samples])
        if self.device.type == "cuda":
            batch = batch.pinned()
        if self._reader and not micro.continues:
            return batch, self._reader.stage(documents)
        return batch, lambda: self.corpus.features(documents)

    def _pack(self, samples: Sequence[Sample], config: TrainConfig) -> list[MicroBatch]:
        groups: list[list[Sample]] = []
        tokens = anchors = 0.0  # The room that is left in the last group.
        for sample in samples:
            if sample.document.length > tokens or len(sample.anchors) > anchors:
                groups.append([])
                tokens = config.micro_batch_tokens
                anchors = self._share * (config.micro_batch_anchors or math.inf)
            groups[-1].append(sample)
            tokens -= sample.document.length
            anchors -= len(sample.anchors)
        return [micro for group in groups for micro in self._split(group, config)]

    def _split(self, group: list[Sample], config: TrainConfig) -> list[MicroBatch]:
        """Cut a document that exceeds a limit into parts, between its replies wherever each of those fits."""
        sample = group[0]
        is_long = sample.document.length > config.micro_batch_tokens
        limit = config.micro_batch_anchors
        size = math.ceil(self._share * (limit or max(_LEAST_ANCHORS, config.micro_batch_tokens / 2)))
        if not self.splits or not (is_long or (limit and len(sample.anchors) > size)):
            return [MicroBatch(group)]
        parts: list[list[int]] = []
        for reply in sample.replies():
            for piece in (reply[at : at + size] for at in range(0, len(reply), size)):
                if not parts or len(parts[-1]) + len(piece) > size:
                    parts.append([])
                parts[-1] += piece
        return [MicroBatch([Sample(sample.document, part)], continues=n > 0) for n, part in enumerate(parts)]


def _shapes(plan: Sequence[MicroBatch]) -> list[list[int]]:
    return [[len(sample.anchors) for sample in micro.samples] for micro in plan]


def _divide_dialogues(samples: Sequence[Sample], replicas: int) -> Iterator[Sample]:
    """Divide the replies of a dialogue that is work for several replicas, since a step may have only a few."""
    total = sum(sample.size for sample in samples)
    for sample in samples:
        wanted = round(replicas * sample.size / total)
        replies = sample.replies() if wanted > 1 else []
        count = min(wanted, len(replies))
        if count <= 1:
            yield sample
        else:
            yield from (Sample(sample.document, list(itertools.chain(*replies[n::count]))) for n in range(count))


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, count: int) -> Sequence[int]:
    """Return what `random.sample(range(count), count)` would, at four bytes a document and not forty."""
    rng = random.Random(f"order {seed} {epoch}")
    pool = array("i", range(count))
    for last in reversed(range(count)):
        drawn = rng.randrange(last + 1)
        pool[drawn], pool[last] = pool[last], pool[drawn]
    pool.reverse()
    return pool
