"""`python -m eval.run draft=D` times real speculative decoding against plain decoding, and ranks several drafts."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from conf.runs import run_folder
from conf.schema import Config, EvalConfig
from distill import UserError, read_json
from distill.data import Conversation, Data, Splits
from distill.data.splits import FORMAT_VERSION
from distill.drafters import Drafter, Proposer, saved_traits
from distill.drafters.loading import LOOKUP, load_draft, require_fitting
from distill.job import locked, ranks
from eval.inputs import Inputs, open_drafts
from eval.measure import Bench, Prompts
from eval.report import build_report, write_report, write_samples
from eval.report.card import require_no_other_readme, write_card
from eval.report.caveats import caveats, with_caveats
from eval.report.display import print_report
from eval.report.provenance import names_of, origin_of, run_report
from eval.report.replayed import replayed_report, write_replayed_samples
from eval.report.served import with_engine
from eval.rivals import named_rivals, rivals_of, with_identity
from eval.select import Candidate, Comparison, candidates_of, paired_chains
from eval.served.replay import replay
from eval.served.session import Session, confirming
from eval.served.tune import Tuned
from eval.stored import selection_prompts, tested_runs, with_settings_in, with_settings_of
from eval.sweep import run_reporting
from eval.verdict import OUR_LOOP, with_verdict
from eval.with_lookup import with_lookup


def measure_drafts(
    settings: EvalConfig,
    bench: Bench,
    drafts: Sequence[str],
    depths: Sequence[int],
    nodes: Sequence[int],
    prompts: Prompts,
    folder: Path,
    rivals: Mapping[str, str],
) -> dict[str, Any]:
    """Time drafts in our own loop in each shape, write samples.jsonl, and return the report without its verdict."""

    def paired(name: str, draft: Proposer) -> Proposer:
        if settings.with_lookup and isinstance(draft, Drafter):
            return with_lookup(bench, name, draft, max(*depths, *settings.depths))
        return draft

    def shapes(name: str) -> dict[Candidate, Proposer]:
        """Give a rival the depths of the drafts and its own, or if it has none, all that a draft could have had."""
        own = (origin_of(name) or {}).get("selected", {}).get("depth")
        tried = sorted({*depths, *([own] if own else settings.depths)})
        draft = load_draft(name, bench.target)
        alone = dict.fromkeys(candidates_of(name, tried, nodes), draft)
        if (pair := paired(name, draft)) is draft:
            return alone
        trees = {shape: draft for shape in alone if shape.nodes}
        return dict.fromkeys(paired_chains(name, tried, max(settings.depths)), pair) | trees

    loaded = {name: load_draft(name, bench.target) for name in drafts}
    pairs: dict[str, Any] = {name: both for name, draft in loaded.items() if (both := paired(name, draft)) is not draft}
    others = {role: shapes(name) for role, name in rivals.items()}
    beside = settings.lookup, pairs, others, max(settings.depths)
    comparison = Comparison.run(bench, loaded, depths, prompts, "Testing", nodes, *beside)
    report = build_report(bench, comparison)
    report["verdict_for"] = OUR_LOOP
    if pair := next((pairs[row["draft"]] for row in report["ranking"] if row["draft"] in pairs), None):
        report["with_lookup"] = {"costs": asdict(pair.costs), "calibrated": bool(pair.weights)}
    summary = read_json(folder / "data.json") if (folder / "data.json").exists() else {}
    ranked, tested = dict.fromkeys([report["draft"], *drafts]), [tuple(run.prompt_ids) for run in comparison.baseline]
    found = caveats(summary, bench.sampling, bench.target.source, bench.renderer, list(ranked), tested)
    if ranks.is_main():
        write_samples(folder, comparison, bench.target.images)
    return with_caveats(report, found)


def report_on_drafts(
    settings: EvalConfig,
    bench: Bench,
    drafts: Sequence[str],
    depths: Sequence[int],
    nodes: Sequence[int],
    prompts: Prompts,
    folder: Path,
    native: str | None = None,
    **extra: Any,
) -> dict[str, Any]:
    """Measure drafts and their rivals in our own loop, and write the report with `extra`. Call it on one replica."""
    rivals = rivals_of(drafts, settings, bench.target.source, native)
    report = measure_drafts(settings, bench, drafts, depths, nodes, prompts, folder, rivals) | extra
    return _concluded(report, settings, folder)


def report_in_engine(
    session: Session, tuned: Mapping[int, Tuned], splits: Splits, folder: Path, **extra: Any
) -> dict[str, Any]:
    """Measure a tuned draft in our loop and then in the engine, whose figures head the report. Call it on all ranks."""
    inputs, best = session.inputs, tuned[max(tuned)].setting
    settings, draft = inputs.config.eval, str(best.draft)
    alone, shape = replace(settings, lookup=False, with_lookup=False), ([draft], [best.speculation.depth], [0])
    loop = ranks.on_first_replica(lambda: measure_drafts(alone, inputs.bench, *shape, splits.test, folder, {}))
    measured = _in_engine(session, tuned, splits)
    return ranks.on_main(lambda: _concluded(with_engine(loop, measured) | extra, settings, folder))


def report_by_replay(
    inputs: Inputs,
    draft: str,
    depth: int,
    splits: Splits,
    folder: Path,
    session: Session | None,
    tuned: Mapping[int, Tuned],
    warnings: Sequence[str],
    **extra: Any,
) -> dict[str, Any]:
    """Replay a draft along a server's replies, and with a `session` measure it in the engine. Call it on all ranks."""
    settings, prompts = inputs.config.eval, [conversation.prompt for conversation in splits.test]

    def replayed() -> dict[str, Any]:
        bench, along = inputs.bench, (inputs.replies_to(prompts), max(depth, *settings.depths))
        replays = replay(bench.target, draft, *along)
        native = replay(bench.target, inputs.native, *along) if inputs.native else []
        write_replayed_samples(folder, replays, depth)
        found = caveats(
            read_json(folder / "data.json"), bench.sampling, inputs.source, bench.renderer, [draft], prompts
        )
        return with_caveats(
            replayed_report(bench, draft, replays, settings.depths, depth, native) | {"warnings": warnings}, found
        )

    report = ranks.on_main(replayed)
    report = with_engine(report, _in_engine(session, tuned, splits)) if session else report
    return ranks.on_main(lambda: _concluded(report | extra, settings, folder))


