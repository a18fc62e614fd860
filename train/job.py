"""Holds what the stages of a training job share: its inputs, its folder and its tracker."""

from collections.abc import Container, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from conf.runs import as_begun, decoding_of, flatten, public, require_unchanged, run_folder, settings_of
from conf.schema import Config, SelectConfig, TrainConfig
from distill import Document, digest, log, printable, read_json, require, write_json
from distill.data import Conversation, Data
from distill.data.survey import spread
from distill.drafters import Corpus
from distill.drafters.checkpoint import require_whole
from distill.job import locked, ranks, read_settings, require_same_weights, write_settings
from distill.runtime import Runtime
from eval.inputs import with_incumbent
from eval.report import FORMAT_VERSION
from eval.report.display import print_report
from eval.report.words import unused_replies
from eval.rivals import named_rivals
from eval.served.session import Session
from train.budget import Budget
from train.data.server import ServerWriter
from train.forecast import job_rates, no_engine, unused_share
from train.inputs import TrainingInputs
from train.state.best import restore_if_damaged
from train.state.snapshot import keep_data
from train.tracking import ReplyProgress, Tracker

_PROMPTS = "the prompts' content"


class Job(TrainingInputs):
    """Holds the state of one run of the main job. Leaving its `with` block ends the W&B run and unlocks the folder."""

    data: Data

    def __init__(self, config: Config, folder: Path | None = None) -> None:
        self.folder, self._held = folder or run_folder(config), ExitStack()
        super().__init__(with_incumbent(as_begun(config, self.folder)))
        self.budget, self._replies = Budget(self.config, self.folder), ReplyProgress()

    @cached_property
    def session(self) -> Session:
        return Session(self, self.folder)

    def open_folder(self, data: Data) -> None:
        """Create and lock the run's folder, write data.json, and check any draft that the run has selected."""
        self._held.enter_context(locked(self.folder))
        self.record_data(data)
        if not self.config.dry_run:
            ranks.on_main(lambda: restore_if_damaged(self.folder))
            self.budget.load()
            self._held.callback(self.budget.save)

    @property
    def select(self) -> SelectConfig:
        """Return the `select` settings, as `run.minutes` has sized them."""
        return self.budget.sizes.select if self.budget.is_sized else self.config.select

    @property
    def selection(self) -> Sequence[Conversation]:
        return self.data.splits.selection[: self.select.limit]

    def test_prompts(self) -> Sequence[Conversation]:
        """Return the test prompts, or as many as `run.minutes` has time for, spread evenly over them."""
        prompts = self.data.splits.test
        if not self.budget.is_sized or "eval.limit" in self.config.given:
            return prompts
        count = min(len(prompts), self.budget.test_prompts())
        return [prompts[index * len(prompts) // count] for index in range(count)]

    def training_settings(self) -> TrainConfig:
        return self.budget.training() if self.budget.is_sized else self.config.train

    def training_corpus(self) -> Corpus:
        """Build the corpus of all training prompts, or of as many as `run.minutes` has time for."""
        config, splits = self.config, self.data.splits
        if not config.run.minutes:
            if unused := unused_share(config.train.max_steps, config.train.batch_size, len(splits.training)):
                log.warning("Warning: %s", unused_replies(unused))
            return self.corpus(splits.training, splits.held_out)

        def build(prompts: Sequence[Conversation]) -> tuple[Corpus, int]:
            before, self.data.summary["used"]["training"] = self._replies.written, len(prompts)
            return self.corpus(prompts, splits.held_out), self._replies.written - before

        log.info("Timing each stage, to fit the job into %g minutes.", config.run.minutes)
        rates = job_rates(self, splits.training)
        engine = self.session.forecast if config.serve.launch else no_engine
        self.budget.size_evaluation(rates, (len(splits.selection), len(splits.test)), engine)
        return self.budget.corpus(build, splits.training, rates)

    def on_reply(self, document: Document, is_last: bool) -> None:
        copies = 1 if self.config.replies.source == "server" else ranks.replicas()  # The others write as many.
        if (metrics := self._replies.add(document, copies, is_last)) and hasattr(self, "tracker"):
            self.tracker.show_progress(metrics | {"replies/prompts": self.data.summary["used"]["training"]})

    def record_data(self, data: Data) -> None:
        """Write data.json and log its counts. Refuse prompts other than those that the run began with."""
        self.data, summary = data, data.summary
        self.expect(data)
        same = all(other == self.settings for other in ranks.gather(self.settings))
        require(same, "The ranks have different settings or prompts. Give every node the same command and files.")
        begun = read_settings(self.folder).get("settings", {}).get(_PROMPTS, data.key)
        require_unchanged(self.folder, {} if begun == data.key else {_PROMPTS: (begun, data.key)})
        ranks.on_main(lambda: write_json(self.folder / "data.json", summary))
        used = ", ".join(f"{count} {name}" for name, count in summary["used"].items())
        log.info("Run folder: %s", self.folder)
        log.info("Prompts: %d read, %d kept; using %s.", summary["read"], summary["kept"], used)
        for row in summary.get("sources", ()):
            log.info("  %s: %d for training, %d distinct.", printable(row["label"]), row["training"], row["distinct"])

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.config) | {_PROMPTS: self.data.key}

    def load_target(self) -> None:
        """Load the target on every rank, refuse weights other than those that the run began with, and record both."""
        origin = self.config.drafter.origin(self.bench.target.source)
        if origin and self.config.drafter.init:
            ranks.on_main(lambda: require_whole(origin))
        weights = digest([self.source.fingerprint, origin and origin.fingerprint])
        require_same_weights(self.folder, weights)
        stops = sorted(self.source.stop_tokens)
        begun = read_settings(self.folder).get("stop_tokens", stops)
        require_unchanged(self.folder, {} if begun == stops else {"the target's stop tokens": (begun, stops)})

        def record() -> None:
            if not read_settings(self.folder):
                more = {"stop_tokens": stops, "overrides": public(self.config.overrides)}
                write_settings(self.folder, self.settings, weights, flatten(self.config), **more)
            keep_data(self.folder, self.data, self.prompts_key)

        ranks.on_main(record)

    def corpus(self, conversations: Sequence[Conversation], held_out: Container[int] = ()) -> Corpus:
        """Build the corpus, and add to data.json its replies' lengths and a server's faults, even if they stop it."""
        summary = self.data.summary
        self._replies.begin()
        try:
            corpus = super().corpus(conversations, held_out)
            summary.setdefault("lengths", {})["corpus_replies"] = spread(
                [len(s) + 1 for d in corpus.documents for s in d.spans]
            )
        finally:
            if isinstance(writer := vars(self).get("writer"), ServerWriter):
                summary["server"] = writer.faults()
            if ranks.is_main():
                write_json(self.folder / "data.json", summary)
        return corpus

    @property
    def trained_stop_tokens(self) -> list[int]:
        """Return the tokens at which the corpus's replies end. The first release left out the tokenizer's EOS."""
        return read_settings(self.folder).get("stop_tokens", sorted(self.source.declared_stop_tokens))

    def start_tracking(self) -> None:
        self.tracker = self._held.enter_context(Tracker(self.config, self.folder))

    @cached_property
    def timed_on(self) -> dict[str, Any]:
        """Describe the conditions that timings hold for. On a GPU, omit the thread count, which launchers vary."""
        runtime = Runtime.choose(**vars(self.config.runtime))
        threads = {"threads": None} if runtime.device.type == "cuda" else {}
        return runtime.describe() | decoding_of(self.config) | threads

    def stored(self, name: str) -> dict[str, Any]:
        """Read a result file of the run. Return {} if that file is missing, or if best/, which it describes, is."""
        path = self.folder / name
        return read_json(path, FORMAT_VERSION) if path.exists() and (self.folder / "best").is_dir() else {}

    def show(self, result: dict[str, Any]) -> None:
        """Print the report, or say where the draft is if it was not tested."""
        if "verdict" not in result:
            log.info("The draft is in %s. Repeat the command without run.test=false to test it.", self.folder / "best")
        elif ranks.is_main():
            print_report(result, self.folder)

    def __enter__(self) -> Self:
        self.check()
        named_rivals(self.config.eval, self.source)
        if self.config.serve.launch:
            self.session.require_servable(filter(None, [self.config.eval.incumbent]))
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)
