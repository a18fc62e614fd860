"""Times each piece of a job in our own loop, on the target's device, which may be a real one or one on paper."""

import math
import resource
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import psutil
import torch

from conf.schema import Config, TrainConfig
from distill import Document, Sampler, Sampling
from distill.data import Conversation, mean_prefix
from distill.drafters.loading import has_native
from distill.run import ranks
from distill.targets import ReplyWriter, Target
from eval.costs import RoundCosts, loop_costs, pass_costs, time_call
from eval.decode import Decoding
from eval.inputs import Inputs
from eval.typical import build_untrained, memory_corpus, typical_documents
from train.build import build_trainer
from train.data.features import token_bytes
from train.forecast import JobCosts, Rates, StepCost
from train.step import Trainer

_ACCEPT_LENGTH = 2.0  # Assumed for the decoding that selection and the test do.
_SAMPLE = 64  # About as many prompts stand for all.
# Long replies take most of the steps, so a running reply has on average this share of a mean reply's tokens.
_RUNNING_SHARE = 0.8
_SPARE_KEYS = 128  # In a GPU's row: the rest of its last page, and its share of the pages that are kept free.
_BLOCK = 16384  # Replies, after which a GPU's batch runs empty.


@dataclass(frozen=True)
class TypicalWork:
    """Describes a run's work by typical documents, and holds what has been timed on them."""

    trained: Document
    tested: Document
    count: int  # Of training replies.
    step: StepCost
    rounds: RoundCosts
    target_bytes: int = 0  # What the device holds before any draft is built.
    longest_prompt: int = 0
    replicas: int = 1
    prefix: int = 0  # The tokens that a typical prompt shares.


def step_cost(inputs: Inputs, documents: Sequence[Document]) -> StepCost:
    """Time the real training step on one micro-batch, and scale it up to the whole batch.

    Call it before other drafts are built, since it also reads the peak of memory, which only rises.
    """
    target = inputs.target
    train = inputs.config.train
    count = min(train.batch_size, micro_batch_size(train, documents))
    corpus = memory_corpus(target, documents, inputs.config.drafter.feature_layers(inputs.pretrained))
    short = replace(train, batch_size=count, max_steps=3)
    trainer = build_trainer(inputs, corpus, short, engine=inputs.config.serve.engine)
    seconds = min(trainer.step(number)["train/step_seconds"] for number in range(2))
    if count < train.batch_size:  # The other micro-batches share the optimisers' update.
        seconds += (train.batch_size / count - 1) * time_call(target, lambda: trainer.accumulate(2))
    peak = _peak_bytes(target.runtime.device)
    with tempfile.TemporaryDirectory() as folder, trainer.parallel.gathered() as drafter:
        drafter.save(Path(folder))
        draft_bytes = sum(path.stat().st_size for path in Path(folder).iterdir())
    return StepCost(seconds, peak_bytes=peak, draft_bytes=draft_bytes, snapshot_bytes=snapshot_bytes(trainer))


def micro_batch_size(train: TrainConfig, documents: Sequence[Document]) -> int:
    """Return how many documents like these one micro-batch holds."""
    length = fmean(len(document.tokens) for document in documents)
    anchors = fmean(len(document.anchors[: train.max_anchors]) for document in documents)
    room = min(train.micro_batch_tokens / length, (train.micro_batch_anchors or math.inf) / max(1, anchors))
    return max(1, int(room))


def snapshot_bytes(trainer: Trainer) -> int:
    """Return the size of the weights that train, and of their optimisers' state."""
    moments = (value for each in trainer.optimizers for own in each.state.values() for value in own.values())
    trainable = (parameter for parameter in trainer.drafter.parameters() if parameter.requires_grad)
    return sum(tensor.nbytes for tensor in (*trainable, *moments))


def held_bytes(device: torch.device) -> int:
    """Return the memory that this process holds on a device now."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def sample_prompts(conversations: Sequence[Conversation]) -> list[Conversation]:
    return list(conversations[:: max(1, len(conversations) // _SAMPLE)])


def job_rates(inputs: Inputs, conversations: Sequence[Conversation]) -> Rates:
    """Time each piece of a job on a sample of its prompts. Every rank must call this, and gets rank 0's figures."""
    config = inputs.config
    bench = inputs.bench
    tested, trained = ranks.on_first_replica(
        lambda: typical_documents(
            bench, sample_prompts(conversations), config.reply_tokens, batch_size=config.replies.batch_size
        )
    )
    step = step_cost(inputs, [trained])

    def measure() -> Rates:
        draft = build_untrained(config.drafter, bench.target, tested).prepare_for_inference()
        prefix = mean_prefix(sample_prompts(conversations))
        rounds = loop_costs(bench, draft, config.eval.depths[-1:], document=tested, repeats=5, prefix=prefix)
        work = TypicalWork(
            trained, tested, len(conversations), step=step, rounds=rounds, replicas=ranks.replicas(), prefix=prefix
        )
        return job_costs(config, bench.target, work).rates(config, work.count)

    return ranks.on_first_replica(measure)


