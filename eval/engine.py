"""`python -m eval.engine`: the measurement again, through a running vLLM, SGLang or llama.cpp server."""

import itertools
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from conf import ranks
from conf.entry import overridden, run_command
from conf.runs import open_measurement
from conf.schema import Config, EvalConfig
from distill.data.conversation import Prompt
from distill.drafters.loading import load_draft
from distill.errors import UserError, require
from distill.progress import progress
from distill.sampling import Sampling
from eval.decode import Decoded
from eval.inputs import FORMAT_VERSION, load_bench, open_target, read_test_data
from eval.report.engine import engine_report, print_engine_report, write_engine_report
from eval.report.provenance import is_on, run_report
from eval.run import drafts_of, with_target_of
from eval.serving.servers import SERVERS, Server, connect
from eval.serving.waves import Wave
from eval.verdict import exit_code

log = logging.getLogger(__name__)

_LEAST_WAVES = 3


@dataclass
class Replayed:
    """The prompts, and what our own loop made of them at `depth`, if a run has recorded that."""

    prompts: list[Prompt]
    summary: dict[str, Any]
    depth: int | None = None
    runs: list[Decoded] = field(default_factory=list)


def _prompts(config: Config, draft: str | None) -> tuple[Config, Replayed]:
    """With no prompts set, those that the draft's run was tested on, and its settings where none are given."""
    folder, report = run_report(draft) if draft else (None, {})
    if config.eval.path or config.data.path or folder is None:
        data = read_test_data(config, open_target(config))
        return config, Replayed([conversation.prompt for conversation in data.splits.test], data.summary)
    try:
        rows = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
        runs = [Decoded(row["prompt_ids"], row["output_ids"], row["rounds"]) for row in rows]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / 'samples.jsonl'} is damaged. Pass the prompts as eval.path.") from None
    runs = runs[: config.eval.limit] if overridden("eval.limit") else runs
    sampling, length = Sampling(**report["sampling"]), report["max_new_tokens"]
    if config.sampling == Sampling() and not overridden("sampling"):
        config = replace(config, sampling=sampling)
    if config.eval.max_new_tokens == EvalConfig.max_new_tokens and not overridden("eval.max_new_tokens"):
        config = replace(config, eval=replace(config.eval, max_new_tokens=length))
    is_chain = not (report.get("nodes") or report["min_confidence"] or report.get("block_verification"))
    is_same = not overridden("target") or is_on(report, open_target(config))
    holds = is_chain and is_same and (config.sampling, config.eval.max_new_tokens) == (sampling, length)
    summary = {"format_version": FORMAT_VERSION, "read": len(runs), "kept": len(runs), "rejected": {}}
    return config, Replayed([tuple(run.prompt_ids) for run in runs], summary, report["depth"] if holds else None, runs)


def _waves(prompts: Sequence[Prompt], concurrency: int) -> list[list[Prompt]]:
    """Twice as many requests as run at once, so that most of a wave is at full load. Prompts repeat to fill them."""
    size = 1 if concurrency == 1 else 2 * concurrency
    count = len(prompts) if concurrency == 1 else max(_LEAST_WAVES, math.ceil(len(prompts) / size))
    endless = itertools.cycle(prompts)
    return [list(itertools.islice(endless, size)) for _ in range(count)]


def _measure(servers: Sequence[Server], prompts: Sequence[Prompt], concurrency: int) -> list[list[Wave]]:
    """The servers take turns at going first, and never work at the same time."""
    served: list[list[Wave]] = [[] for _ in servers]
    waves = _waves(prompts, concurrency)
    for server in servers:
        server.serve(waves[0][:concurrency], concurrency)  # A warm-up.
    for number, wave in enumerate(progress(f"Concurrency {concurrency}", waves)):
        for index in sorted(range(len(servers)), reverse=number % 2 == 1):
            served[index].append(servers[index].serve(wave, concurrency))
    return served


def _require_roles(servers: Sequence[Server], prompts: Sequence[Prompt]) -> None:
    """Several prompts, since a reply may end before its first round."""
    drafts = any(servers[0].serve([prompt]).counters.proposed for prompt in prompts[:8])
    require(
        drafts,
        f"{servers[0].client.root} drafted no token, so speculation is off there. "
        "Start it with the command in the draft's README.md, and see its log.",
    )
    for baseline in servers[1:]:
        plain = not baseline.serve(prompts[:2]).counters.proposed
        require(plain, f"serve.baseline_url, {baseline.client.root}, speculates too. Start it without a draft.")


def _levels(config: Config, servers: Sequence[Server]) -> list[int]:
    """Only a request that runs alone has counters of its own, so 1 is always among them."""
    slots, asked = min(server.slots() for server in servers), sorted({1, *config.serve.concurrency})
    if asked[-1] > slots:
        log.warning(
            "Warning: a server has %d slots, so higher levels of concurrency are left out. Raise its -np.", slots
        )
    return [count for count in asked if count <= slots]


def _predicted(config: Config, draft: str | None, replayed: Replayed, depth: int) -> list[Decoded]:
    if draft is None or replayed.depth == depth:
        return replayed.runs if draft else []
    log.info("Decoding the same prompts here, at the engine's depth of %d.", depth)
    bench = replace(load_bench(config, open_target(config)), min_confidence=0.0, block_verification=False)
    return bench.count(bench.arm(load_draft(draft, bench.target), depth), replayed.prompts, "Predicting")


def measure(config: Config) -> int:
    require(config.server.url, "No server is set. Pass server.url=http://localhost:8000, the one with the draft.")
    require(ranks.replicas() == 1, "Start eval.engine without torchrun, or with as many ranks as target.shards.")
    drafts = drafts_of(config) if config.draft else []
    require(len(drafts) <= 1, "A server has one draft. Pass that one as draft=<folder>.")
    draft = next(iter(drafts), None)
    config, replayed = _prompts(with_target_of(drafts, config), draft)
    urls = list(filter(None, (config.server.url, config.serve.baseline_url)))
    found = [connect(url, config.server, config.serve.engine) for url in urls]
    engine = found[0][0]
    require(found[-1][0] == engine, f"The servers are {engine} and {found[-1][0]}. The baseline needs the same engine.")
    servers = [SERVERS[engine](client, config.sampling, config.eval.max_new_tokens, config.seed) for _, client in found]
    with open_measurement(config, f"engine-{engine}", replayed.summary) as folder:
        if config.dry_run:
            return 0
        ranks.on_main(lambda: _require_roles(servers, replayed.prompts))
        counts = ranks.on_main(lambda: _levels(config, servers))
        levels = ranks.on_main(lambda: {count: _measure(servers, replayed.prompts, count) for count in counts})
        is_told = overridden("eval.depths") and len(config.eval.depths) == 1
        depth = config.eval.depths[0] if is_told else servers[0].depth(levels[1][0])
        setting = {
            "engine": engine,
            "draft": draft,
            "depth": depth,
            "target": {"model": config.target.model, "revision": config.target.revision},
            "sampling": asdict(config.sampling),
            "max_new_tokens": config.eval.max_new_tokens,
        }
        report = engine_report(setting, levels, _predicted(config, draft, replayed, depth), config.eval.min_speedup)
        ranks.on_main(lambda: _finish(folder, report, levels[1][0]))
        return exit_code(report)


def _finish(folder: Path, report: dict[str, Any], waves: list[Wave]) -> None:
    write_engine_report(folder, report, waves)
    print_engine_report(report, folder)


def main() -> None:
    run_command(measure)


if __name__ == "__main__":
    main()
