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
from distill.drafters import Recipe
from distill.drafters.loading import has_native
from distill.run import ranks
from distill.targets import FINAL, ReplyWriter, Target
from eval.costs import RoundCost, corpus_of, pass_costs, round_costs, timed, typical, typical_documents, untrained
from eval.decode import Decoding
from eval.measure import Bench
from eval.report.words import CANNOT_PAY
from train.inputs import TrainingInputs

_ACCEPT_LENGTH = 2.0  # Assumed for the decoding that selection and the test do.
# Of run.minutes; the second includes all that an engine takes.
_EVALUATION_SHARE = 0.2
_MOST_SHARE = 0.5


def log_round_costs(
    recipe: Recipe, bench: Bench, prompts: Sequence[Conversation], depths: Sequence[int], lengths: Sequence[float]
) -> None:
    """Log what a round of the run's own draft costs at each depth, and its speedup at the accept `lengths`."""
    document = typical([Document(each.prompt, each.prompt) for each in prompts[:64]], bench.max_new_tokens)
    costs = round_costs(bench, untrained(recipe, bench.target, document).prepare_for_inference(), depths, document, 3)
    log.info("Plan: a plain step takes %.1f ms.", 1e3 * costs[0].plain)
    for cost in costs:
        speedups = ", ".join(f"{cost.speedup(n):.2f}x at {n:g}" for n in lengths if n <= cost.depth + 1)
        even = "never breaks even" if cost.break_even is None else f"breaks even at accept length {cost.break_even:.2f}"
        log.info("  Depth %d: a whole round takes %.1f ms and %s; %s.", cost.depth, 1e3 * cost.round, even, speedups)
    if all(cost.break_even is None for cost in costs):
        log.warning("Warning: %s", CANNOT_PAY)


def step_cost(inputs: TrainingInputs, documents: Sequence[Document]) -> dict[str, float]:
    """Time the real training step on one micro-batch, and scale it up to the whole batch.

    Call it before other drafts are built, since it also reads the peak of memory, which only rises.
    """
    target = inputs.target
    train = inputs.config.train
    length = fmean(len(document.tokens) for document in documents)
    anchors = fmean(len(document.anchors[: train.max_anchors]) for document in documents)
    room = min(train.micro_batch_tokens / length, (train.micro_batch_anchors or math.inf) / max(1, anchors))
    count = max(1, min(train.batch_size, int(room)))
    trainer = inputs.trainer(corpus_of(target, documents, inputs.taps), replace(train, batch_size=count, max_steps=3))
    seconds = min(trainer.step(number)["train/step_seconds"] for number in range(2))
    if count < train.batch_size:  # The other micro-batches share the optimisers' update.
        seconds += (train.batch_size / count - 1) * timed(target, lambda: trainer.accumulate(2))
    states = (value for each in trainer.optimizers for state in each.state.values() for value in state.values())
    trainable = (parameter for parameter in trainer.drafter.parameters() if parameter.requires_grad)
    cost = {"step_seconds": seconds, "peak_bytes": _peak_bytes(target.runtime.device)}
    with tempfile.TemporaryDirectory() as folder, trainer.parallel.gathered() as drafter:
        drafter.save(Path(folder))
        cost["draft_bytes"] = sum(path.stat().st_size for path in Path(folder).iterdir())
    return cost | {"state_bytes": sum(tensor.nbytes for tensor in (*trainable, *states))}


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


