"""Sizes a job's replies, training and evaluation, so that it ends after `run.minutes`.

The evaluation gets a share by forecast. The rest is divided so that training passes over the replies `train.epochs`
times. Each stage is sized again from the clock when it begins, so that it makes up for errors in those before it.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from conf.schema import Config, SelectConfig, TrainConfig
from distill import log, read_json, tally, write_json
from distill.data import Conversation
from distill.drafters import Corpus
from distill.run import ranks
from train.forecast import Rates, affordable_prompts, evaluation_seconds, fit_evaluation

FILE = "budget.json"
FORMAT_VERSION = 1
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
    """Keeps the clock and the sizes of a run with `run.minutes`. Every rank must make the same calls."""

    sizes: Sizes

    def __init__(self, config: Config, folder: Path) -> None:
        self.config = config
        self.path = folder / FILE
        self.seconds = 60 * (config.run.minutes or 0)
        self._began = time.monotonic()
        self.is_sized = False

    def load(self, begun_minutes: float | None = None) -> None:
        """Take up the stored sizes. If the budget has changed since, training gets the difference."""
        record = ranks.on_main(lambda: read_json(self.path, FORMAT_VERSION) if self.path.exists() else {})
        if stored := record.get("sizes"):
            self.sizes = sizes = Sizes(**stored | {"select": SelectConfig(**stored["select"])})
            self.is_sized = True
            self._began -= sizes.spent
            before = 60 * (sizes.minutes or begun_minutes or 0) or self.seconds
            self.seconds = self.seconds or before
            if sizes.training_minutes is not None and self.seconds != before:
                seconds = 60 * sizes.training_minutes + self.seconds - before
                sizes.training_minutes = max(seconds, _LEAST_TRAINING * self.seconds) / 60

    def save(self) -> None:
        if self.is_sized and ranks.is_main():
            self.sizes.spent = time.monotonic() - self._began
            self.sizes.minutes = self.seconds / 60
            write_json(self.path, {"format_version": FORMAT_VERSION, "sizes": asdict(self.sizes)})

    def left(self) -> float:
        return ranks.on_main(lambda: self.seconds - (time.monotonic() - self._began))

    def _for_learning(self) -> float:
        return self.left() - self.sizes.selection_seconds - self.sizes.test_seconds

    def size_evaluation(self, rates: Rates, held_out: tuple[int, int], engine: Callable[[Config], float]) -> None:
        """Size the evaluation, of at most the `held_out` selection and test prompts. `engine` forecasts its seconds.

        Until training begins, each job sizes it anew, since one such as `train.prepare` knows nothing of the engine.
        """
        if not self.is_sized or self.sizes.training_minutes is None:
            select = replace(self.config.select, limit=held_out[0])
            test = replace(self.config.eval, limit=held_out[1])
            config = fit_evaluation(replace(self.config, select=select, eval=test), rates, engine)
            seconds = evaluation_seconds(config, rates)
            others = seconds["selection"] + engine(config)
            prompts = self.sizes.prompts if self.is_sized else 0
            self.sizes = Sizes(config.select, config.eval.limit or 0, seconds["test"], others, prompts)
            self.is_sized = True

    def corpus(
        self,
        build: Callable[[Sequence[Conversation]], tuple[Corpus, int]],
        prompts: Sequence[Conversation],
        rates: Rates,
    ) -> Corpus:
        """Build a corpus of as many prompts as the time allows. `build` also returns how many replies it wrote.

        It begins with half of the forecast number, and adds more at the speed that it has measured.
        """
        config = self.config
        sizes = self.sizes
        first = affordable_prompts(config, rates, self._for_learning(), 0) // 2
        first = min(first, _FIRST_FETCHED) if config.replies.source == "server" else first
        sizes.prompts = min(len(prompts), sizes.prompts or max(first, config.train.batch_size))
        while True:
            self.save()
            before = self.left()
            corpus, replies = build(prompts[: sizes.prompts])
            written = ranks.gather(replies)[0]
            total = tally(corpus.documents).turns
            if written > total / 8:  # A few stragglers say little about the speed.
                rates = replace(rates, writing=(before - self.left()) / written)
            wanted = affordable_prompts(config, rates, self._for_learning(), total) * sizes.prompts / total
            if (wanted := min(round(wanted), len(prompts), 8 * sizes.prompts)) < 1.05 * sizes.prompts:
                return corpus
            sizes.prompts = wanted

    def training(self) -> TrainConfig:
        """Return the training's settings, with the time that is left for its steps."""
        sizes = self.sizes
        if sizes.training_minutes is None:
            seconds = self._for_learning()
            if seconds < _LEAST_TRAINING * self.seconds:
                log.warning(
                    "Warning: run.minutes is too short for this target and evaluation, so the job will run over."
                )
            sizes.training_minutes = max(seconds, _LEAST_TRAINING * self.seconds) / 60
            self.save()
            log.info("Budget: %d prompts, %.1f minutes of training.", sizes.prompts, sizes.training_minutes)
        return replace(self.config.train, minutes=sizes.training_minutes)

    def test_prompts(self) -> int:
        """Return how many test prompts fit in the time that is left, within half of the planned number either way."""
        sizes = self.sizes
        if self.config.serve.launch:
            return sizes.test
        share = min(1.5, max(0.5, self.left() / max(sizes.test_seconds, 1e-9)))
        return max(min(sizes.test, 4), round(share * sizes.test))
