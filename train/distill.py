"""`python -m train.distill`: prompts, replies, distillation, selection, test and report. Repeating it resumes."""

import functools
import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.runs import open_run, record_settings, require_same_weights
from conf.schema import Config
from distill.batch import Document
from distill.data.prompts import Prompt, Splits
from distill.drafters.base import Corpus
from distill.drafters.loading import load_draft
from distill.files import atomic, digest, read_json, write_json
from distill.vocab import coverage
from eval.inputs import load_bench
from eval.measure import Bench
from eval.predict import predicted_accept_length
from eval.report import FORMAT_VERSION, print_report
from eval.run import report_on
from eval.select import Race
from eval.stats import accept_length
from train.loop import Evaluation, train
from train.prepare import build_corpus, check_inputs, record_data
from train.step import Trainer, build_trainer
from train.tracker import Tracker

log = logging.getLogger(__name__)


def distill(config: Config) -> None:
    source, data = check_inputs(config)
    with open_run(config) as folder:
        settings = record_data(config, data, folder)
        if config.dry_run:
            return
        bench = load_bench(config, source)
        origin = config.drafter.origin(source)
        weights = digest([source.fingerprint, origin and origin.fingerprint])
        require_same_weights(folder, weights)
        record_settings(folder, settings, weights, config)

        tested_on = digest([data.splits.test, bench.target.runtime.describe()])
        report = read_json(folder / "report.json", FORMAT_VERSION) if (folder / "report.json").exists() else {}
        if report.get("tested_on") == tested_on and (folder / "best").is_dir():
            log.info("This run is finished.")
        else:
            with Tracker(config, folder) as tracker:
                selection = _selection(config, bench, data.splits, tracker, folder)
                extra = {"selection": selection["table"], "checkpoint": selection["checkpoint"], "tested_on": tested_on}
                best = str(folder / "best")
                report = report_on(bench, best, [selection["depth"]], data.splits.test, folder, **extra)
                tracker.log(selection["steps"], _test_metrics(report))
        print_report(report, folder)


def _selection(config: Config, bench: Bench, splits: Splits, tracker: Tracker, folder: Path) -> dict[str, Any]:
    """Train and select, unless that is done. The winner is in best/."""
    path, best, runtime = folder / "selection.json", folder / "best", bench.target.runtime.describe()
    prompts = splits.selection[: config.select.timed_limit]
    if path.exists() and best.is_dir():
        selection = read_json(path, FORMAT_VERSION)
        if selection["runtime"] != runtime:  # The best depth belongs to the hardware.
            selection |= _select(config, bench, {selection["checkpoint"]: best}, prompts)
    else:
        steps, finalists = _train(config, bench, splits, tracker, folder)
        selection = {"format_version": FORMAT_VERSION, "steps": steps} | _select(config, bench, finalists, prompts)
        with atomic(best) as scratch:
            shutil.copytree(finalists[selection["checkpoint"]], scratch)
    write_json(path, selection | {"runtime": runtime})
    return selection


def _train(config: Config, bench: Bench, splits: Splits, tracker: Tracker, folder: Path) -> tuple[int, dict[str, Path]]:
    corpus = build_corpus(config, bench.target, splits.training)
    trainer = build_trainer(config, bench.target, corpus)
    trainable = sum(parameter.numel() for parameter in trainer.drafter.parameters() if parameter.requires_grad)
    covered = 100 * coverage(corpus.documents, trainer.drafter.vocabulary)
    log.info("Draft: %.1fM trainable parameters; it can propose %.1f%% of the reply tokens.", trainable / 1e6, covered)
    evaluate = functools.partial(_evaluate, trainer, bench, splits.selection, max(config.eval.depths))
    finalists = train(trainer, evaluate, config.select, tracker, folder)
    return trainer.steps, finalists


def _evaluate(trainer: Trainer, bench: Bench, prompts: list[Prompt], depth: int, path: Path) -> Evaluation:
    """Decode with the saved files, so that a fault in saving shows during training and not in serving."""
    source = bench.target.source
    origin = {"target": source.name, "fingerprint": source.fingerprint, "sampling": asdict(bench.sampling)}
    with atomic(path) as scratch:
        scratch.mkdir()
        trainer.drafter.save(scratch)
        write_json(scratch / "draftsmith.json", {"format_version": FORMAT_VERSION} | origin)
    whole_chains = replace(bench, min_confidence=0.0)  # Cutting them trades accept length for time.
    runs = bench.count(whole_chains.arm(load_draft(str(path), bench.target), depth), prompts, "Decoding")
    replies = Corpus([Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in runs], trainer.corpus.features)
    return Evaluation(
        accept_length(runs), predicted_accept_length(trainer.drafter, trainer.loss.teacher, replies, depth)
    )


def _select(config: Config, bench: Bench, finalists: dict[str, Path], prompts: list[Prompt]) -> dict[str, Any]:
    if len(finalists) == len(config.eval.depths) == 1:  # Nothing to choose between.
        return {"checkpoint": next(iter(finalists)), "depth": config.eval.depths[0], "table": []}
    drafts = {name: load_draft(str(path), bench.target) for name, path in finalists.items()}
    race = Race.run(bench, drafts, config.eval.depths, prompts, "Selecting")
    return {"checkpoint": race.winner.draft, "depth": race.winner.depth, "table": race.table()}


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
