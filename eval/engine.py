"""`draftsmith engine` measures a draft through a running vLLM, SGLang or llama.cpp server."""

from pathlib import Path

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config
from distill import require
from distill.files import as_private_as
from distill.findings import announce
from distill.run import RunFolder, ranks
from eval.inputs import Inputs, open_drafts
from eval.judges.running import judge_running, unseen_prompts
from eval.prompts import known_findings, prompts_for_drafts
from eval.report.display import print_report
from eval.report.files import write_result
from eval.report.verdict import exit_code
from eval.result import Result
from eval.served.bench import RunningServers
from eval.stored import inherit_test_settings, prompt_files


def measure(config: Config) -> int:
    """Measure the engine at each concurrency, write and print the report, and return the exit code."""
    require(
        not config.serve.launch,
        "`draftsmith engine` measures a running server. For serve.launch, use `draftsmith eval`.",
    )
    require(config.server.url, "No server is set. Pass server.url=http://localhost:8000, the one with the draft.")
    require(
        ranks.replicas() == 1, "Start `draftsmith engine` without torchrun, or with as many ranks as target.shards."
    )
    config, drafts = open_drafts(config) if config.draft else (config, [])
    require(len(drafts) <= 1, "A server has one draft. Pass that one as draft=<folder>.")
    draft = drafts[0] if drafts else None
    inputs = Inputs(inherit_test_settings(draft, config) if draft else config)
    with as_private_as(prompt_files(config, draft)):
        inputs, data = prompts_for_drafts(inputs, drafts)
        servers = RunningServers.connect(inputs.config)
        unseen = unseen_prompts(inputs, drafts, data.splits.test)
        findings = [*known_findings(inputs, data.summary), *unseen.findings]
        with RunFolder(run_folder(inputs.config, f"engine-{servers.engine.name}")).locked("engine") as run:
            ranks.on_main(lambda: run.write("data.json", data.summary_with(findings)))
            announce(findings)
            if config.dry_run:
                return 0
            result = judge_running(inputs, servers, draft=draft, unseen=unseen).add_findings(*findings)
            return ranks.on_main(lambda: _write_and_print(result, run.path, config.eval.min_speedup))


def _write_and_print(result: Result, folder: Path, min_speedup: float | None) -> int:
    report = write_result(folder, result, min_speedup)
    print_report(report, folder)
    return exit_code(report)


def main() -> None:
    run_command(measure)


if __name__ == "__main__":
    main()
