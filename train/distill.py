"""`python -m train.distill`: prompts, replies, distillation, selection, test and report. Repeating it resumes."""

import functools
import gc
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf import ranks
from conf.entry import run_command
from conf.runs import decoding_of, open_run, record_settings, require_same_weights
from conf.schema import Config
from distill.batch import Document
from distill.drafters.base import Corpus, Drafter
from distill.drafters.loading import load_draft
from distill.drafters.saved import saved_traits
from distill.errors import require
from distill.files import atomic, digest, read_json, write_json
from distill.pretrained import Pretrained
from distill.runtime.device import needing_memory
from distill.vocab import coverage
from eval.inputs import Data, load_bench, read_data
from eval.measure import Bench, Prompts
from eval.plan import preflight
from eval.predict import Replay, pooled
from eval.report import FORMAT_VERSION, write_report
from eval.report.provenance import write_origin
from eval.report.terminal import print_report
from eval.run import report_on
from eval.select import Race
from eval.stats import accept_length
from eval.verdict import exit_code, judged
from train.corpus import build_corpus, restored_corpus
from train.formats.card import write_card
from train.loop import Evaluation, train
from train.prepare import check_target, record_data
from train.resume import could_continue, keep_checkpoints, saved_states
from train.snapshot import inputs_key, keep_corpus, keep_data, kept_data, kept_documents
from train.step import Trainer, build_trainer
from train.tracker import Tracker

log = logging.getLogger(__name__)

_FREE_MEMORY = (
    "Raise target.shards, or set distributed.fsdp=true or runtime.cuda_graphs=false. The run resumes with any of these."
)


def distill(config: Config) -> int:
    source = check_target(config)
    inputs = ranks.on_main(lambda: inputs_key(config, source))
    data = ranks.on_main(lambda: kept_data(config, inputs)) or read_data(config, source)
    with open_run(config) as folder:
        settings = record_data(config, data, folder)
        if config.dry_run:
            return 0
        bench = load_bench(config, source)
        origin = config.drafter.origin(source)
        weights = digest([source.fingerprint, origin and origin.fingerprint])
        require_same_weights(folder, weights)
        ranks.on_main(lambda: record_settings(folder, settings, weights, config))
        ranks.on_main(lambda: keep_data(folder, data, inputs))

        timed_on = ranks.on_main(lambda: _timed_on(config, bench))
        tested_on = digest([list(map(ascii, data.splits.test)), timed_on, config.eval.lookup])
        report = ranks.on_main(lambda: _stored(folder, "report.json"))
        if report.get("tested_on") == tested_on:
            log.info("This run is finished.")
            report = judged(report, config.eval.min_speedup)
            ranks.on_main(lambda: write_report(folder, report))
            ranks.on_main(lambda: _card(folder, source, report))
        else:
            with Tracker(config, folder) as tracker:
                selection = _selection(config, bench, data, tracker, folder, timed_on)
                if not config.run.test:
                    log.info(
                        "The draft is in %s. Repeat the command without run.test=false to test it.", folder / "best"
                    )
                    return 0
                extra = {"selection": selection["table"], "checkpoint": selection["checkpoint"], "tested_on": tested_on}
                winner = [str(folder / "best")], [selection["depth"]], [selection.get("nodes", 0)]
                report = report_on(config, bench, *winner, data.splits.test, folder, **extra)
                ranks.on_main(lambda: _card(folder, source, report))
                tracker.conclude(selection["steps"], report)
        ranks.on_main(lambda: print_report(report, folder))
        return exit_code(report)


def _timed_on(config: Config, bench: Bench) -> dict[str, Any]:
    """What a timing holds for. Launchers set the threads differently, which a GPU does not feel."""
    runtime = bench.target.runtime
    return runtime.describe() | decoding_of(config) | ({"threads": None} if runtime.device.type == "cuda" else {})


def _card(folder: Path, target: Pretrained, report: dict[str, Any]) -> None:
    best = folder.absolute() / "best"
    write_card(best, saved_traits(str(best), target), target, report, report["depth"], str(best))


def _stored(folder: Path, name: str) -> dict[str, Any]:
    """A result counts only beside the draft that it is about."""
    return read_json(folder / name, FORMAT_VERSION) if (folder / name).exists() and (folder / "best").is_dir() else {}


