"""`python -m eval.engine` measures a draft through a running vLLM, SGLang or llama.cpp server."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config
from distill import Sampling, UserError, log, require
from distill.data import Conversation, Data
from distill.drafters import load_draft
from distill.files import as_private_as
from distill.findings import announce
from distill.run import locked, ranks
from distill.run.leaks import Seen, Unseen, without_seen
from distill.run.origin import run_report, was_measured_on
from eval.decode import Decoded
from eval.findings import count_findings, output_findings, repetition_findings
from eval.inputs import Inputs, open_drafts
from eval.report.display import print_report
from eval.report.files import write_result
from eval.report.verdict import exit_code
from eval.report.view import Report
from eval.result import Conditions, InEngine, Result
from eval.served.bench import RunningServers
from eval.served.measure import measure_running
from eval.stored import for_measuring, prompt_files, stored_data, tested_runs


def measure(config: Config) -> int:
    """Measure the engine at each concurrency, write and print the report, and return the exit code."""
    require(not config.serve.launch, "eval.engine measures a running server. For serve.launch, use eval.run.")
    require(config.server.url, "No server is set. Pass server.url=http://localhost:8000, the one with the draft.")
    require(ranks.replicas() == 1, "Start eval.engine without torchrun, or with as many ranks as target.shards.")
    config, drafts = open_drafts(config) if config.draft else (config, [])
    require(len(drafts) <= 1, "A server has one draft. Pass that one as draft=<folder>.")
    draft = next(iter(drafts), None)
    inputs = Inputs(for_measuring(draft, config) if draft else config)
    with as_private_as(prompt_files(config, draft)):
        data = _read_data(inputs, draft)
        servers = RunningServers.connect(inputs.config)
        unseen = Unseen(list(data.splits.test), {}, [])
        with suppress(UserError):  # A serving host may have no copy of the target.
            unseen = without_seen(data.splits.test, drafts, inputs.renderer)
        known = [*inputs.findings(data.summary), *unseen.findings]
        folder = run_folder(inputs.config, f"engine-{servers.engine.name}")
        with locked(folder, "engine", data.summary_with(known)):
            announce(known)
            if config.dry_run:
                return 0
            result = _judge(inputs, draft, unseen.prompts, servers).add_findings(*known)
            result = replace(result, prompts_trained_on=sum(unseen.trained_on.values()))
            return ranks.on_main(lambda: _conclude(result, folder, config.eval.min_speedup))


def _read_data(inputs: Inputs, draft: str | None) -> Data:
    if draft and not (inputs.config.eval.path or inputs.config.data.path):
        return stored_data(draft, inputs)
    data = inputs.read_test_data(Seen([draft] if draft else [], inputs.renderer))
    inputs.follow_traffic(data.summary)
    return data


def _judge(inputs: Inputs, draft: str | None, prompts: Sequence[Conversation], servers: RunningServers) -> Result:
    config = inputs.config
    given = config.eval.depths[0] if config.is_given("eval.depths") and len(config.eval.depths) == 1 else None
    levels = ranks.on_main(
        lambda: measure_running(servers, prompts, config.serve.concurrency, draft=draft, depth=given)
    )
    predicted = _predict(inputs, draft, prompts, levels[0].best.depth) if draft else ()
    measured = InEngine(servers.engine.name, levels, predicted=predicted)
    conditions = Conditions(
        draft=draft,
        target={"model": config.target.model, "revision": config.target.revision},
        sampling=config.sampling,
        max_new_tokens=config.eval.max_new_tokens,
    )
    result = Result(conditions, prompts, engine=measured)
    return result.add_findings(
        *output_findings(measured, config.sampling, lambda: inputs.target),
        *count_findings(result),
        *repetition_findings(measured, vars(inputs).get("pretrained")),
    )


def _predict(inputs: Inputs, draft: str, prompts: Sequence[Conversation], depth: int) -> list[Decoded]:
    """Return our own loop's replies at the engine's depth: those that the draft's run recorded, if they hold."""
    config = inputs.config
    folder, report = run_report(draft)
    if folder and not (config.eval.path or config.data.path):
        is_chain = not any(map(report.get, ("nodes", "min_confidence", "block_verification", "alone")))
        names_target = config.is_given("target")
        is_on_target = not names_target or was_measured_on(report, inputs.pretrained)
        recorded = Sampling(**report["sampling"]), report["max_new_tokens"], Report(report).own_headline["depth"]
        if is_chain and is_on_target and recorded == (config.sampling, config.eval.max_new_tokens, depth):
            return tested_runs(folder, config)
    log.info("Decoding the same prompts here, at the engine's depth of %d.", depth)
    bench = replace(inputs.bench, min_confidence=0.0, block_verification=False, renderer=None)
    return bench.count(bench.decoder(load_draft(draft, bench.target), depth), prompts, "Predicting")


def _conclude(result: Result, folder: Path, min_speedup: float | None) -> int:
    report = write_result(folder, result, min_speedup)
    print_report(report, folder)
    return exit_code(report)


def main() -> None:
    run_command(measure)


if __name__ == "__main__":
    main()
