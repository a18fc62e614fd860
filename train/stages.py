"""Defines the main job's five stages. `distill.job.stage` says when each method is called, and on which ranks."""

import functools
import gc
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distill import Document, atomic, digest, log, require, write_json
from distill.checksums import add_checksums
from distill.data import Data
from distill.drafters import Corpus, Drafter, coverage, load_draft, saved_traits
from distill.job import Stage, ranks, read_settings
from distill.runtime import needing_memory
from eval.report import FORMAT_VERSION, write_report
from eval.report.card import write_card
from eval.report.leaks import Hashes, hashes_of, trained_on, write_hashes
from eval.report.provenance import has_same_stops, record_selection, run_report, write_origin
from eval.run import report_on_drafts
from eval.select import Comparison
from eval.stats import accept_length
from eval.verdict import with_verdict
from train.calibrate import calibrate
from train.forecast import log_round_costs
from train.job import Job
from train.loop import Evaluation, train
from train.predict import Replay, pooled
from train.state.resume import could_continue, keep_checkpoints, saved_states
from train.state.snapshot import KeptDocuments, keep_corpus, keep_data, load_data, stored_corpus
from train.step import Trainer

_FREE_MEMORY = (
    "Raise target.shards, or set distributed.fsdp=true or runtime.cuda_graphs=false. The run resumes with any of these."
)


class Finalists(NamedTuple):
    steps: int  # The steps that training took.
    checkpoints: dict[str, Path]  # By name.


@dataclass
class _JobStage(Stage):
    job: Job


class Prompts(_JobStage):
    """Reads and splits the prompts. A restart gets the selection and test prompts from prompts.json."""

    def load(self) -> Data | None:
        return load_data(self.job.folder, self.job.prompts_key)

    def compute(self, given: None) -> Data:
        return self.job.read_data()


class Replies(_JobStage):
    """Gets a reply to each training prompt. The result is the corpus, which is stored in corpus.safetensors."""

    def load(self) -> Path | None:
        return stored_corpus(self.job.folder)

    def restore(self, stored: Path) -> Corpus:
        documents = KeptDocuments(stored)
        return self.job.corpus_builder().from_documents(documents, documents.key)

    def compute(self, given: None) -> Corpus:
        job, config = self.job, self.job.config
        if not job.data.splits.training:  # prompts.json lacks them, and a hub data set may have changed meanwhile.
            job.record_data(job.read_data())
        splits = job.data.splits
        if not ranks.on_main(lambda: saved_states(job.folder)):
            forecast = config.drafter, job.bench, splits.training, config.eval.depths, config.plan.accept_lengths
            ranks.on_first_replica(lambda: log_round_costs(*forecast))
        corpus = job.corpus(splits.training, splits.held_out)
        same = len(set(ranks.gather(corpus.key))) == 1
        require(same, "The ranks read different replies. Check that cache.dir is shared.")
        return corpus

    def save(self, result: Corpus) -> None:
        if could_continue(self.job.folder, result.key):  # If not, the saved states' own replies may yet turn up.
            keep_corpus(self.job.folder, result)
        keep_data(self.job.folder, self.job.data, self.job.prompts_key)  # Its summary has grown.


class Training(_JobStage):
    """Distils the draft, and returns the checkpoints of the highest accept length. The loop saves its own states."""

    def load(self) -> Finalists | None:
        selection = self.job.stored("selection.json")
        return Finalists(selection["steps"], {selection["checkpoint"]: self.job.folder / "best"}) if selection else None

    def compute(self, given: Corpus) -> Finalists:
        job, trainer = self.job, self.job.trainer(given)
        if (size := trainer.config.batch_size) < ranks.replicas():
            log.warning("train.batch_size counts the documents of all ranks, so at %d some idle.", size)
        if ranks.is_main() and not saved_states(job.folder):
            millions = sum(p.numel() for p in trainer.drafter.parameters() if p.requires_grad) / 1e6
            covered = 100 * coverage(given.documents, trainer.drafter.vocabulary)
            log.info("Draft: %.1fM trainable parameters; it can propose %.1f%% of the reply tokens.", millions, covered)
        longest = max(len(document.tokens) for document in given.documents)
        evaluate = functools.partial(self._evaluate, trainer, longest, functools.cache(lambda: self._hashes(given)))
        checkpoints = train(trainer, evaluate, job.config.select, job.tracker, job.folder)
        return Finalists(trainer.steps, checkpoints)

    def _hashes(self, corpus: Corpus) -> Hashes:
        """Hash the prompts that the draft has been trained on, in this run or before it."""
        renderer, init = self.job.renderer, self.job.config.drafter.init
        own = hashes_of((document.prompt for document in corpus.documents), renderer)
        return np.concatenate([own, trained_on(init, renderer)]) if init else own

    @needing_memory("in an evaluation", _FREE_MEMORY)
    def _evaluate(
        self, trainer: Trainer, longest_document: int, trained_prompts: Callable[[], Hashes], path: Path
    ) -> Evaluation:
        """Save a checkpoint and decode with the saved files, so that a fault in saving shows during training."""
        # Both are off: cut chains trade accept length for time, and the prediction verifies token by token.
        bench = replace(self.job.bench, min_confidence=0.0, block_verification=False)
        prompts, depth = ranks.share(self.job.data.splits.selection), max(self.job.config.eval.depths)

        def save(drafter: Drafter) -> None:
            with atomic(path) as scratch:
                scratch.mkdir()
                drafter.save(scratch)
                add_checksums(scratch)
                write_hashes(scratch, trained_prompts())
                if not (scratch / "tokenizer_config.json").exists():
                    bench.target.source.copy_tokenizer(scratch)
                write_origin(scratch, bench, longest_document, stop_tokens=self.job.trained_stop_tokens)

        with trainer.parallel.gathered() as drafter:
            ranks.on_main(lambda: save(drafter))
            runs = bench.count(bench.decoder(load_draft(str(path), bench.target), depth), prompts, "Decoding")
            documents = [Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in runs]
            replies = Corpus(documents, trainer.corpus.features)
            counts = Replay(bench.target, bench.sampling).counts(drafter, replies, depth)
        return Evaluation(accept_length(ranks.joined(runs)), pooled(ranks.joined(counts)))


