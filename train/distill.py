"""`python -m train.distill`: prompts, replies, distillation, selection, test and report. Repeating it resumes."""

import functools
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.runs import decoding_of, open_run, record_settings, require_same_weights
from conf.schema import Config
from distill.batch import Document
from distill.drafters.base import Corpus
from distill.drafters.loading import load_draft
from distill.files import atomic, digest, read_json, write_json
from distill.vocab import coverage
from eval.inputs import Splits, load_bench
from eval.measure import Bench, Prompts
from eval.plan import preflight
from eval.predict import predicted_accept_length
from eval.report import FORMAT_VERSION, write_report
from eval.report.provenance import write_origin
from eval.report.terminal import print_report
from eval.run import report_on
from eval.select import Race
from eval.stats import accept_length
from eval.verdict import exit_code, judged
from train.corpus import build_corpus
from train.loop import STATE_FILE, Evaluation, train
from train.prepare import check_inputs, record_data
from train.step import Trainer, build_trainer
from train.tracker import Tracker

log = logging.getLogger(__name__)


def distill(config: Config) -> int:
    source, data = check_inputs(config)
    with open_run(config) as folder:
        settings = record_data(config, data, folder)
        if config.dry_run:
            return 0
        bench = load_bench(config, source)
        origin = config.drafter.origin(source)
        weights = digest([source.fingerprint, origin and origin.fingerprint])
        require_same_weights(folder, weights)
        record_settings(folder, settings, weights, config)

        tested_on = digest([list(map(ascii, data.splits.test)), _timed_on(config, bench), config.eval.lookup])
        report = read_json(folder / "report.json", FORMAT_VERSION) if (folder / "report.json").exists() else {}
        if report.get("tested_on") == tested_on and (folder / "best").is_dir():
            log.info("This run is finished.")
            report = judged(report, config.eval.min_speedup)
            write_report(folder, report)
        else:
            with Tracker(config, folder) as tracker:
                selection = _selection(config, bench, data.splits, tracker, folder)
                extra = {"selection": selection["table"], "checkpoint": selection["checkpoint"], "tested_on": tested_on}
                winner = [str(folder / "best")], [selection["depth"]], [selection.get("nodes", 0)]
                report = report_on(config, bench, *winner, data.splits.test, folder, **extra)
                tracker.log(selection["steps"], _test_metrics(report))
        print_report(report, folder)
        return exit_code(report)


def _timed_on(config: Config, bench: Bench) -> dict[str, Any]:
    return bench.target.runtime.describe() | decoding_of(config)


def _selection(config: Config, bench: Bench, splits: Splits, tracker: Tracker, folder: Path) -> dict[str, Any]:
    """Train and select, unless that is done. The winner is in best/."""
    path, best, runtime = folder / "selection.json", folder / "best", _timed_on(config, bench)
    prompts = splits.selection[: config.select.timed_limit]
    if path.exists() and best.is_dir():
        selection = read_json(path, FORMAT_VERSION)
        if selection["runtime"] != runtime:  # The best depth belongs to the hardware and the decoding.
            selection |= _select(config, bench, {selection["checkpoint"]: best}, prompts)
    else:
        steps, finalists = _train(config, bench, splits, tracker, folder)
        selection = {"format_version": FORMAT_VERSION, "steps": steps} | _select(config, bench, finalists, prompts)
        with atomic(best) as scratch:
            shutil.copytree(finalists[selection["checkpoint"]], scratch)
    write_json(path, selection | {"runtime": runtime})
    return selection


def _train(config: Config, bench: Bench, splits: Splits, tracker: Tracker, folder: Path) -> tuple[int, dict[str, Path]]:
    if not (folder / STATE_FILE).exists():
        preflight(config, bench, splits.training)
    corpus = build_corpus(config, bench.target, splits.training, splits.held_out)
    trainer = build_trainer(config, bench.target, corpus)
    trainable = sum(parameter.numel() for parameter in trainer.drafter.parameters() if parameter.requires_grad)
    covered = 100 * coverage(corpus.documents, trainer.drafter.vocabulary)
    log.info("Draft: %.1fM trainable parameters; it can propose %.1f%% of the reply tokens.", trainable / 1e6, covered)
    longest = max(len(document.tokens) for document in corpus.documents)
    evaluate = functools.partial(_evaluate, trainer, bench, splits.selection, max(config.eval.depths), longest)
    finalists = train(trainer, evaluate, config.select, tracker, folder)
    return trainer.steps, finalists


def _evaluate(trainer: Trainer, bench: Bench, prompts: Prompts, depth: int, longest: int, path: Path) -> Evaluation:
    """Decode with the saved files, so that a fault in saving shows during training and not in serving."""
    with atomic(path) as scratch:
        scratch.mkdir()
        trainer.drafter.save(scratch)
        write_origin(scratch, bench, longest)
    # Cutting chains trades accept length for time, and the prediction verifies token by token.
    whole_chains = replace(bench, min_confidence=0.0, block_verification=False)
    runs = bench.count(whole_chains.arm(load_draft(str(path), bench.target), depth), prompts, "Decoding")
    replies = Corpus([Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in runs], trainer.corpus.features)
    return Evaluation(
        accept_length(runs), predicted_accept_length(trainer.drafter, trainer.loss.teacher, replies, depth)
    )


def _select(config: Config, bench: Bench, finalists: dict[str, Path], prompts: Prompts) -> dict[str, Any]:
    depths, nodes = config.eval.depths, [0, *config.eval.tree_nodes]
    if len(finalists) == len(depths) == len(nodes) == 1:  # Nothing to choose between.
        return {"checkpoint": next(iter(finalists)), "depth": depths[0], "nodes": 0, "table": []}
    drafts = {name: load_draft(str(path), bench.target) for name, path in finalists.items()}
    race = Race.run(bench, drafts, depths, prompts, "Selecting", nodes)
    checkpoint, depth, size = race.winner
    return {"checkpoint": checkpoint, "depth": depth, "nodes": size, "table": race.table()}


def _test_metrics(report: dict[str, Any]) -> dict[str, float]:
    speedup = report["speedup"]
    bounds = {f"test/speedup_{side}": speedup[side] for side in ("low", "high") if speedup[side] is not None}
    return (
        {f"test/{key}": report[key] for key in ("accept_length", "depth")} | {"test/speedup": speedup["value"]} | bounds
    )


def main() -> None:
    run_command(distill)


if __name__ == "__main__":
    main()
