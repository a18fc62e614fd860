"""Defines the stages from prompts to finalists. `distill.run.stage` says when and where each method runs."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distill import Document, Finding, UserError, atomic, log, require, tally
from distill.checksums import add_checksums
from distill.data import Data
from distill.drafters import Corpus, Drafter, coverage, load_draft
from distill.drafters.loading import locate
from distill.files import keep_private
from distill.run import Stage, ranks
from distill.run.leaks import HASHES_FILE, Hashes, hashes_of, trained_on, write_hashes
from distill.runtime import needing_memory
from eval.conditions import write_origin
from eval.stats import accept_length
from eval.stored import write_template
from eval.verdict import SIBLING
from train.data.check import TOLERATED_SHARE, check_replies
from train.data.replies import ReplyCache
from train.data.served import ServedTarget
from train.forecast import log_round_costs
from train.job import Job
from train.loop import Evaluation, train
from train.predict import Replay, pooled
from train.step import Trainer
from train.stored.corpus import KeptDocuments, keep_corpus, mapped, stored_corpus
from train.stored.prompts import keep_data
from train.stored.resume import could_continue, newest_state, saved_states

_LEAST_COVERAGE = 0.9
FREE_MEMORY = (
    "Raise target.shards, or set distributed.fsdp=true or runtime.cuda_graphs=false. The run resumes with any of these."
)


class Finalists(NamedTuple):
    steps: int  # The steps that training took.
    checkpoints: dict[str, Path]  # By name.


@dataclass
class JobStage(Stage):
    job: Job


class Prompts(JobStage):
    """Reads and splits the prompts. A restart gets the selection and test prompts from prompts.json."""

    def load(self) -> Data | None:
        return self.job.stored_prompts()

    def compute(self, given: None) -> Data:
        return self.job.read_prompts()


class Replies(JobStage):
    """Gets a reply to each training prompt. The result is the corpus, which is stored in corpus.safetensors."""

    def load(self) -> Path | None:
        return stored_corpus(self.job.folder)

    def restore(self, stored: Path) -> Corpus:
        documents = KeptDocuments(stored)
        return self.job.corpus_builder().from_documents(documents, documents.key)

    def compute(self, given: None) -> Corpus:
        job = self.job
        config = self.job.config
        if not job.data.splits.training:  # prompts.json lacks them, and a hub data set may have changed meanwhile.
            job.record_data(job.read_prompts())
        splits = job.data.splits
        if job.target.has_layers and not ranks.on_main(lambda: saved_states(job.folder)):
            forecast = config.drafter, job.bench, splits.training, config.eval.depths, config.plan.accept_lengths
            ranks.on_first_replica(lambda: log_round_costs(*forecast))
        corpus = job.training_corpus()
        same = len(set(ranks.gather(corpus.key))) == 1
        require(same, "The ranks read different replies. Check that cache.dir is shared.")
        if config.replies.source != "target":
            self._check(corpus)
        return corpus

    def _check(self, corpus: Corpus) -> None:
        """Note how the replies differ from the target's own, and stop if they are nonsense."""
        job = self.job
        source = self.job.config.replies.source
        checked = ranks.on_first_replica(lambda: check_replies(job.target, corpus, job.config.sampling, source))
        if checked.nonsense > (TOLERATED_SHARE if source == "server" else job.config.data.max_bad_share):
            if source == "server":  # A mended server must be asked again.
                ReplyCache(Path(job.config.cache.dir).expanduser(), job.writer).store.set_aside()
            raise UserError(checked.findings[0].text)
        findings = checked.findings
        if missing := sum(job.data.summary.get("server", {}).get("left_out", {}).values()):
            text = f"The server gave no usable reply to {missing} training prompts; data.json says why."
            findings.append(Finding("missing_replies", text))
        job.note("replies", findings)

    def save(self, result: Corpus) -> None:
        if could_continue(self.job.folder, result.key):  # If not, the saved states' own replies may yet turn up.
            keep_corpus(self.job.folder, result)
        keep_data(self.job.folder, self.job.data, self.job.prompts_key)  # Its summary has grown.


