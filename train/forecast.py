"""Forecasts the time, memory and disk of each stage of a job, from what its pieces cost."""

import math
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from conf.schema import Config
from distill import Document, log
from distill.drafters import untrained_sibling
from train.data.features import is_cached

_EVALUATION_SHARE = 0.2  # Of run.minutes.
_MOST_SHARE = 0.5  # The same, with all that an engine takes.
_MOST_PROBED = 1 / 8
_LEAST_PROBED = 1 / 32
_PROBE_STEPS = 100  # Between those shares.
_FEWEST_PROBE_STEPS = 12  # A shorter probe says more about the first weights than about the data.

EngineSeconds = Callable[[Config], float]  # Forecasts the seconds that an engine's tuning and test add.


@dataclass(frozen=True)
class StepCost:
    seconds: float  # With the features at hand.
    peak_bytes: int
    draft_bytes: int
    snapshot_bytes: int


@dataclass(frozen=True)
class Rates:
    """Holds the seconds that each piece of a job takes, with the work shared among its replicas."""

    writing: float  # A reply, with its features.
    reading: float  # One pass of the target over a document.
    step: float
    plain: float  # Decoding a test prompt with no draft.
    drafted: float
    has_native: bool = False  # Whether the target has a head of its own, which the test decodes with too.
    replicas: int = 1
    testers: int = 1  # The replicas that share the test.


@dataclass(frozen=True)
class JobCosts:
    """Holds what each piece of a job costs, in seconds and bytes. Either a measurement or a plan on paper fills it."""

    document: Document  # A typical one of training.
    writing: float  # A reply, with all writers at work; 0 if the replies are at hand.
    reading: float  # One pass of one copy of the target over a document.
    step: StepCost
    plain: float  # Decoding a test prompt with no draft.
    drafted: float
    token_bytes: int  # In the cache of features.
    memory_bytes: Mapping[str, int]  # Each stage's peak, on its fullest device.
    replicas: int = 1
    testers: int = 1
    has_native: bool = False
    keeping: float = 0.0  # Writing a document's features to the cache.
    servers: int = 0  # That have the target's layers. They read the next step's documents while the ranks train.
    start: float = 0.0  # Of a server that the job starts.
    prefix: int = 0  # The document's first tokens, whose features all share.

    def cache_bytes(self, config: Config, count: int) -> int:
        """Return the size of the features of `count` documents in the cache, or 0 if they are not cached."""
        own = len(self.document.prompt + self.document.reply) - self.prefix
        size = (self.prefix + count * own) * self.token_bytes
        return size if is_cached(config.features, size / 1e9, _free_disk_bytes(config) / 1e9) else 0

    def rates(self, config: Config, count: int) -> Rates:
        """Return the rates of a job on `count` prompts. Their number decides whether the features are cached."""
        writing = self.writing
        step = self.step.seconds
        reading = config.train.batch_size * self.reading
        if self.servers:
            step = max(step, reading / self.servers)
        elif self.cache_bytes(config, count):
            by_itself = 0.0 if config.replies.source == "target" else self.reading  # Our own writer keeps them.
            writing += (by_itself + self.keeping) / self.replicas
        else:
            step += reading / self.replicas
        return Rates(
            writing=writing,
            reading=self.reading,
            step=step,
            plain=self.plain,
            drafted=self.drafted,
            has_native=self.has_native,
            replicas=self.replicas,
            testers=self.testers,
        )


def _free_disk_bytes(config: Config) -> int:
    root = config.cache.path.absolute()
    return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free


def evaluation_seconds(config: Config, rates: Rates) -> dict[str, float]:
    """Forecast the selection, with the evaluations during training, and the test, in our own loop."""
    select = config.select
    settings = config.eval
    selection = select.evaluations * math.ceil(select.limit / rates.replicas) * (rates.drafted + rates.reading)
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
    tests = math.ceil((settings.limit or 0) / rates.testers) if config.run.test else 0
    return {"selection": selection, "test": tests * test_prompt}


def fit_evaluation(config: Config, rates: Rates, engine: EngineSeconds) -> Config:
    """Shrink the sizes that the user has not set, until evaluation takes at most its share of `run.minutes`."""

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


