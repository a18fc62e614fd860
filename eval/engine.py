"""`python -m eval.engine` measures a draft through a running vLLM, SGLang or llama.cpp server."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from conf.entry import overridden, run_command
from conf.runs import run_folder
from conf.schema import Config
from distill import Prompt, Sampling, UserError, log, require
from distill.data.splits import FORMAT_VERSION
from distill.drafters import load_draft
from distill.engines import connect, engines
from distill.engines.server import Server, Wave
from distill.job import locked, ranks
from distill.progress import progress
from eval.decode import Decoded
from eval.inputs import Inputs, open_drafts
from eval.report.caveats import caveats, with_caveats
from eval.report.engine import engine_report, print_engine_report, write_engine_report
from eval.report.provenance import is_on, run_report
from eval.served.measure import waves_of
from eval.stored import tested_runs, with_settings_of
from eval.verdict import exit_code

_LEAST_WAVES = 3


@dataclass
class Replayed:
    """Holds the prompts to send to the engine and, if a run recorded them, our own loop's results at `depth`."""

    prompts: list[Prompt]
    summary: dict[str, Any]
    depth: int | None = None
    runs: list[Decoded] = field(default_factory=list)


def _prompts(config: Config, draft: str | None) -> tuple[Config, Replayed]:
    """Return the config and prompts to use. With no prompts set, the draft's run supplies them and unset settings."""
    folder, report = run_report(draft) if draft else (None, {})
    if config.eval.path or config.data.path or folder is None:
        data = Inputs(config).read_test_data()
        return config, Replayed([conversation.prompt for conversation in data.splits.test], data.summary)
    runs, config = tested_runs(folder, config), with_settings_of(report, config)
    sampling, length = Sampling(**report["sampling"]), report["max_new_tokens"]
    is_chain = not any(map(report.get, ("nodes", "min_confidence", "block_verification", "alone")))
    is_same = not overridden("target") or is_on(report, Inputs(config).source)
    holds = is_chain and is_same and (config.sampling, config.eval.max_new_tokens) == (sampling, length)
    summary = {"format_version": FORMAT_VERSION, "read": len(runs), "kept": len(runs), "rejected": {}}
    return config, Replayed(
        [tuple(run.prompt_ids) for run in runs], summary, report.get("loop", report)["depth"] if holds else None, runs
    )


def _measure(servers: Sequence[Server], prompts: Sequence[Prompt], concurrency: int) -> list[list[Wave]]:
    """Send every wave to each server, and return the results by server. They alternate going first, never overlap."""
    served: list[list[Wave]] = [[] for _ in servers]
    waves = waves_of(prompts, concurrency, _LEAST_WAVES)
    for server in servers:
        server.serve(waves[0][:concurrency], concurrency)  # A warm-up.
    for number, wave in enumerate(progress(f"Concurrency {concurrency}", waves)):
        for index in sorted(range(len(servers)), reverse=number % 2 == 1):
            served[index].append(servers[index].serve(wave, concurrency))
    return served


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
    slots, asked = min(server.slots() for server in servers), sorted({1, *concurrency})
    if asked[-1] > slots:
        effect = f"so higher levels of concurrency are left out. Raise its {servers[0].slots_flag}."
        log.warning("Warning: a server has %d slots, %s", slots, effect)
    return [count for count in asked if count <= slots]


def _predicted(inputs: Inputs, draft: str | None, replayed: Replayed, depth: int) -> list[Decoded]:
    if draft is None or replayed.depth == depth:
        return replayed.runs if draft else []
    log.info("Decoding the same prompts here, at the engine's depth of %d.", depth)
    bench = replace(inputs.bench, min_confidence=0.0, block_verification=False)
    return bench.count(bench.decoder(load_draft(draft, bench.target), depth), replayed.prompts, "Predicting")


def measure(config: Config) -> int:
    """Measure the engine at each concurrency, write and print the report, and return the exit code."""
    require(not config.serve.launch, "eval.engine measures a running server. For serve.launch, use eval.run.")
    require(config.server.url, "No server is set. Pass server.url=http://localhost:8000, the one with the draft.")
    require(ranks.replicas() == 1, "Start eval.engine without torchrun, or with as many ranks as target.shards.")
    config, drafts = open_drafts(config) if config.draft else (config, [])
    require(len(drafts) <= 1, "A server has one draft. Pass that one as draft=<folder>.")
    draft = next(iter(drafts), None)
    config, replayed = _prompts(config, draft)
    urls = list(filter(None, (config.server.url, config.serve.baseline_url)))
    found = [connect(url, config.server, config.serve.engine) for url in urls]
    engine = found[0][0]
    require(found[-1][0] == engine, f"The servers are {engine} and {found[-1][0]}. The baseline needs the same engine.")
    server: Any = engines()[engine].server
    servers = [server(client, config.sampling, config.eval.max_new_tokens, config.seed) for _, client in found]
    with locked(run_folder(config, f"engine-{engine}"), replayed.summary) as folder:
        if config.dry_run:
            return 0
        ranks.on_main(lambda: _require_roles(servers, replayed.prompts))
        counts = ranks.on_main(lambda: _levels(config.serve.concurrency, servers))
        levels = ranks.on_main(lambda: {count: _measure(servers, replayed.prompts, count) for count in counts})
        is_told = overridden("eval.depths") and len(config.eval.depths) == 1
        depth = config.eval.depths[0] if is_told else servers[0].depth(levels[1][0])
        setting = {"engine": engine, "draft": draft, "depth": depth, "sampling": asdict(config.sampling)}
        setting["target"] = {"model": config.target.model, "revision": config.target.revision}
        setting["max_new_tokens"] = config.eval.max_new_tokens
        predicted = _predicted(inputs := Inputs(config), draft, replayed, depth)
        report = engine_report(setting, levels, predicted, config.eval.min_speedup)
        with suppress(UserError):  # A serving host may have no copy of the target, and needs none for the rest.
            tested = inputs.source, inputs.renderer, drafts, replayed.prompts
            report = with_caveats(report, caveats(replayed.summary, config.sampling, *tested))
        ranks.on_main(lambda: _finish(folder, report, levels[1][0]))
        return exit_code(report)


def _finish(folder: Path, report: dict[str, Any], waves: list[Wave]) -> None:
    write_engine_report(folder, report, waves)
    print_engine_report(report, folder)


def main() -> None:
    run_command(measure)


if __name__ == "__main__":
    main()
