"""Holds what the stages of a training job share: its inputs, its folder and its tracker."""

from collections.abc import Container, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from conf.runs import as_begun, choices_of, decoding_of, flatten, require_unchanged, run_folder, settings_of
from conf.schema import Config, SelectConfig, TrainConfig
from conf.sources import local_files
from distill import Document, Finding, digest, log, printable, read_json, redacted, require, write_json
from distill.data import Conversation, Data
from distill.data.survey import spread
from distill.drafters import Corpus
from distill.drafters.checkpoint import require_whole
from distill.files import as_private_as
from distill.findings import announce
from distill.run import locked, ranks, read_settings, require_same_weights, write_settings
from distill.run.leaks import Seen
from distill.runtime import Runtime
from eval.inputs import with_incumbent
from eval.report.display import print_report
from eval.report.record import FORMAT_VERSION
from eval.report.words import unused_replies
from eval.rivals import named_rivals
from eval.served.session import Session
from train.budget import Budget
from train.data.reply_server import ServerWriter
from train.forecast import Rates, job_rates, no_engine, unused_share
from train.inputs import TrainingInputs
from train.stored.best import restore_if_damaged
from train.stored.findings import keep_findings, stored_findings
from train.stored.prompts import keep_data, load_data
from train.tracking import ReplyProgress, Tracker

_PROMPTS = "the prompts' content"


