"""Holds what the stages of a training job share: its inputs, its folder and its tracker."""

from collections.abc import Container, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from conf.runs import as_begun, decoding_of, flatten, require_unchanged, run_folder, settings_of
from conf.schema import Config
from distill import digest, log, printable, read_json, require, write_json
from distill.data import Conversation, Data
from distill.data.findings import spread
from distill.drafters import Corpus
from distill.drafters.checkpoint import require_whole
from distill.job import locked, ranks, read_settings, require_same_weights, write_settings
from eval.report import FORMAT_VERSION
from eval.report.display import print_report
from train.data.server import ServerWriter
from train.inputs import TrainingInputs
from train.state.best import restore_if_damaged
from train.state.snapshot import keep_data
from train.tracking import Tracker

_PROMPTS = "the prompts' content"


class Job(TrainingInputs):
    """Holds the state of one run of the main job. Leaving its `with` block ends the W&B run and unlocks the folder."""

    data: Data

    def __init__(self, config: Config, folder: Path | None = None) -> None:
        self.folder, self._held = folder or run_folder(config), ExitStack()
        super().__init__(as_begun(config, self.folder))

    def open_folder(self, data: Data) -> None:
        """Create and lock the run's folder, write data.json, and check any draft that the run has selected."""
        self._held.enter_context(locked(self.folder))
        self.record_data(data)
        if not self.config.dry_run:
            ranks.on_main(lambda: restore_if_damaged(self.folder))

    def record_data(self, data: Data) -> None:
        """Write data.json and log its counts. Refuse prompts other than those that the run began with."""
        self.data, summary = data, data.summary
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
                write_settings(self.folder, self.settings, weights, flatten(self.config), stop_tokens=stops)
            keep_data(self.folder, self.data, self.prompts_key)

        ranks.on_main(record)

    def corpus(self, conversations: Sequence[Conversation], held_out: Container[int] = ()) -> Corpus:
        """Build the corpus, and add to data.json its replies' lengths and a server's faults, even if they stop it."""
        summary = self.data.summary
        try:
            corpus = super().corpus(conversations, held_out)
            summary.setdefault("lengths", {})["corpus_replies"] = spread([len(d.reply) for d in corpus.documents])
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
        threads = {"threads": None} if self.target.runtime.device.type == "cuda" else {}
        return self.target.runtime.describe() | decoding_of(self.config) | threads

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
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)
