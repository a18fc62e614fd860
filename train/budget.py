"""Sizes a job's replies, training and evaluation, so that it ends after `run.minutes`.

The evaluation gets a share by forecast. The rest is divided so that training passes over the replies `train.epochs`
times. Each stage is sized again from the clock when it begins, so that it makes up for errors in those before it.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

from conf.schema import Config, SelectConfig, TrainConfig
from distill import log
from distill.data import Conversation, Data
from distill.run import RunFolder, ranks
from eval.judges import Judge
from train.forecast import Rates, affordable_prompts, evaluation_seconds, fit_evaluation, probe_share
from train.timing import job_rates

_FILE = "budget.json"
_FIRST_FETCHED = 256  # Replies from a server, whose speed no forecast knows.
_LEAST_TRAINING = 0.1  # Of the budget, even if the replies have used it up.


@dataclass
class Sizes:
    """Records what a budget has decided so far. It is stored, so that a resumed job keeps to it."""

    select: SelectConfig
    test: int  # Prompts.
    test_seconds: float
    selection_seconds: float  # With all that an engine takes.
    prompts: int = 0
    training_minutes: float | None = None
    spent: float = 0.0  # Seconds, by all jobs of the run.
    minutes: float | None = None  # The budget that these sizes are for.


class Budget:
    """Gives each stage its size: what `run.minutes` has time for, or else what the config says.

    Its `with` block takes up a run's stored sizes, and stores them again. Every rank must make the same calls.
    """

    def __init__(self, config: Config, run: RunFolder) -> None:
        self.config = config
        self.run = run
        self.seconds = 60 * (config.run.minutes or 0)
        self.sizes: Sizes | None = None
        self._began = time.monotonic()

    def __enter__(self) -> Self:
        """Take up the stored sizes. If the budget has changed since, training gets the difference."""
        if stored := ranks.on_main(lambda: self.run.read(_FILE)).get("sizes"):
            self.sizes = sizes = Sizes(**stored | {"select": SelectConfig(**stored["select"])})
            self._began -= sizes.spent
            begun = self.run.settings().get("config", {}).get("run.minutes")
            before = 60 * (sizes.minutes or begun or 0) or self.seconds
            self.seconds = self.seconds or before
            if sizes.training_minutes is not None and self.seconds != before:
                seconds = 60 * sizes.training_minutes + self.seconds - before
                sizes.training_minutes = max(seconds, _LEAST_TRAINING * self.seconds) / 60
        return self

    def __exit__(self, *error: object) -> None:
        self._save()

    def _save(self) -> None:
        if self.sizes and ranks.is_main():
            self.sizes.spent = time.monotonic() - self._began
            self.sizes.minutes = self.seconds / 60
            self.run.write(_FILE, {"sizes": asdict(self.sizes)})

    def left(self) -> float:
        """Return the seconds that are left, by rank 0's clock."""
        return ranks.on_main(lambda: self.seconds - (time.monotonic() - self._began))

    def _left_for_learning(self, sizes: Sizes) -> float:
        return self.left() - sizes.selection_seconds - sizes.test_seconds

    def size_evaluation(self, judge: Judge, data: Data, sample: Sequence[Conversation]) -> Rates:
        """Time each piece of the job on a `sample` of prompts, size the evaluation, and return the timings.

        Until training begins, each job sizes it anew, since one such as `prepare` knows nothing of the engine.
        """
        log.info("Timing each stage, to fit the job into %g minutes.", self.config.run.minutes)
        rates = job_rates(judge.inputs, sample)
        if self.sizes is None or self.sizes.training_minutes is None:
            select = replace(self.config.select, limit=len(data.splits.selection))
            test = replace(self.config.eval, limit=len(data.splits.test))
            config = fit_evaluation(replace(self.config, select=select, eval=test), rates, judge.extra_seconds)
            seconds = evaluation_seconds(config, rates)
            self.sizes = Sizes(
                select=config.select,
                test=config.eval.limit or 0,
                test_seconds=seconds["test"],
                selection_seconds=seconds["selection"] + judge.extra_seconds(config),
                prompts=self.sizes.prompts if self.sizes else 0,
            )
        return rates

    def first_prompts(self, rates: Rates, available: int) -> int:
        """Return how many training prompts to answer first, after `size_evaluation`: half of the forecast number."""
        assert self.sizes
        first = affordable_prompts(self.config, rates, self._left_for_learning(self.sizes), written=0) // 2
        if self.config.replies.source == "server":
            first = min(first, _FIRST_FETCHED)
        self.sizes.prompts = min(available, self.sizes.prompts or max(first, self.config.train.batch_size))
        self._save()
        return self.sizes.prompts

    def next_prompts(self, rates: Rates, replies: int, available: int) -> int | None:
        """Return how many prompts to answer in all, given the `replies` so far; None if hardly any more would fit."""
        assert self.sizes
        answered = self.sizes.prompts
        affordable = affordable_prompts(self.config, rates, self._left_for_learning(self.sizes), written=replies)
        wanted = min(round(affordable * answered / replies), available, 8 * answered)
        if wanted < 1.05 * answered:
            return None
        self.sizes.prompts = wanted
        self._save()
        return wanted

    def train_config(self) -> TrainConfig:
        """Return the training's settings, with the time that is left for its steps."""
        sizes = self.sizes
        if sizes is None:
            return self.config.train
        if sizes.training_minutes is None:
            train = self.config.train
            steps = train.max_steps or train.epochs * sizes.prompts / train.batch_size
            seconds = self._left_for_learning(sizes) / (1 + probe_share(self.config, steps))
            if seconds < _LEAST_TRAINING * self.seconds:
                log.warning(
                    "Warning: run.minutes is too short for this target and evaluation, so the job will run over."
                )
            sizes.training_minutes = max(seconds, _LEAST_TRAINING * self.seconds) / 60
            self._save()
            log.info("Budget: %d prompts, %.1f minutes of training.", sizes.prompts, sizes.training_minutes)
        return replace(self.config.train, minutes=sizes.training_minutes)

    @property
    def select(self) -> SelectConfig:
        return self.sizes.select if self.sizes else self.config.select

    def selection_prompts(self, data: Data) -> Sequence[Conversation]:
        return data.splits.selection[: self.select.limit]

    def test_prompts(self, data: Data) -> Sequence[Conversation]:
        """Return as many test prompts as there is time for, within half of the planned number, spread evenly."""
        prompts = data.splits.test
        if self.sizes is None or self.config.is_given("eval.limit"):
            return prompts
        count = self.sizes.test
        if not self.config.serve.launch:  # An engine's time hardly follows the number of prompts.
            share = min(1.5, max(0.5, self.left() / max(self.sizes.test_seconds, 1e-9)))
            count = max(min(count, 4), round(share * count))
        count = min(len(prompts), count)
        return [prompts[index * len(prompts) // count] for index in range(count)]