class Training(JobStage):
    """Distils the draft, and returns the checkpoints of the highest accept length. The loop saves its own states."""

    def load(self) -> Finalists | None:
        selection = self.job.stored("selection.json")
        return Finalists(selection["steps"], {selection["checkpoint"]: self.job.folder / "best"}) if selection else None

    def compute(self, given: Corpus) -> Finalists:
        job = self.job
        given = mapped(self.job.folder, given)
        trainer = job.trainer(given, job.training_settings(), resumes=bool(newest_state(job.folder)))
        if (size := (job.config.train if trainer.feed.splits else trainer.config).batch_size) < ranks.replicas():
            log.warning("train.batch_size is for all ranks together, so with %d documents a step some idle.", size)
        if not ranks.on_main(lambda: saved_states(job.folder)):
            job.note("training", ranks.on_main(lambda: list(_draft_findings(trainer, given))))
        longest = tally(given.documents).longest
        if isinstance(job.target, ServedTarget):
            job.target.servers.require_room(longest)
            job.note("features", (Finding("layers_unknown", text) for text in job.target.warnings))
        evaluate = functools.partial(self._evaluate, trainer, longest, functools.cache(lambda: self._hashes(given)))
        checkpoints = train(trainer, evaluate, job.select, job.tracker, job.folder)
        return Finalists(trainer.steps, checkpoints)

    def _hashes(self, corpus: Corpus) -> Hashes:
        """Hash the prompts that the draft has been trained on, in this run or before it."""
        renderer = self.job.renderer
        init = self.job.config.drafter.init
        own = hashes_of((turn.prompt for document in corpus.documents for turn in document.turns()), renderer)
        earlier = trained_on(self.job.resolved(init), renderer) if init else None
        return own if earlier is None else np.concatenate([own, earlier])

    @needing_memory("in an evaluation", FREE_MEMORY)
    def _evaluate(
        self, trainer: Trainer, longest_document: int, trained_prompts: Callable[[], Hashes], path: Path
    ) -> Evaluation:
        """Save a checkpoint and decode with the saved files, so that a fault in saving shows during training."""
        # Both are off: cut chains trade accept length for time, and the prediction verifies token by token.
        bench = replace(self.job.bench, min_confidence=0.0, block_verification=False)
        prompts = ranks.share(self.job.selection)
        depth = max(self.job.config.eval.depths)

        def save(drafter: Drafter) -> None:
            with atomic(path, is_model=True) as scratch:
                scratch.mkdir()
                drafter.save(scratch)
                add_checksums(scratch)
                write_hashes(scratch, trained_prompts())
                write_template(scratch, self.job.config, self.job.renderer)
                if not (scratch / "tokenizer_config.json").exists():
                    bench.target.pretrained.copy_tokenizer(scratch)
                sibling = {SIBLING: name} if (name := self.job.config.drafter.sibling) else {}
                write_origin(scratch, bench, longest_document, stop_tokens=self.job.trained_stop_tokens, **sibling)
            keep_private(path / HASHES_FILE)

        with trainer.parallel.gathered() as drafter:
            ranks.on_main(lambda: save(drafter))
            if not bench.target.has_layers:  # Nothing can be decoded, so the saved draft is replayed.
                family, pretrained = locate(str(path))
                written = ranks.on_main(lambda: self.job.replies_to([each.prompt for each in self.job.selection]))
                replies = Corpus(ranks.share(written), trainer.corpus.features)
                counts = Replay(bench.target, bench.sampling).counts(
                    family.load(pretrained, bench.target), replies, depth
                )
                return Evaluation(pooled(ranks.joined(counts)), None)
            runs = bench.count(bench.decoder(load_draft(str(path), bench.target), depth), prompts, "Decoding")
            documents = [Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in runs]
            replies = Corpus(documents, trainer.corpus.features)
            counts = Replay(bench.target, bench.sampling).counts(drafter, replies, depth)
        return Evaluation(accept_length(ranks.joined(runs)), pooled(ranks.joined(counts)))


def _draft_findings(trainer: Trainer, corpus: Corpus) -> Iterator[Finding]:
    """Log the draft's size, and say if its vocabulary holds too little of the replies."""
    millions = sum(p.numel() for p in trainer.drafter.parameters() if p.requires_grad) / 1e6
    covered = coverage(corpus.documents, trainer.drafter.vocabulary)
    log.info("Draft: %.1fM trainable parameters; it can propose %.1f%% of the reply tokens.", millions, 100 * covered)
    if covered < _LEAST_COVERAGE:
        fault = f"The draft's vocabulary holds only {covered:.0%} of the reply tokens, and each other one ends a round."
        yield Finding("low_coverage", f"{fault} Raise drafter.vocab_size.")
