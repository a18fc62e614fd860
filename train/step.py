"""One optimiser step: which documents, in which micro-batches, and the update."""

import functools
import math
import random
from collections.abc import Iterator, Sequence

import torch

from conf.schema import Config, TrainConfig
from distill.batch import Batch, Document
from distill.drafters.base import Corpus, Drafter
from distill.errors import require
from distill.objectives.base import Teacher
from distill.objectives.loss import Loss
from distill.optim import build_optimizers, lr_factor
from distill.target import Target


class Trainer:
    """A step depends only on the weights, the optimisers and its number, so resuming needs no other state."""

    def __init__(self, drafter: Drafter, loss: Loss, corpus: Corpus, config: TrainConfig, lr: float, seed: int) -> None:
        self.drafter, self.loss, self.corpus, self.config, self.lr, self.seed = drafter, loss, corpus, config, lr, seed
        self.optimizers = build_optimizers(drafter, config.optimizer, lr, config.weight_decay)
        self.steps = config.max_steps or math.ceil(config.epochs * len(corpus.documents) / config.batch_size)

    def pace(self, taken: int, seconds: float) -> None:
        """Under `train.minutes`, plan as many steps as fit at the speed so far. The schedule follows the plan."""
        if self.config.minutes is not None and taken:
            fitting = max(taken, round(taken * 60 * self.config.minutes / seconds))
            self.steps = min(fitting, self.config.max_steps or fitting)

    def step(self, step: int) -> dict[str, float]:
        """Take step number `step`, counted from 0, and return its metrics."""
        runtime = self.drafter.runtime
        began = runtime.clock()
        batches = list(self._micro_batches(step))
        # Dividing by the whole step's weights makes the result independent of how it is cut.
        weight = sum(self.loss.weights(batch.chain(self.loss.depth)[1]).sum() for _, batch in batches)
        total, counts = torch.zeros((), device=runtime.device), torch.zeros(3, self.loss.depth, device=runtime.device)
        for documents, batch in batches:
            features = self.corpus.features(documents)
            with runtime.autocast():
                loss, batch_counts = self.loss(self.drafter, batch, features, step / self.steps)
            (loss / weight).backward()
            total += loss.detach() / weight
            counts += batch_counts

        norm = float(torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), self.config.clip))
        require(math.isfinite(float(total) + norm), f"The loss is not finite at step {step + 1}. Lower train.lr.")
        lr = self.lr * lr_factor(step, self.steps, self.config.warmup, self.config.decay)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()

        acceptance, chains = (counts[1:] / counts[0].clamp(min=1)).tolist()
        tokens = sum(len(batch.tokens) for _, batch in batches)
        seconds = runtime.clock() - began
        return {
            "train/step_seconds": seconds,
            "train/loss": float(total),
            "train/lr": lr,
            "train/grad_norm": norm,
            "train/tokens_per_second": tokens / seconds,
            "train/predicted_accept_length": 1 + sum(chains),
            **{f"train/acceptance_{depth}": value for depth, value in enumerate(acceptance, 1)},
        }

    def _micro_batches(self, step: int) -> Iterator[tuple[list[Document], Batch]]:
        size, count = self.config.batch_size, len(self.corpus.documents)
        groups: list[list[tuple[Document, Sequence[int]]]] = []
        room = 0
        for sample in range(step * size, (step + 1) * size):
            document = self.corpus.documents[_order(self.seed, sample // count, count)[sample % count]]
            if len(document.tokens) > room:
                groups.append([])
                room = self.config.micro_batch_tokens
            groups[-1].append((document, self._anchors(document, sample)))
            room -= len(document.tokens)
        for group in groups:
            documents = [document for document, _ in group]
            yield documents, Batch.pack(documents, self.drafter.runtime.device, [anchors for _, anchors in group])

    def _anchors(self, document: Document, sample: int) -> Sequence[int]:
        limit = self.config.max_anchors
        if limit is None or len(document.anchors) <= limit:
            return document.anchors
        return sorted(random.Random(f"anchors {self.seed} {sample}").sample(document.anchors, limit))


def build_trainer(config: Config, target: Target, corpus: Corpus) -> Trainer:
    """A new draft, with its loss and optimisers."""
    torch.manual_seed(config.seed)
    drafter, train = config.drafter.build(target, corpus), config.train
    teacher = Teacher(target, drafter.vocabulary, config.sampling, train.greedy_temperature)
    loss = Loss(config.objective, teacher, config.drafter.depth, train.depth_decay, train.chunk)
    return Trainer(drafter, loss, corpus, train, train.lr or config.drafter.default_lr, config.seed)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(count), count)