def _in_engine(session: Session, tuned: Mapping[int, Tuned], splits: Splits) -> dict[str, Any]:
    inputs, draft = session.inputs, str(tuned[max(tuned)].setting.draft)
    rivals = {LOOKUP: LOOKUP} if inputs.config.eval.lookup and draft != LOOKUP else {}
    rivals |= rivals_of([draft], inputs.config.eval, inputs.source, inputs.native)
    tuning, test = ([each.prompt for each in part] for part in (splits.selection, splits.test))
    return session.test(tuned, rivals, tuning, test)


def _concluded(report: dict[str, Any], settings: EvalConfig, folder: Path) -> dict[str, Any]:
    report = with_verdict(with_identity(report), settings.min_speedup)
    if ranks.is_main():
        write_report(folder, report)
    return report


def run_evaluation(config: Config) -> dict[str, Any]:
    """Measure the drafts that the config names. Return the report, or after a dry run the content of data.json."""
    config, drafts = open_drafts(config)
    inputs, data = _prompts(config, drafts[0])
    for name in drafts:
        if name != LOOKUP:
            require_fitting(name, inputs.source)
    config, folder = inputs.config, run_folder(inputs.config, "eval")
    inputs.expect(data)
    named_rivals(config.eval, inputs.source)
    session = Session(inputs, folder) if config.serve.launch else None
    if session:
        require_no_other_readme(folder)
        session.require_servable([*drafts, *filter(None, [config.eval.incumbent])])
    with locked(folder, data.summary):
        if config.dry_run:
            return data.summary
        if session:
            report = _evaluate_in_engine(session, drafts, data.splits, folder)
        else:
            tested = drafts, config.eval.depths, [0, *config.eval.tree_nodes], data.splits.test, folder
            work = functools.partial(report_on_drafts, config.eval, inputs.bench, *tested, inputs.native)
            report = ranks.on_first_replica(lambda: work(confirm_with=confirming(config, with_overrides=True)))
        ranks.on_main(lambda: print_report(report, folder))
        return report


def _prompts(config: Config, draft: str) -> tuple[Inputs, Data]:
    """Read the test prompts, and for `serve.launch` others to tune on. That can also take both from the draft's run."""
    inputs = Inputs(config)
    if not config.serve.launch:
        return inputs, inputs.read_test_data()
    folder, report = run_report(draft)
    kept = list(map(Conversation, selection_prompts(folder))) if folder else []
    if config.data.path or config.eval.path:
        data = inputs.read_tuning_data()
        tested = {conversation.prompt for conversation in data.splits.test}
        selection = data.splits.selection or [each for each in kept if each.prompt not in tested]
        return inputs, replace(data, splits=replace(data.splits, selection=selection))
    if folder is None:
        raise UserError(f"No prompts are set, and {draft} is no finished run. Pass eval.path=<file or hub data set>.")
    test = [Conversation(tuple(run.prompt_ids)) for run in tested_runs(folder, config)]
    summary = {"format_version": FORMAT_VERSION, "read": len(test), "kept": len(test), "rejected": {}}
    config = with_settings_in(folder, with_settings_of(report, config))
    return Inputs(config), Data(Splits(selection=kept, test=test), summary)


def _evaluate_in_engine(session: Session, drafts: Sequence[str], splits: Splits, folder: Path) -> dict[str, Any]:
    extra = {"tuned_on_test": not splits.selection, "names": names_of(drafts)}
    splits = replace(splits, selection=splits.selection or splits.test[: session.inputs.config.select.limit])
    tuned = session.tune(drafts, [conversation.prompt for conversation in splits.selection])
    report, target = report_in_engine(session, tuned, splits, folder, **extra), session.inputs.source
    if (draft := report["draft"]) != LOOKUP:
        card = saved_traits(draft, target), target, report, report["loop"]["depth"], session.commands.place_of(draft)
        ranks.on_main(lambda: write_card(folder, *card, is_measured=True))
    return report


def main() -> None:
    run_reporting(run_evaluation, "eval")


if __name__ == "__main__":
    main()
