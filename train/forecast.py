"""Forecasts the time, memory and disk that a training run would take, by timing a piece of each stage."""

import math
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from conf.schema import Config
from distill import Document, Sampler, Sampling, log
from distill.data import Conversation
from distill.drafters import untrained_sibling
from distill.drafters.loading import has_native
from distill.run import ranks
from distill.targets import ReplyWriter, Target
from eval.costs import RoundCosts, loop_costs, pass_costs, time_call
from eval.decode import Decoding
from eval.inputs import Inputs
from eval.judges import Judge
from eval.typical import build_untrained, memory_corpus, typical_documents
from train.build import build_trainer
from train.data.features import is_cached, token_bytes

_ACCEPT_LENGTH = 2.0  # Assumed for the decoding that selection and the test do.
_EVALUATION_SHARE = 0.2  # Of run.minutes.
_MOST_SHARE = 0.5  # The same, with all that an engine takes.
_SAMPLE = 64  # About as many prompts stand for all.


@dataclass(frozen=True)
class StepCost:
    seconds: float
    peak_bytes: int
    draft_bytes: int
    snapshot_bytes: int


def step_cost(inputs: Inputs, documents: Sequence[Document]) -> StepCost:
    """Time the real training step on one micro-batch, and scale it up to the whole batch.

    Call it before other drafts are built, since it also reads the peak of memory, which only rises.
    """
    target = inputs.target
    train = inputs.config.train
    length = fmean(len(document.tokens) for document in documents)
    anchors = fmean(len(document.anchors[: train.max_anchors]) for document in documents)
    room = min(train.micro_batch_tokens / length, (train.micro_batch_anchors or math.inf) / max(1, anchors))
    count = max(1, min(train.batch_size, int(room)))
    corpus = memory_corpus(target, documents, inputs.config.drafter.feature_layers(inputs.pretrained))
    short = replace(train, batch_size=count, max_steps=3)
    trainer = build_trainer(inputs, corpus, short, engine=inputs.config.serve.engine)
    seconds = min(trainer.step(number)["train/step_seconds"] for number in range(2))
    if count < train.batch_size:  # The other micro-batches share the optimisers' update.
        seconds += (train.batch_size / count - 1) * time_call(target, lambda: trainer.accumulate(2))
    peak_bytes = _peak_bytes(target.runtime.device)
    moments = (value for each in trainer.optimizers for own in each.state.values() for value in own.values())
    trainable = (parameter for parameter in trainer.drafter.parameters() if parameter.requires_grad)
    with tempfile.TemporaryDirectory() as folder, trainer.parallel.gathered() as drafter:
        drafter.save(Path(folder))
        draft_bytes = sum(path.stat().st_size for path in Path(folder).iterdir())
    snapshot_bytes = sum(tensor.nbytes for tensor in (*trainable, *moments))
    return StepCost(seconds, peak_bytes=peak_bytes, draft_bytes=draft_bytes, snapshot_bytes=snapshot_bytes)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Rates:
    """Holds the seconds that each piece of a job takes, with the work shared among its replicas."""

    writing: float  # A reply, with its features.
    reading: float  # One pass of the target over a document.
    step: float
    plain: float  # Decoding a test prompt with no draft.
    drafted: float
    has_native: bool = False  # Whether the target has a head of its own, which the test decodes with too.


@dataclass(frozen=True)
class TypicalWork:
    """Describes a run's work by a typical training document, and holds what has been timed on it."""

    document: Document
    count: int  # Of training prompts.
    step: StepCost
    costs: RoundCosts
    tested_tokens: int  # In a typical test reply.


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
        costs = loop_costs(bench, draft, config.eval.depths[-1:], document=tested, repeats=5)
        work = TypicalWork(trained, len(conversations), step=step, costs=costs, tested_tokens=len(tested.reply))
        return _rates(config, bench.target, work)

    return ranks.on_first_replica(measure)


