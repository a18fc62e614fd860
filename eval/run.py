"""`draftsmith eval draft=D` times real speculative decoding against plain decoding, and ranks several drafts."""

from typing import Any

from conf.runs import run_folder
from conf.schema import Config
from distill import require
from distill.drafters import saved_traits
from distill.drafters.loading import LOOKUP, require_fitting
from distill.files import as_private_as
from distill.findings import announce
from distill.run import RunFolder, ranks
from eval.inputs import Inputs, open_drafts
from eval.judges import open_judge
from eval.prompts import known_findings, prompts_for_drafts
from eval.report.card import Card, require_no_other_readme, write_card
from eval.report.display import print_report
from eval.report.files import write_result
from eval.report.view import Report
from eval.result import Result
from eval.rivals import named_rivals
from eval.served.commands import Commands
from eval.stored import inherit_test_settings, prompt_files, reach_block_depth
from eval.sweep import run_reporting

_NEEDS_WHOLE_TARGET = (
    "`draftsmith eval` loads the whole target, so it takes no features.mode=engine. To test a run's draft again, "
    "repeat its training command with serve.launch=true. For another draft, use target.shards with serve.launch=true, "
    "or `draftsmith engine` with running servers."
)


def run_evaluation(config: Config) -> dict[str, Any]:
    """Measure the drafts that the config names. Return the report, or after a dry run the content of data.json."""
    require(config.features.mode != "engine", _NEEDS_WHOLE_TARGET)
    config, drafts = open_drafts(config)
    inputs = Inputs(inherit_test_settings(drafts[0], config))
    for name in drafts:
        if name != LOOKUP:
            require_fitting(name, inputs.pretrained)
    inputs = reach_block_depth(drafts, inputs)
    with as_private_as(prompt_files(config, drafts[0])):
        rivals = named_rivals(config.eval, inputs.pretrained)
        inputs, data = prompts_for_drafts(inputs, drafts, list(rivals.values()))
        inputs.enable_vision_if_needed(data)
        run = RunFolder(run_folder(inputs.config, "eval"))
        judge = open_judge(inputs, run.path)
        if judge.engine_key:  # An engine's result comes with a card.
            require_no_other_readme(run.path)
        judge.require_servable([*drafts, *filter(None, [config.eval.incumbent])])
        findings = known_findings(inputs, data.summary)
        summary = data.summary_with(findings)
        with run.locked("eval"):
            ranks.on_main(lambda: run.write("data.json", summary))
            announce(findings)
            if config.dry_run:
                return summary
            result = judge.compare(drafts, data.splits).add_findings(*findings)
            return ranks.on_main(lambda: _write_and_print(inputs, result, run))


def _write_and_print(inputs: Inputs, result: Result, run: RunFolder) -> dict[str, Any]:
    """Write and print the report. The commands that an engine was measured with go on a model card beside it."""
    report = write_result(run.path, result, inputs.config.eval.min_speedup)
    run.finish_test()
    draft = report["draft"]
    if result.engine and draft != LOOKUP:
        card = Card(
            draft=saved_traits(draft, inputs.pretrained),
            target=inputs.pretrained,
            report=report,
            depth=Report(report).own_headline["depth"],
            place=Commands.place_of(draft),
            is_measured=True,
        )
        write_card(run.path, card)
    print_report(report, run.path)
    return report


def main() -> None:
    run_reporting(run_evaluation, "eval")


if __name__ == "__main__":
    main()