class Job(TrainingInputs):
    """Holds the state of one run of the main job. Leaving its `with` block ends the W&B run and unlocks the folder."""

    data: Data

    def __init__(self, config: Config, folder: Path | None = None) -> None:
        self.folder = folder or run_folder(config)
        self._held = ExitStack()
        super().__init__(with_incumbent(as_begun(config, self.folder)))
        self.budget = Budget(self.config, self.folder)
        self._replies = ReplyProgress()
        self._settings = settings_of(self.config)  # Without what the logs decide, which the same command finds again.

    @cached_property
    def session(self) -> Session:
        return Session(self, self.folder)

    def open_folder(self, data: Data) -> None:
        """Create and lock the run's folder, write data.json, and check any draft that the run has selected."""
        self._held.enter_context(locked(self.folder, "distill"))
        self.follow_traffic(data.summary)
        vars(self).pop("prompts_key", None)  # A resumed job computes it with this sampling.
        self.record_data(data)
        announce(self.findings(data.summary))
        if not self.config.dry_run:
            ranks.on_main(lambda: restore_if_damaged(self.folder))
            self.budget.load(read_settings(self.folder).get("config", {}).get("run.minutes"))
            self._held.callback(self.budget.save)

    def read_prompts(self) -> Data:
        """Read and split the prompts, in the way that the run began with."""
        return self.read_data(Seen(self.earlier_drafts, self.renderer), by_opening=self._splits_by_opening)

    def stored_prompts(self) -> Data | None:
        """Return the run's held-out prompts, unless what they were read from has changed."""
        keys = [self.prompts_key]
        if self._splits_by_opening:  # Such a run hashed no drafts, and may have read files of every split.
            keys += [self.key_of(local_files(self.config, every_split), ()) for every_split in (False, True)]
        return load_data(self.folder, keys, self.renderer)

    @property
    def _splits_by_opening(self) -> bool:
        begun = read_settings(self.folder)
        return bool(begun) and "given" not in begun

    @property
    def shaped_for(self) -> str | None:
        """Return the engine that the run began with, since naming another must not change the draft in mid-run."""
        begun: dict[str, Any] = read_settings(self.folder).get("config", {})
        return begun.get("serve.engine") if begun else self.config.serve.engine

    @property
    def summary(self) -> dict[str, Any]:
        """Return the content of data.json."""
        return self.data.summary_with(self.findings(self.data.summary))

    def note(self, stage: str, findings: Iterable[Finding]) -> None:
        """Say what a stage has found, and keep it for the report."""
        findings = list(findings)
        announce(findings)
        ranks.on_main(lambda: keep_findings(self.folder, stage, findings))
        if hasattr(self, "tracker"):
            self.tracker.show_findings(self.known_findings())

    def known_findings(self) -> list[Finding]:
        """Return the findings of all stages before the test."""
        return [*self.findings(self.data.summary), *stored_findings(self.folder)]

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
        if not self.budget.is_sized or self.config.is_given("eval.limit"):
            return prompts
        count = min(len(prompts), self.budget.test_prompts())
        return [prompts[index * len(prompts) // count] for index in range(count)]

    def training_settings(self) -> TrainConfig:
        if self.config.run.minutes and not self.budget.is_sized:  # The run began with no budget.
            self._size_evaluation(self.data.splits.selection)
        return self.budget.training() if self.budget.is_sized else self.config.train

    def training_corpus(self) -> Corpus:
        """Build the corpus of all training prompts, or of as many as `run.minutes` has time for."""
        config = self.config
        splits = self.data.splits
        if not config.run.minutes:
            if unused := unused_share(config.train.max_steps, config.train.batch_size, len(splits.training)):
                log.warning("Warning: %s", unused_replies(unused))
            return self.corpus(splits.training, splits.held_out)

        def build(prompts: Sequence[Conversation]) -> tuple[Corpus, int]:
            before = self._replies.written
            self.data.summary["used"]["training"] = len(prompts)
            return self.corpus(prompts, splits.held_out), self._replies.written - before

        return self.budget.corpus(build, splits.training, self._size_evaluation(splits.training))

    def _size_evaluation(self, prompts: Sequence[Conversation]) -> Rates:
        log.info("Timing each stage, to fit the job into %g minutes.", self.config.run.minutes)
        rates = job_rates(self, prompts)
        engine = self.session.forecast if self.config.serve.launch else no_engine
        self.budget.size_evaluation(rates, (len(self.data.splits.selection), len(self.data.splits.test)), engine)
        return rates

    def on_reply(self, document: Document, is_last: bool) -> None:
        copies = 1 if self.config.replies.source == "server" else ranks.replicas()  # The others write as many.
        if (metrics := self._replies.add(document, copies, is_last)) and hasattr(self, "tracker"):
            self.tracker.show_progress(metrics | {"replies/prompts": self.data.summary["used"]["training"]})

    def record_data(self, data: Data) -> None:
        """Write data.json and log its counts. Refuse prompts other than those that the run began with."""
        self.data = data
        summary = data.summary
        self.expect(data)
        same = all(other == self.settings for other in ranks.gather(self.settings))
        require(same, "The ranks have different settings or prompts. Give every node the same command and files.")
        begun = read_settings(self.folder).get("settings", {}).get(_PROMPTS, data.key)
        require_unchanged(self.folder, {} if begun == data.key else {_PROMPTS: (begun, data.key)})
        ranks.on_main(lambda: write_json(self.folder / "data.json", self.summary))
        used = ", ".join(f"{count} {name}" for name, count in summary["used"].items())
        log.info("Run folder: %s", self.folder)
        log.info("Prompts: %d read, %d kept; using %s.", summary["read"], summary["kept"], used)
        for row in summary.get("sources", ()):
            log.info("  %s: %d for training, %d distinct.", printable(row["label"]), row["training"], row["distinct"])

    @property
    def settings(self) -> dict[str, Any]:
        return self._settings | {_PROMPTS: self.data.key}

    def load_target(self) -> None:
        """Load the target on every rank, refuse weights other than those that the run began with, and record both."""
        origin = self.config.drafter.origin(self.bench.target.pretrained)
        if origin and self.config.drafter.init:
            ranks.on_main(lambda: require_whole(origin))
        weights = digest([self.pretrained.fingerprint, origin and origin.fingerprint])
        require_same_weights(self.folder, weights)
        stops = sorted(self.pretrained.stop_tokens)
        begun = read_settings(self.folder).get("stop_tokens", stops)
        require_unchanged(self.folder, {} if begun == stops else {"the target's stop tokens": (begun, stops)})

        def record() -> None:
            if (stored := read_settings(self.folder)) != redacted(stored):  # It was written with a secret in it.
                write_settings(self.folder, **stored)
            if not stored:
                more = {"stop_tokens": stops} | choices_of(self.config)
                write_settings(self.folder, self.settings, weights, flatten(self.config), **more)
            if self.data.splits.training:  # Otherwise the prompts came from that file.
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
                write_json(self.folder / "data.json", self.summary)
        return corpus

    @property
    def trained_stop_tokens(self) -> list[int]:
        """Return the tokens at which the corpus's replies end. The first release left out the tokenizer's EOS."""
        return read_settings(self.folder).get("stop_tokens", sorted(self.pretrained.declared_stop_tokens))

    def start_tracking(self) -> None:
        self.tracker = self._held.enter_context(Tracker(self.config, self.folder))
        self.tracker.show_findings(self.known_findings())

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
        named_rivals(self.config.eval, self.pretrained)
        if self.config.serve.launch:
            self.session.require_servable(filter(None, [self.config.eval.incumbent]))
        self._held.enter_context(as_private_as(local_files(self.config)))
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)