def _rates(config: Config, target: Target, typical: Document, count: int, step: float, cost: RoundCost) -> Rates:
    prompt = len(typical.prompt)
    reply = len(typical.reply)
    fast = target.for_training()
    rows = _rows(config, fast, typical, count)
    prefill = min(Decoding(fast, typical.prompt, Sampler(Sampling())).result.seconds for _ in range(2))
    reading = prefill * (prompt + reply) / prompt
    is_cached = _features(config, target, typical, count)[0] > 0
    writing = prefill + reply * pass_costs(fast, [1], [rows], prompt + reply // 2)[rows][1] / rows
    writing = writing if config.replies.source == "target" else is_cached * reading
    step += (not is_cached) * config.train.batch_size * reading / ranks.replicas()
    plain = cost.prefill + cost.reply_tokens * cost.plain
    drafted = plain / cost.speedup(_ACCEPT_LENGTH)
    return Rates(writing / ranks.replicas(), reading, step, plain, drafted, has_native(target.pretrained))


def _rows(config: Config, target: Target, typical: Document, count: int) -> int:
    writer = ReplyWriter(target, config.sampling, len(typical.reply), 0, config.replies.batch_size)
    return min(count, writer.rows_for(len(typical.prompt + typical.reply)))


def _features(config: Config, target: Target, typical: Document, count: int) -> tuple[int, int]:
    """Return the bytes of the feature cache, which are 0 if features are computed online, and the free bytes."""
    taps = {*config.drafter.feature_layers(target.pretrained), *config.features.taps} - {FINAL}
    size = (
        count
        * len(typical.prompt + typical.reply)
        * (len(taps) + 1)
        * target.config.hidden_size
        * torch.bfloat16.itemsize
    )
    root = Path(config.cache.dir).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free
    fits = size <= min(config.features.max_gb * 1e9, free / 2)
    return size * (config.features.mode == "cache" or (config.features.mode == "auto" and fits)), free


def job_rates(inputs: TrainingInputs, conversations: Sequence[Conversation]) -> Rates:
    """Time each piece of a job on a sample of its prompts. Every rank must call this, and gets rank 0's figures."""
    config = inputs.config
    bench = inputs.bench
    sample = conversations[:: max(1, len(conversations) // 64)]
    tested, trained = ranks.on_first_replica(
        lambda: typical_documents(bench, sample, config.reply_tokens, config.replies.batch_size)
    )
    step = step_cost(inputs, [trained])["step_seconds"]

    def measure() -> Rates:
        draft = untrained(config.drafter, bench.target, tested).prepare_for_inference()
        (cost,) = round_costs(bench, draft, config.eval.depths[-1:], tested, 5)
        return _rates(config, bench.target, trained, len(conversations), step, cost)

    return ranks.on_first_replica(measure)


def evaluation_seconds(config: Config, rates: Rates) -> dict[str, float]:
    """Forecast the selection, with the evaluations during training, and the test, in our own loop."""
    select = config.select
    settings = config.eval
    is_ours = not config.serve.launch
    shapes = min(select.finalists, select.evaluations) * len(settings.depths) * (1 + len(settings.tree_nodes))
    timing = min(select.timed_limit, select.limit) * (rates.plain + shapes * rates.drafted) * (shapes > 1 and is_ours)
    decoding = select.evaluations * math.ceil(select.limit / ranks.replicas()) * (rates.drafted + rates.reading)
    rivals = len(settings.depths) * sum(map(bool, (settings.incumbent, settings.sibling or config.drafter.sibling)))
    rivals += len(settings.depths) * rates.has_native * settings.native
    others = rates.plain * settings.lookup + rates.drafted * (settings.with_lookup + rivals)
    test = (settings.limit or 0) * (rates.plain + rates.drafted + others * is_ours)
    calibration = 2 * rates.plain
    return {"selection": decoding + timing + calibration, "test": test * config.run.test}


def no_engine(config: Config) -> float:
    """Stand in for the forecast of an engine's seconds, in a job that starts none."""
    return 0.0


def fit_evaluation(config: Config, rates: Rates, engine: Callable[[Config], float]) -> Config:
    """Shrink the sizes that the user has not set, until evaluation takes at most its share of `run.minutes`."""

    def scaled(section: str, share: float, **least: int) -> Any:
        sizes = {key: getattr(getattr(config, section), key) for key in least if f"{section}.{key}" not in config.given}
        return replace(
            getattr(config, section), **{key: min(n, max(least[key], round(n * share))) for key, n in sizes.items()}
        )

    def at(share: float) -> Config:
        select = scaled("select", share, limit=2, timed_limit=2, evaluations=1)
        return replace(config, select=select, eval=scaled("eval", share**0.5, limit=4))

    budget = 60 * (config.run.minutes or 0)
    least = engine(at(0))
    if least > _EVALUATION_SHARE * budget:
        fix = "To leave more for training, raise run.minutes or name fewer and lower levels in serve.concurrency."
        log.warning("Warning: the engine needs at least %.0f of the %g minutes. %s", least / 60, budget / 60, fix)
    # Fewer prompts save nothing of the engine's least time, so that comes on top of the share.
    allowed = min(_EVALUATION_SHARE * budget + least, _MOST_SHARE * budget)
    sizes = (at(0.9**power) for power in range(60))
    return next((x for x in sizes if sum(evaluation_seconds(x, rates).values()) + engine(x) <= allowed), at(0))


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


def run_budget(
    config: Config,
    target: Target,
    typical: Document,
    count: int,
    step: dict[str, float],
    costs: Sequence[RoundCost],
    engine: Callable[[Config], float] = no_engine,
) -> dict[str, Any]:
    """Forecast the time, memory and disk of every stage, for up to `count` training prompts and an empty cache."""
    rates = _rates(config, target, typical, count, step["step_seconds"], costs[-1])
    train = config.train
    config = replace(config, eval=replace(config.eval, limit=config.eval.limit or count // 18))
    minutes = train.minutes
    if budget := config.run.minutes:
        config = fit_evaluation(config, rates, engine)
        learning = 60 * budget - sum(evaluation_seconds(config, rates).values()) - engine(config)
        count = min(count, affordable_prompts(config, rates, learning, 0))
        minutes = max(rates.step, learning - count * rates.writing) / 60
    steps = train.max_steps or math.ceil(train.epochs * count / train.batch_size)
    if minutes:
        steps = min(train.max_steps or sys.maxsize, math.ceil(60 * minutes / rates.step))
    features, free = _features(config, target, typical, count)
    disk = {"features": features, "replies": count * len(typical.reply) * 4}
    # While a checkpoint and the state are saved anew, the old ones still exist.
    disk["run"] = round((config.select.finalists + 2) * step["draft_bytes"] + 2 * step["state_bytes"])
    caches = _rows(config, target, typical, count) * target.cache_bytes(len(typical.prompt) + config.reply_tokens)
    return {
        "prompts": count,
        "steps": steps,
        "unused_share": unused_share(steps, train.batch_size, count),
        "seconds": {"replies": count * rates.writing, "training": steps * rates.step}
        | evaluation_seconds(config, rates)
        | ({"engine": engine(config)} if config.serve.launch else {}),
        "disk_bytes": disk,
        "free_disk_bytes": free,
        "memory_bytes": step["peak_bytes"] + caches,
    }
