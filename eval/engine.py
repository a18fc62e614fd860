"""`python -m eval.engine` measures a draft through a running vLLM, SGLang or llama.cpp server."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config
from distill import Finding, Prompt, Sampling, UserError, log, require
from distill.data import Conversation, Data
from distill.drafters import load_draft
from distill.engines import connect, engines
from distill.engines.server import Server, Wave
from distill.files import as_private_as
from distill.findings import announce
from distill.progress import progress
from distill.run import locked, ranks
from distill.run.leaks import Seen, Unseen, without_seen
from distill.run.origin import run_report, was_measured_on
from eval.decode import Decoded
from eval.inputs import Inputs, open_drafts
from eval.report.display import print_report
from eval.report.files import write_result
from eval.result import Conditions, InEngine, Result
from eval.served.findings import count_findings, load_findings, output_findings
from eval.served.levels import Level, Served, waves_of
from eval.stored import for_measuring, prompt_files, stored_data, tested_runs
from eval.verdict import exit_code

_LEAST_WAVES = 3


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
        engine, servers = _connect(inputs.config)
        unseen = Unseen(list(data.splits.test), {}, [])
        with suppress(UserError):  # A serving host may have no copy of the target.
            unseen = without_seen(data.splits.test, drafts, inputs.renderer)
        known = [*inputs.findings(data.summary), *unseen.findings]
        with locked(run_folder(inputs.config, f"engine-{engine}"), "engine", data.summary_with(known)) as folder:
            announce(known)
            if config.dry_run:
                return 0
            result = _judge(inputs, draft, unseen.prompts, engine=engine, servers=servers).noting(*known)
            result = replace(result, prompts_trained_on=sum(unseen.trained_on.values()))
            return ranks.on_main(lambda: _conclude(result, folder, config.eval.min_speedup))


def _read_data(inputs: Inputs, draft: str | None) -> Data:
    if draft and not (inputs.config.eval.path or inputs.config.data.path):
        return stored_data(draft, inputs)
    data = inputs.read_test_data(Seen([draft] if draft else [], inputs.renderer))
    inputs.follow_traffic(data.summary)
    return data


def _connect(config: Config) -> tuple[str, list[Server]]:
    """Return the engine's name, and the server with the draft followed by any with none."""
    urls = list(filter(None, (config.server.url, config.serve.baseline_url)))
    found = [connect(url, config.server, config.serve.engine) for url in urls]
    engine = found[0][0]
    require(found[-1][0] == engine, f"The servers are {engine} and {found[-1][0]}. The baseline needs the same engine.")
    server: Any = engines()[engine].server
    return engine, [server(client, config.sampling, config.eval.max_new_tokens, config.seed) for _, client in found]


def _judge(
    inputs: Inputs, draft: str | None, prompts: Sequence[Conversation], *, engine: str, servers: Sequence[Server]
) -> Result:
    config = inputs.config
    ranks.on_main(lambda: _require_roles(servers, [each.prompt for each in prompts]))
    counts = ranks.on_main(lambda: _levels(config.serve.concurrency, servers))
    levels = ranks.on_main(lambda: [_measure(servers, prompts, count) for count in counts])
    is_told = config.is_given("eval.depths") and len(config.eval.depths) == 1
    depth = config.eval.depths[0] if is_told else servers[0].depth(levels[0].best.waves)
    levels = [_with_depth(level, draft, depth) for level in levels]
    measured = InEngine(engine, levels, predicted=_predicted(inputs, draft, prompts, depth) if draft else ())
    target = {"model": config.target.model, "revision": config.target.revision}
    result = Result(Conditions(draft, target, config.sampling, config.eval.max_new_tokens), prompts, engine=measured)
    findings: list[Finding] = [
        *output_findings(measured, config.sampling, lambda: inputs.target),
        *count_findings(result),
    ]
    return result.noting(*findings, *load_findings(measured, vars(inputs).get("pretrained")))


def _measure(servers: Sequence[Server], prompts: Sequence[Conversation], concurrency: int) -> Level:
    """Send every wave to each server. They alternate going first, and never overlap."""
    served: list[list[Wave]] = [[] for _ in servers]
    requests = waves_of(prompts, concurrency, _LEAST_WAVES)
    waves = [[each.prompt for each in wave] for wave in requests]
    for server in servers:
        server.serve(waves[0][:concurrency], concurrency)  # A warm-up.
    for number, wave in enumerate(progress(f"Concurrency {concurrency}", waves)):
        for index in sorted(range(len(servers)), reverse=number % 2 == 1):
            served[index].append(servers[index].serve(wave, concurrency))
    drafted, *plain = map(Served, served)
    return Level(concurrency, requests, plain=next(iter(plain), None), chosen=drafted, best=drafted)


def _with_depth(level: Level, draft: str | None, depth: int) -> Level:
    drafted = replace(level.best, draft=draft, depth=depth)
    return replace(level, chosen=drafted, best=drafted)


def _require_roles(servers: Sequence[Server], prompts: Sequence[Prompt]) -> None:
    """Require that only the first server speculates. Try several prompts, as a reply may end before its first round."""
    drafts = any(servers[0].serve([prompt]).counters.proposed for prompt in prompts[:8])
    fix = "Start it with the command in the draft's README.md, and see its log."
    require(drafts, f"{servers[0].client.root} drafted no token, so speculation is off there. {fix}")
    for baseline in servers[1:]:
        plain = not baseline.serve(prompts[:2]).counters.proposed
        require(plain, f"serve.baseline_url, {baseline.client.root}, speculates too. Start it without a draft.")


def _levels(concurrency: Sequence[int], servers: Sequence[Server]) -> list[int]:
    """Return the concurrencies that the servers have slots for, and always 1: only a lone request has own counters."""
    slots = min(server.slots() for server in servers)
    asked = sorted({1, *concurrency})
    if asked[-1] > slots:
        effect = f"so higher levels of concurrency are left out. Raise its {servers[0].slots_flag}."
        log.warning("Warning: a server has %d slots, %s", slots, effect)
    return [count for count in asked if count <= slots]


def _predicted(inputs: Inputs, draft: str, prompts: Sequence[Conversation], depth: int) -> list[Decoded]:
    """Return our own loop's replies at the engine's depth: those that the draft's run recorded, if they hold."""
    config = inputs.config
    folder, report = run_report(draft)
    if folder and not (config.eval.path or config.data.path):
        is_chain = not any(map(report.get, ("nodes", "min_confidence", "block_verification", "alone")))
        names_target = config.is_given("target") or any(each.startswith("target=") for each in config.presets)
        is_on_target = not names_target or was_measured_on(report, inputs.pretrained)
        recorded = Sampling(**report["sampling"]), report["max_new_tokens"], report.get("loop", report)["depth"]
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