def _selection(
    config: Config, bench: Bench, data: Data, tracker: Tracker, folder: Path, timed_on: dict[str, Any]
) -> dict[str, Any]:
    """Train and select, unless that is done. The winner is in best/."""
    best, selection = folder / "best", ranks.on_main(lambda: _stored(folder, "selection.json"))
    if selection:
        finalists = {selection["checkpoint"]: best}
    else:
        steps, finalists = _train(config, bench, data, tracker, folder)
        selection = {"format_version": FORMAT_VERSION, "steps": steps}
        gc.collect()  # The optimisers' memory goes before the timing.
    if selection.get("runtime") != timed_on:  # The best depth belongs to the hardware and the decoding.
        prompts = data.splits.selection[: config.select.timed_limit]
        selection |= ranks.on_first_replica(lambda: _select(config, bench, finalists, prompts)) | {"runtime": timed_on}

    def record() -> None:
        trained = (winner := finalists[selection["checkpoint"]]) != best
        if trained:
            with atomic(best) as scratch:
                shutil.copytree(winner, scratch)
        write_json(folder / "selection.json", selection)
        if trained:
            keep_checkpoints(folder, finalists)

    ranks.on_main(record)
    return selection


def _train(config: Config, bench: Bench, data: Data, tracker: Tracker, folder: Path) -> tuple[int, dict[str, Path]]:
    corpus = _corpus(config, bench, data, folder)
    trainer = build_trainer(config, bench.target, corpus)
    if config.train.batch_size < ranks.replicas():
        log.warning("train.batch_size counts the documents of all ranks, so at %d some idle.", config.train.batch_size)
    if ranks.is_main() and not saved_states(folder):
        trainable = sum(parameter.numel() for parameter in trainer.drafter.parameters() if parameter.requires_grad)
        covered = 100 * coverage(corpus.documents, trainer.drafter.vocabulary)
        log.info(
            "Draft: %.1fM trainable parameters; it can propose %.1f%% of the reply tokens.", trainable / 1e6, covered
        )
    longest = max(len(document.tokens) for document in corpus.documents)
    evaluate = functools.partial(_evaluate, trainer, bench, data.splits.selection, max(config.eval.depths), longest)
    finalists = train(trainer, evaluate, config.select, tracker, folder)
    return trainer.steps, finalists


def _corpus(config: Config, bench: Bench, data: Data, folder: Path) -> Corpus:
    if kept := kept_documents(folder):
        return restored_corpus(config, bench.target, kept, kept.key)
    if not data.splits.training:  # They are not kept, and a hub data set may have changed meanwhile.
        record_data(config, data := read_data(config, bench.target.source), folder)
    splits = data.splits
    if not ranks.on_main(lambda: saved_states(folder)):
        ranks.on_first_replica(lambda: preflight(config, bench, splits.training))
    corpus = build_corpus(config, bench.target, splits.training, splits.held_out)
    same = len(set(ranks.gather(corpus.key))) == 1
    require(same, "The ranks read different replies. Check that cache.dir is shared.")
    if ranks.on_main(lambda: could_continue(folder, corpus.key)):  # Otherwise the right replies may yet turn up.
        ranks.on_main(lambda: keep_corpus(folder, corpus))
    return corpus


@needing_memory("in an evaluation", _FREE_MEMORY)
def _evaluate(trainer: Trainer, bench: Bench, prompts: Prompts, depth: int, longest: int, path: Path) -> Evaluation:
    """Decode with the saved files, so that a fault in saving shows during training and not in serving."""

    def save(drafter: Drafter) -> None:
        with atomic(path) as scratch:
            scratch.mkdir()
            drafter.save(scratch)
            if not (scratch / "tokenizer_config.json").exists():
                bench.target.source.copy_tokenizer(scratch)
            write_origin(scratch, bench, longest)

    # Cutting chains trades accept length for time, and the prediction verifies token by token.
    whole_chains = replace(bench, min_confidence=0.0, block_verification=False)
    own: Any = ranks.share(prompts)
    with trainer.parallel.gathered() as drafter:
        ranks.on_main(lambda: save(drafter))
        runs = bench.count(whole_chains.arm(load_draft(str(path), bench.target), depth), own, "Decoding")
        documents = [Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in runs]
        counts = Replay(bench.target, bench.sampling).counts(drafter, Corpus(documents, trainer.corpus.features), depth)
    return Evaluation(accept_length(ranks.joined(runs)), pooled(ranks.joined(counts)))


@needing_memory("while timing the finalists", _FREE_MEMORY)
def _select(config: Config, bench: Bench, finalists: dict[str, Path], prompts: Prompts) -> dict[str, Any]:
    depths, nodes = config.eval.depths, [0, *config.eval.tree_nodes]
    if len(finalists) == len(depths) == len(nodes) == 1:  # Nothing to choose between.
        return {"checkpoint": next(iter(finalists)), "depth": depths[0], "nodes": 0, "table": []}
    drafts = {name: load_draft(str(path), bench.target) for name, path in finalists.items()}
    race = Race.run(bench, drafts, depths, prompts, "Selecting", nodes)
    checkpoint, depth, size = race.winner
    return {"checkpoint": checkpoint, "depth": depth, "nodes": size, "table": race.table()}


def main() -> None:
    run_command(distill)


if __name__ == "__main__":
    main()