def probe_share(config: Config, steps: float) -> float:
    """Return the share of a run's prompts and steps that the outlook trains on again, or 0 if it trains nothing."""
    share = min(_MOST_PROBED, max(_LEAST_PROBED, _PROBE_STEPS / max(steps, 1)))
    # An extension's probe would start from a draft that has seen all the prompts.
    is_wanted = config.eval.outlook and config.run.test and not config.extends
    return share if is_wanted and share * steps >= _FEWEST_PROBE_STEPS else 0.0


def affordable_prompts(config: Config, rates: Rates, seconds: float, written: int) -> int:
    """Return how many replies, `written` ones included, can be written and trained on for `train.epochs` in time."""
    train = config.train
    count = 0.0
    for _ in range(3):  # The probe's share depends on the count.
        probed = probe_share(config, train.max_steps or train.epochs * count / train.batch_size)
        training = (1 + probed) * train.epochs * rates.step / train.batch_size
        count = written + (seconds - written * training) / (rates.writing + training)
    return max(1, round(min(count, (train.max_steps or math.inf) * train.batch_size)))


def unused_share(steps: int | None, batch_size: int, prompts: int) -> float:
    """Return the share of the replies that so many steps never reach, or 0 if it is too small to matter."""
    share = 1 - steps * batch_size / prompts if steps else 0.0
    return share if share > 0.2 else 0.0


def forecast_run(
    config: Config, costs: JobCosts, prompts: int, *, engine: EngineSeconds, room_bytes: int
) -> dict[str, Any]:
    """Return plan.json's `recipe`, `stages`, `fits` and `run`, for so many prompts and an empty cache.

    The limits of `select` and `eval` must be the real numbers of their prompts. One device has `room_bytes`.
    """
    train = config.train
    count = prompts * config.replies_per_prompt
    rates = costs.rates(config, count)
    minutes = train.minutes
    if budget := config.run.minutes:
        config = fit_evaluation(config, rates, engine)
        learning = 60 * budget - sum(evaluation_seconds(config, rates).values()) - engine(config)
        # The features of so few may fit the cache, although those of all prompts would not.
        rates = costs.rates(config, min(count, affordable_prompts(config, rates, learning, written=0)))
        count = min(count, affordable_prompts(config, rates, learning, written=0))
        minutes = max(rates.step, learning - count * rates.writing) / 60
    steps = train.max_steps or math.ceil(train.epochs * count / train.batch_size)
    if minutes:
        steps = min(train.max_steps or sys.maxsize, math.ceil(60 * minutes / rates.step))
    probed = probe_share(config, steps)
    if config.run.minutes:
        steps = math.ceil(steps / (1 + probed))
    # Servers start for a first check, for the replies, and for training.
    seconds = {"replies": count * rates.writing + 2 * costs.start, "training": costs.start}
    seconds["training"] += (1 + probed) * steps * rates.step
    seconds |= evaluation_seconds(config, rates)
    if config.serve.launch:
        seconds["engine"] = engine(config)
    memory = {stage: costs.memory_bytes.get(stage, costs.memory_bytes["test"]) for stage in seconds}
    run = {
        "prompts": min(prompts, count),
        "replies": count,
        "steps": steps,
        "unused_share": unused_share(steps, train.batch_size, count),
        "seconds": seconds,
        "disk_bytes": {
            "features": costs.cache_bytes(config, count),
            "replies": count * len(costs.document.reply) * 4,
            # While a checkpoint and a snapshot are saved anew, the old ones still exist.
            "run": (config.select.finalists + 2) * costs.step.draft_bytes + 2 * costs.step.snapshot_bytes,
        },
        "free_disk_bytes": _free_disk_bytes(config),
        "memory_bytes": max(memory.values()),
        "room_bytes": room_bytes,
    }
    return {
        "recipe": {key: derived.value for key, derived in config.derived.items()},
        "reasons": {key: derived.reason for key, derived in config.derived.items()},
        "stages": {stage: {"memory_gb": memory[stage] / 1e9, "hours": seconds[stage] / 3600} for stage in seconds},
        "fits": max(memory.values()) <= room_bytes,
        "run": run,
    }
