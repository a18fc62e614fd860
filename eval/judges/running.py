"""Tests a draft in servers that the user has started, and holds their counts against our own loop's."""

from collections.abc import Sequence
from dataclasses import replace

from distill import Sampling, UserError, log
from distill.data import Conversation
from distill.drafters import load_draft
from distill.run import ranks
from distill.run.leaks import Unseen, drop_seen_prompts
from distill.run.origin import run_report, was_measured_on
from distill.targets import Pretrained
from eval.decode import Decoded
from eval.findings import count_findings, output_findings, repetition_findings
from eval.inputs import Inputs
from eval.judges.loop import LoopJudge
from eval.report.view import Report
from eval.result import Conditions, InEngine, Result
from eval.served.bench import RunningServers
from eval.served.levels import shared_prefixes
from eval.served.measure import measure_running
from eval.stored import tested_runs


def unseen_prompts(inputs: Inputs, drafts: Sequence[str], prompts: Sequence[Conversation]) -> Unseen:
    """Leave out the prompts that the drafts have trained on, if that can be told here."""
    try:
        return drop_seen_prompts(prompts, drafts, inputs.renderer)
    except UserError:  # A serving host may have no copy of the target.
        return Unseen(list(prompts), {}, [])


def judge_running(inputs: Inputs, servers: RunningServers, *, draft: str | None, unseen: Unseen) -> Result:
    """Measure the servers at each concurrency. `draft` names the one that they serve. Call it on all ranks."""
    config = inputs.config
    prompts = unseen.prompts
    is_depth_given = config.is_given("eval.depths") and len(config.eval.depths) == 1
    depth = config.eval.depths[0] if is_depth_given else None
    if config.eval.prefix_cache and servers.engine.names_caches:  # Another may hold these prompts' own text already.
        servers.prefixes = shared_prefixes(prompts)
    levels = ranks.on_main(
        lambda: measure_running(servers, prompts, config.serve.concurrency, draft=draft, depth=depth)
    )
    predicted = _decode_here(inputs, draft, prompts, depth=levels[0].best.depth) if draft else ()
    measured = InEngine(servers.engine.name, levels, predicted=predicted)
    conditions = Conditions(
        draft=draft,
        target={"model": config.target.model, "revision": config.target.revision},
        sampling=config.sampling,
        max_new_tokens=config.eval.max_new_tokens,
    )
    result = Result(conditions, prompts, engine=measured, prompts_trained_on=sum(unseen.trained_on.values()))
    return result.add_findings(
        *output_findings(measured, config.sampling, LoopJudge(inputs).scorer),
        *count_findings(result),
        *repetition_findings(measured, _open_if_present(inputs)),
    )


def _open_if_present(inputs: Inputs) -> Pretrained | None:
    try:
        return inputs.pretrained
    except UserError:
        return None


def _decode_here(inputs: Inputs, draft: str, prompts: Sequence[Conversation], *, depth: int) -> list[Decoded]:
    """Return our own loop's replies at the engine's depth: those that the draft's run recorded, if they hold."""
    folder, report = run_report(draft)
    if folder and _is_same_test(inputs, Report(report), depth):
        return tested_runs(folder, inputs.config)
    log.info("Decoding the same prompts here, at the engine's depth of %d.", depth)
    bench = replace(inputs.bench, min_confidence=0.0, block_verification=False, renderer=None)
    return bench.count(bench.decoder(load_draft(draft, bench.target), depth), prompts, "Predicting")


def _is_same_test(inputs: Inputs, report: Report, depth: int) -> bool:
    """Return whether a run's report is of these prompts and settings, with whole chains of this depth."""
    config = inputs.config
    if config.eval.path or config.data.path:
        return False
    if config.is_given("target") and not was_measured_on(report, inputs.pretrained):
        return False
    return (
        not any(report.get(key) for key in ("nodes", "min_confidence", "block_verification", "alone"))
        and report.own_headline["depth"] == depth
        and Sampling(**report["sampling"]) == config.sampling
        and report["max_new_tokens"] == config.eval.max_new_tokens
    )