class Selection(_JobStage):
    """Times the finalists in each shape on the selection prompts, calibrates the winner, and copies it to best/."""

    on_one_replica = True

    def load(self) -> dict[str, Any] | None:
        """Return selection.json, unless the hardware or the way of decoding has changed since."""
        job, selection = self.job, self.job.stored("selection.json")
        cut = selection.get("min_confidence", read_settings(job.folder)["config"]["eval.min_confidence"])
        return selection if (selection.get("runtime"), cut) == (job.timed_on, job.bench.min_confidence) else None

    @needing_memory("while timing the finalists", _FREE_MEMORY)
    def compute(self, given: Finalists) -> dict[str, Any]:
        gc.collect()  # Frees the optimisers' memory before the timing.
        job, config, self._finalists = self.job, self.job.config, given.checkpoints
        depths, nodes = config.eval.depths, [0, *config.eval.tree_nodes]
        (checkpoint, depth, size), table = (next(iter(self._finalists)), depths[0], 0), []
        if max(map(len, (self._finalists, depths, nodes))) > 1:
            drafts = {name: load_draft(str(path), job.target) for name, path in self._finalists.items()}
            prompts = job.data.splits.selection[: config.select.timed_limit]
            comparison = Comparison.run(job.bench, drafts, depths, prompts, "Selecting", nodes)
            (checkpoint, depth, size), table = comparison.winner, comparison.table()
        shape = {"depth": depth, "nodes": size, "min_confidence": job.bench.min_confidence}
        chosen = {"steps": given.steps, "checkpoint": checkpoint, **shape, "table": table, "runtime": job.timed_on}
        held_out = [conversation.prompt for conversation in job.data.splits.selection]
        weights = calibrate(job.bench, str(self._finalists[checkpoint]), held_out, max(depths))
        return {"format_version": FORMAT_VERSION} | chosen | {"lookup_weights": weights}

    def save(self, result: dict[str, Any]) -> None:
        folder, winner = self.job.folder, self._finalists[result["checkpoint"]]
        if is_new := winner != folder / "best":
            with atomic(folder / "best") as scratch:
                shutil.copytree(winner, scratch)
        record_selection(folder / "best", result)
        write_json(folder / "selection.json", result)
        if is_new:
            keep_checkpoints(folder, self._finalists)


class Test(_JobStage):
    """Measures best/ on the test prompts, and writes the report and the model card."""

    on_one_replica = True

    @property
    def key(self) -> str:
        job, settings = self.job, self.job.config.eval
        paired = ["with lookup"] * settings.with_lookup
        return digest([list(map(ascii, job.data.splits.test)), job.timed_on, settings.lookup, *paired])

    def load(self) -> dict[str, Any] | None:
        """Return a finished run's report, written again with the verdict for the present `eval.min_speedup`."""
        report, settings = self.job.stored("report.json"), self.job.config.eval
        if (report.get("tested_on"), report.get("min_confidence")) != (self.key, settings.min_confidence):
            return None
        if not (run_report(str(self.job.folder / "best"))[1] and has_same_stops(report, self.job.source)):
            log.warning("Warning: the draft or the stop tokens have changed since the report, so it is measured again.")
            return None
        log.info("This run is finished.")
        write_report(self.job.folder, report := with_verdict(report, settings.min_speedup))
        self._write_card(report)
        return report

    def begin(self) -> None:
        self.job.start_tracking()  # Here, so that repeating a finished run does not open it again in W&B.

    def compute(self, given: dict[str, Any]) -> dict[str, Any]:
        job = self.job
        if not job.config.run.test:
            return given  # With run.test=false, the selection is handed on in place of a report.
        self._steps, extra = given["steps"], {"selection": given["table"], "checkpoint": given["checkpoint"]}
        winner = [str(job.folder / "best")], [given["depth"]], [given.get("nodes", 0)], job.data.splits.test
        return report_on_drafts(job.config.eval, job.bench, *winner, job.folder, **extra, tested_on=self.key)

    def save(self, result: dict[str, Any]) -> None:
        if self.job.config.run.test:
            self._write_card(result)
            self.job.tracker.conclude(self._steps, result)

    def _write_card(self, report: dict[str, Any]) -> None:
        best, target = self.job.folder.absolute() / "best", self.job.source
        write_card(best, saved_traits(str(best), target), target, report, report["depth"], str(best))
