"""`python -m eval.run draft=D` times real speculative decoding against plain decoding, and ranks several drafts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.runs import run_folder
from conf.schema import Config
from distill import Finding
from distill.data import Data, Splits
from distill.drafters import saved_traits
from distill.drafters.loading import LOOKUP, require_fitting
from distill.files import as_private_as
from distill.findings import announce
from distill.run import locked, ranks
from distill.run.leaks import Seen
from distill.run.origin import names_of
from eval.inputs import Inputs, open_drafts
from eval.judge import Contenders, judge, judge_in_engine
from eval.report.card import require_no_other_readme, write_card
from eval.report.display import print_report
from eval.report.files import write_result
from eval.result import Result
from eval.rivals import named_rivals
from eval.served.session import Session, confirming
from eval.stored import for_measuring, prompt_files, stored_data, stored_selection
from eval.sweep import run_reporting


def run_evaluation(config: Config) -> dict[str, Any]:
    """Measure the drafts that the config names. Return the report, or after a dry run the content of data.json."""
    config, drafts = open_drafts(config)
    inputs = Inputs(for_measuring(drafts[0], config))
    for name in drafts:
        if name != LOOKUP:
            require_fitting(name, inputs.pretrained)
    with as_private_as(prompt_files(config, drafts[0])):
        data = _read_data(inputs, drafts)
        inputs.expect(data)
        folder = run_folder(inputs.config, "eval")
        session = Session(inputs, folder) if config.serve.launch else None
        if session:
            require_no_other_readme(folder)
            session.require_servable([*drafts, *filter(None, [config.eval.incumbent])])
        known = inputs.findings(data.summary)
        summary = data.summary_with(known)
        with locked(folder, "eval", summary):
            announce(known)
            if config.dry_run:
                return summary
            result = _in_engine(session, drafts, data.splits) if session else _in_loop(inputs, drafts, data.splits)
            return ranks.on_main(lambda: _conclude(inputs, result.noting(*known), folder, session))


def _read_data(inputs: Inputs, drafts: Sequence[str]) -> Data:
    """Read the test prompts, and for `serve.launch` others to tune on. The draft's run supplies unset ones."""
    config = inputs.config
    rivals = named_rivals(config.eval, inputs.pretrained)
    if not (config.data.path or config.eval.path):
        return stored_data(drafts[0], inputs)
    data = inputs.read_test_data(Seen([*drafts, *rivals.values()], inputs.renderer))
    inputs.follow_traffic(data.summary)
    if config.serve.launch and not data.splits.selection:
        tested = {each.prompt for each in data.splits.test}
        kept = [each for each in stored_selection(drafts[0]) if each.prompt not in tested]
        return replace(data, splits=replace(data.splits, selection=kept))
    return data


def _in_loop(inputs: Inputs, drafts: Sequence[str], splits: Splits) -> Result:
    settings = inputs.config.eval
    result = judge(inputs, Contenders(drafts, settings.depths, [0, *settings.tree_nodes]), splits.test)
    return replace(result, confirm_with=confirming(inputs.config, with_overrides=True))


def _in_engine(session: Session, drafts: Sequence[str], splits: Splits) -> Result:
    tuning = splits.selection or splits.test[: session.inputs.config.select.limit]
    tuned = session.tune(drafts, [conversation.prompt for conversation in tuning])
    result = replace(judge_in_engine(session, tuned, replace(splits, selection=tuning)), names=names_of(drafts))
    if splits.selection:
        return result
    text = "The settings were tuned on the test prompts, as there were no others, which flatters them a little."
    return replace(result, tuned_on_test=True).noting(Finding("tuned_on_test", text))


def _conclude(inputs: Inputs, result: Result, folder: Path, session: Session | None) -> dict[str, Any]:
    """Write and print the report. The commands that an engine was measured with go on a model card beside it."""
    report = write_result(folder, result, inputs.config.eval.min_speedup)
    if session and (draft := report["draft"]) != LOOKUP:
        traits = saved_traits(draft, inputs.pretrained)
        place = session.commands.place_of(draft)
        write_card(
            folder, traits, inputs.pretrained, report, depth=report["loop"]["depth"], place=place, is_measured=True
        )
    print_report(report, folder)
    return report


def main() -> None:
    run_reporting(run_evaluation, "eval")


if __name__ == "__main__":
    main()