def _rates(config: Config, target: Target, work: TypicalWork) -> Rates:
    prompt = len(work.document.prompt)
    reply = len(work.document.reply)
    fast = target.for_training()
    prefill = min(Decoding(fast, work.document.prompt, Sampler(Sampling())).result.seconds for _ in range(2))
    reading = prefill * (prompt + reply) / prompt
    has_cache = _cache_bytes(config, target, work) > 0
    if config.replies.source == "target":
        rows = _writer_rows(config, fast, work)
        writing = prefill + reply * pass_costs(fast, [1], [rows], context=prompt + reply // 2)[rows][1] / rows
    else:
        writing = reading if has_cache else 0.0
    step = work.step.seconds
    if not has_cache:
        step += config.train.batch_size * reading / ranks.replicas()
    plain = work.costs.plain_prefill + work.tested_tokens * work.costs.plain
    return Rates(
        writing=writing / ranks.replicas(),
        reading=reading,
        step=step,
        plain=plain,
        drafted=plain / work.costs.speedup(config.eval.depths[-1], _ACCEPT_LENGTH, work.tested_tokens),
        has_native=has_native(target.pretrained),
    )


def _writer_rows(config: Config, target: Target, work: TypicalWork) -> int:
    document = work.document
    writer = ReplyWriter(target, config.sampling, len(document.reply), batch_size=config.replies.batch_size)
    return min(work.count, writer.batch_rows(len(document.prompt + document.reply)))


def _cache_bytes(config: Config, target: Target, work: TypicalWork) -> int:
    """Return the size of the feature cache, which is 0 if features are computed online."""
    taps = [*config.drafter.feature_layers(target.pretrained), *config.features.taps]
    size = work.count * len(work.document.prompt + work.document.reply) * token_bytes(taps, target.config.hidden_size)
    return size if is_cached(config.features, size / 1e9, _free_disk_bytes(config) / 1e9) else 0


def _free_disk_bytes(config: Config) -> int:
    root = config.cache.path.absolute()
    return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free


def evaluation_seconds(config: Config, rates: Rates) -> dict[str, float]:
    """Forecast the selection, with the evaluations during training, and the test, in our own loop."""
    select = config.select
    settings = config.eval
    selection = select.evaluations * math.ceil(select.limit / ranks.replicas()) * (rates.drafted + rates.reading)
    if settings.with_lookup:
        selection += 2 * rates.plain  # Its calibration.
    test_prompt = rates.plain + rates.drafted
    if not config.serve.launch:  # An engine would time the shapes and the rivals itself.
        shapes = min(select.finalists, select.evaluations) * len(settings.depths) * (1 + len(settings.tree_nodes))
        if shapes > 1:
            selection += min(select.timed_limit, select.limit) * (rates.plain + shapes * rates.drafted)
        rivals = [
            settings.incumbent,
            settings.sibling or untrained_sibling(config.drafter),
            rates.has_native and settings.native,
        ]
        test_prompt += sum(map(bool, rivals)) * len(settings.depths) * rates.drafted
        test_prompt += rates.plain if settings.lookup else 0
        test_prompt += rates.drafted if settings.with_lookup else 0
    return {"selection": selection, "test": (settings.limit or 0) * test_prompt if config.run.test else 0.0}


def fit_evaluation(config: Config, rates: Rates, engine: Callable[[Config], float]) -> Config:
    """Shrink the sizes that the user has not set, until evaluation takes at most its share of `run.minutes`.

    `engine` forecasts the seconds that an engine adds.
    """

    def shrink_section(section: str, share: float, **least: int) -> Any:
        sizes = {
            key: getattr(getattr(config, section), key) for key in least if not config.is_given(f"{section}.{key}")
        }
        return replace(
            getattr(config, section), **{key: min(n, max(least[key], round(n * share))) for key, n in sizes.items()}
        )

    def shrink(share: float) -> Config:
        select = shrink_section("select", share, limit=2, timed_limit=2, evaluations=1)
        return replace(config, select=select, eval=shrink_section("eval", share**0.5, limit=4))

    budget = 60 * (config.run.minutes or 0)
    least = engine(shrink(0))
    if least > _EVALUATION_SHARE * budget:
        fix = "To leave more for training, raise run.minutes or name fewer and lower levels in serve.concurrency."
        log.warning("Warning: the engine needs at least %.0f of the %g minutes. %s", least / 60, budget / 60, fix)
    # Fewer prompts save nothing of the engine's least time, so that comes on top of the share.
    allowed = min(_EVALUATION_SHARE * budget + least, _MOST_SHARE * budget)
    for power in range(60):
        smaller = shrink(0.9**power)
        if sum(evaluation_seconds(smaller, rates).values()) + engine(smaller) <= allowed:
            return smaller
    return shrink(0)


def affordable_prompts(config: Config, rates: Rates, seconds: float, written: int) -> int:
    """Return how many replies, `written` ones included, can be written and trained on for `train.epochs` in time."""
    train = config.train
    training = train.epochs * rates.step / train.batch_size
    count = written + (seconds - written * training) / (rates.writing + training)
    return max(1, round(min(count, (train.max_steps or math.inf) * train.batch_size)))


def unused_share(steps: int | None, batch_size: int, prompts: int) -> float:
    """Return the share of the replies that so many steps never reach, or 0 if it is too small to matter."""
    share = 1 - steps * batch_size / prompts if steps else 0.0
    return share if share > 0.2 else 0.0


def forecast_run(judge: Judge, work: TypicalWork) -> dict[str, Any]:
    """Forecast the time, memory and disk of every stage, with an empty cache."""
    config = judge.inputs.config
    target = judge.inputs.target
    engine = judge.extra_seconds
    count = work.count
    rates = _rates(config, target, work)
    train = config.train
    config = replace(config, eval=replace(config.eval, limit=config.eval.limit or count // 18))
    minutes = train.minutes
    if budget := config.run.minutes:
        config = fit_evaluation(config, rates, engine)
        learning = 60 * budget - sum(evaluation_seconds(config, rates).values()) - engine(config)
        count = min(count, affordable_prompts(config, rates, learning, written=0))
        minutes = max(rates.step, learning - count * rates.writing) / 60
    steps = train.max_steps or math.ceil(train.epochs * count / train.batch_size)
    if minutes:
        steps = min(train.max_steps or sys.maxsize, math.ceil(60 * minutes / rates.step))
    work = replace(work, count=count)
    seconds = {"replies": count * rates.writing, "training": steps * rates.step} | evaluation_seconds(config, rates)
    if judge.engine_key:
        seconds["engine"] = engine(config)
    row_bytes = target.cache_bytes(len(work.document.prompt) + config.reply_tokens)
    return {
        "prompts": count,
        "steps": steps,
        "unused_share": unused_share(steps, train.batch_size, count),
        "seconds": seconds,
        "disk_bytes": {
            "features": _cache_bytes(config, target, work),
            "replies": count * len(work.document.reply) * 4,
            # While a checkpoint and a snapshot are saved anew, the old ones still exist.
            "run": (config.select.finalists + 2) * work.step.draft_bytes + 2 * work.step.snapshot_bytes,
        },
        "free_disk_bytes": _free_disk_bytes(config),
        "memory_bytes": work.step.peak_bytes + _writer_rows(config, target, work) * row_bytes,
    }