def job_costs(config: Config, target: Target, work: TypicalWork) -> JobCosts:
    """Time the reading and the writing of a typical document, and add that to what has been timed."""
    fast = target.for_training()
    taps = config.drafter.feature_layers(target.pretrained)
    reading = _reading_seconds(config, fast, work.trained, taps=taps)
    rows, row_tokens = _writer_size(config, fast, work)
    writes = config.replies.source == "target"
    tested_tokens = len(work.tested.reply)
    plain = work.rounds.plain_prefill + tested_tokens * work.rounds.plain
    # The draft is trained in fp32 and then decodes as a copy. Each of the two decoders has a cache.
    decoding = 3 * work.step.draft_bytes + 2 * target.cache_bytes(work.longest_prompt + config.eval.max_new_tokens)
    return JobCosts(
        document=work.trained,
        writing=_writing_seconds(config, fast, work, rows=rows, reading=reading) / work.replicas if writes else 0.0,
        reading=reading,
        step=work.step,
        plain=plain,
        drafted=plain / work.rounds.speedup(config.eval.depths[-1], _ACCEPT_LENGTH, tested_tokens),
        token_bytes=token_bytes([*taps, *config.features.taps], target.config.hidden_size),
        memory_bytes={
            "replies": work.target_bytes + (rows if writes else 1) * target.cache_bytes(row_tokens),
            "training": work.step.peak_bytes,
            **dict.fromkeys(("selection", "test"), work.target_bytes + decoding),
        },
        replicas=work.replicas,
        testers=1 if _is_cpu(target) else work.replicas,  # Ranks on one CPU would slow each other's timings.
        has_native=has_native(target.pretrained),
        prefix=work.prefix,
    )


def _is_cpu(target: Target) -> bool:
    return target.runtime.device.type == "cpu"


def _reading_seconds(config: Config, target: Target, document: Document, taps: tuple[int, ...]) -> float:
    """Time one pass of the target over a document."""
    if _is_cpu(target):  # Its time follows the tokens, and a whole micro-batch would take long.
        prefill = min(Decoding(target, document.prompt, Sampler(Sampling())).result.seconds for _ in range(2))
        return prefill * len(document.prompt + document.reply) / len(document.prompt)
    count = 1 if target.is_general else micro_batch_size(config.train, [document])  # That path reads them one by one.
    packed = [document.marked_tokens] * count
    return min(time_call(target, lambda: target.forward_packed(packed, taps)) for _ in range(2)) / count


def _writer_size(config: Config, target: Target, work: TypicalWork) -> tuple[int, int]:
    """Return the replies that a replica writes at once, and the tokens of cache that each takes on average."""
    document = work.trained
    writer = ReplyWriter(target, config.sampling, len(document.reply), batch_size=config.replies.batch_size)
    most = math.ceil(work.count / work.replicas)
    longest = len(document.prompt) + config.reply_tokens
    if _is_cpu(target):
        return min(most, writer.batch_rows(len(document.prompt + document.reply))), longest
    if target.is_general:
        return min(most, writer.batch_rows(longest)), longest
    rows = min(most, writer.batch_rows(running_tokens(document) + _SPARE_KEYS))
    pool = min(rows * (work.longest_prompt + config.reply_tokens), target.rows_that_fit(1))
    return rows, max(pool // rows, running_tokens(document) + _SPARE_KEYS)


def running_tokens(document: Document) -> int:
    """Return the mean length of a document like this one while its reply is being written."""
    return len(document.prompt) + round(_RUNNING_SHARE * len(document.reply))


def _writing_seconds(config: Config, target: Target, work: TypicalWork, *, rows: int, reading: float) -> float:
    """Time a replica's writing of one reply among so many `rows`."""
    prompt = len(work.trained.prompt)
    reply = len(work.trained.reply)
    prefill = reading * (prompt - (0 if target.is_general else work.prefix)) / (prompt + reply)
    if _is_cpu(target):
        return prefill + reply * pass_costs(target, [1], [rows], context=prompt + reply // 2)[rows][1] / rows
    # On the general path, each row attends over as many keys as the longest has.
    context = prompt + config.reply_tokens if target.is_general else running_tokens(work.trained) + _SPARE_KEYS
    step = pass_costs(target, [1], [rows], context=context)[rows][1]
    tail = min(config.reply_tokens - reply, config.reply_tokens / 2) * work.rounds.plain
    return prefill + reply * step / rows + max(0.0, tail) / min(_BLOCK, math.ceil(work.count / work.replicas))
