"""Lays a result out as report.json and samples.jsonl. No other code decides their fields."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from distill import redacted, strip_marks
from distill.data import Conversation
from distill.files import FORMAT_VERSION
from distill.findings import distinct
from distill.marks import prompt_record
from distill.run.origin import fingerprint_of
from eval.counts import paired_changes
from eval.decode import Decoded
from eval.report import figures
from eval.report.engine import pays
from eval.report.verdict import with_verdict
from eval.report.view import OUR_LOOP, Record
from eval.result import INCUMBENT, ByReplay, Diagnosis, InEngine, InLoop, Result
from eval.served.levels import Served, ServedLevel
from eval.stats import accept_length, acceptance, totals

_ACCEPT_LENGTH = {
    "accept_length": "Tokens emitted per verification by the target, its own token included, pooled over all rounds, "
    "with each prompt weighted by the traffic that it stands for. The prefill's token is in no round."
}
_LOOP_DEFINITIONS = {
    "accept_lengths.mean_of_prompts": "The mean of each reply's own accept length.",
    "accept_lengths.with_prefill_token": "All reply tokens over the rounds, as SGLang counts.",
    "acceptance_rate": "Accepted tokens over drafted tokens, as llama.cpp counts.",
    "positions.conditional": "Of the rounds that accepted all before this position and had a token for it, the share "
    "that accepted it too.",
    "positions.cumulative": "The share of all rounds that accepted this position, as vLLM counts.",
    "speedup": "Plain decoding's wall time per token over the draft's, prefill included, at batch size 1, weighted "
    "like the accept length, with a paired 95% interval over conversations.",
    "cold_speedup": "The same if every request had read the prefix that it shares, which `speedup` takes as cached.",
    "decode_only_speedup": "The same without the prefill and its token.",
    "seconds": "prefill: the target's and the draft's reading of the prompt. draft: proposing. verify: the target's "
    "passes and head. rest: the acceptance rule, the cache's upkeep and the loop.",
    "loops": "Replies in which a span stands at least three times in a row, over at least 32 tokens.",
}
_TUNED_DEFINITIONS = {
    "speedup": "The engine's tokens per second with the chosen setting over those without a draft, prefill and HTTP "
    "included, at the highest concurrency, weighted like the accept length, with a paired 95% interval over waves of "
    "requests. `loop` has the figure for Draftsmith's own loop at batch size 1.",
    "seconds_per_token": "Per-user latency: the mean over requests of their wall time, prefill included, per token.",
}
_MISS_DEFINITIONS = {
    "misses": "Why rounds ended at a rejected token, by a replay of the draft's chain along the test replies. A kind's "
    "`accept_length` is what the draft would reach if it never missed such a token.",
    "ceiling": "The accept length at this depth if only the target's near ties were missed.",
}
_HEADLINE = ("accept_length", "depth", "speedup", "cold_speedup", "decode_only_speedup")
_RATES = ("requests", "predicted_accept_length", "tokens_per_second", "baseline_tokens_per_second", "speculative")


def report_of(result: Result, min_speedup: float | None) -> Record:
    """Return the content of report.json, with its verdict."""
    findings = distinct(result.findings)
    report: Record = {"format_version": FORMAT_VERSION, **dict.fromkeys((*_HEADLINE, "identical_outputs"))}
    report["prompts"] = len(result.prompts)
    report["conversations"] = len({each.group for each in result.prompts})
    report["prefix_share"] = _prefix_share(result.prompts)
    report["findings"] = list(map(asdict, findings))
    report["warnings"] = [finding.text for finding in findings]
    report |= {"misses": [], "outlook": []}
    report["prompts_trained_on"] = result.prompts_trained_on
    report |= asdict(result.conditions)
    definitions = dict(_ACCEPT_LENGTH)
    if result.loop:
        report |= _loop_fields(result.loop)
        definitions |= _LOOP_DEFINITIONS
    if result.replay:
        report |= _replay_fields(result.replay, report["draft"])
    if result.engine and result.engine.is_tuned:
        report["loop"] = {key: report[key] for key in _HEADLINE}
        report["tuned_on_test"] = result.tuned_on_test
        definitions |= _TUNED_DEFINITIONS
    if result.engine:
        report |= engine_fields(result.engine)
    if result.diagnosis:
        report |= _diagnosis_fields(result.diagnosis, report.get(INCUMBENT))
        definitions |= _MISS_DEFINITIONS
    if result.outlook:
        report |= {"outlook": list(map(asdict, result.outlook.forecasts)), "advice": result.outlook.advice}
    if result.selected:
        report["selection"] = result.selected.table
        report["checkpoint"] = result.selected.checkpoint
        report["tested_on"] = result.selected.tested_on
    if result.names:
        report["names"] = result.names
    if result.confirm_with:
        report["confirm_with"] = result.confirm_with
    report["definitions"] = definitions
    if row := report.get(INCUMBENT):  # With the draft's own weights, any difference in speed is noise.
        row["is_same"] = fingerprint_of(row["draft"]) == fingerprint_of(report["draft"])
    return dict(redacted(with_verdict(report, min_speedup)))


def _prefix_share(prompts: Sequence[Conversation]) -> float:
    shared = sum(each.weight * each.prefix for each in prompts)
    return shared and shared / sum(each.weight * len(each.prompt) for each in prompts)


def _diagnosis_fields(diagnosis: Diagnosis, incumbent: Record | None) -> Record:
    fields: Record = {"misses": list(map(asdict, diagnosis.misses)), "ceiling": diagnosis.ceiling}
    fields["replayed_accept_lengths"] = diagnosis.by_depth
    if incumbent and INCUMBENT in diagnosis.others:
        changes = paired_changes(diagnosis.counts, diagnosis.others[INCUMBENT])
        fields[INCUMBENT] = incumbent | {"by_counts": list(map(asdict, changes))}
    return fields


def _loop_fields(measured: InLoop) -> Record:
    comparison = measured.comparison
    ranking = comparison.ranking()
    runs = comparison.runs[comparison.winner]
    fields = {key: value for key, value in ranking[0].items() if key != "against_winner"}
    fields |= {"prompts": len(runs), "verdict_for": OUR_LOOP, "losslessness": None}
    if measured.differences is not None:
        pairs = zip(comparison.baseline, runs, strict=True)
        identical = sum(plain.output_ids == run.output_ids for plain, run in pairs)
        differences = list(map(asdict, measured.differences))
        fields["identical_outputs"] = identical
        fields["losslessness"] = {"compared": len(runs), "identical": identical, "differences": differences}
    if alone := comparison.alone_row():
        fields["alone"] = alone
    if measured.with_lookup:
        fields["with_lookup"] = measured.with_lookup
    return fields | {
        **acceptance(runs, comparison.winner.depth),
        "baseline": totals(comparison.baseline),
        "test": comparison.table(),
        "ranking": ranking,
        "lookup": comparison.lookup_row(),
        **comparison.rival_rows(),
        "slices": figures.slices(comparison),
        "rounds_by_context": figures.rounds_by_context(runs),
        "loops": figures.looping_replies(comparison),
        "examples": measured.examples,
    }


def _replay_fields(measured: ByReplay, draft: str) -> Record:
    rows = {
        depth: {"draft": draft, "depth": depth, "accept_length": accept_length(runs)}
        for depth, runs in measured.runs.items()
    }
    for depth, runs in measured.native_runs.items():
        rows[depth]["native_accept_length"] = accept_length(runs)
    return rows[measured.depth] | {"replayed": list(rows.values()), "prompts": len(measured.runs[measured.depth])}


def engine_fields(measured: InEngine) -> Record:
    rows = {level.concurrency: _level_row(level, measured.predicted) for level in measured.levels}
    level = measured.headline
    top = rows[level.concurrency]
    fields: Record = {"engine": measured.engine, "concurrency": list(rows.values()), "decode_only_speedup": None}
    fields["verdict_for"] = {"engine": measured.engine, "concurrency": level.concurrency}
    fields |= {key: top[key] for key in ("accept_length", "depth", "speedup", "cold_speedup")}
    if parts := measured.levels[0].by_adapter():
        fields["engine_adapters"] = [_adapter_row(name, part) for name, part in parts.items()]
    if not measured.is_tuned:
        return fields | {key: top[key] for key in _RATES} | {"per_prompt": _per_prompt(level, measured.predicted)}
    slower = (concurrency for concurrency, row in rows.items() if not pays(row))
    fields |= {key: top[key] for key in ("speculation", "command")}
    fields |= {"tuning": measured.tuning, "stops_paying": min(slower, default=None)}
    for role, served in level.rivals.items():
        fields[role] = _served_row(level, served) | {"against_winner": asdict(level.ratio(level.best, served))}
    return fields


def _adapter_row(name: str, level: ServedLevel) -> Record:
    speedup = level.plain and level.ratio(level.plain, level.best)
    return {
        "name": name,
        "prompts": len(level.requests),
        "accept_length": level.accept_length(level.best),
        "speedup": speedup and asdict(speedup),
        "slower": bool(speedup and speedup.below_one),
    }


def _level_row(level: ServedLevel, predicted: Sequence[Decoded]) -> Record:
    ours = {tuple(run.prompt_ids): run for run in predicted}
    requests = [each for wave in level.requests for each in wave]
    runs = [replace(ours[each.prompt], weight=each.weight) for each in requests if each.prompt in ours]
    cold = level.cold
    return _served_row(level, level.chosen) | {
        "cold_speedup": cold and cold.plain and asdict(cold.ratio(cold.plain, cold.chosen)),
        "cold_accept_length": cold and cold.accept_length(cold.chosen),
        "concurrency": level.concurrency,
        "waves": len(level.requests),
        "independent_waves": len(set(level.units)),
        "requests": len(requests),
        "predicted_accept_length": accept_length(runs) if runs else None,
        "baseline_tokens_per_second": level.plain and level.plain.tokens_per_second,
        "best_draft": _served_row(level, level.best),
        "baseline": level.plain and _served_row(level, level.plain),
    }


def _served_row(level: ServedLevel, served: Served) -> Record:
    waves = served.waves
    return {
        "draft": served.draft,
        "depth": served.depth,
        "speculation": served.speculation and asdict(served.speculation),
        "command": served.command,
        "accept_length": level.accept_length(served),
        "speedup": level.plain and asdict(level.ratio(level.plain, served)),
        "tokens_per_second": served.tokens_per_second,
        "seconds_per_token": served.seconds_per_token,
        "same_outputs": level.plain and sum(pair.plain == pair.speculative for pair in level.pairs(served)),
        "speculative": {
            "tokens": sum(wave.tokens for wave in waves),
            "rounds": sum(wave.rounds for wave in waves),
            "proposed": sum(wave.counters.proposed for wave in waves),
            "accepted": sum(wave.counters.accepted for wave in waves),
        },
    }


def _per_prompt(level: ServedLevel, predicted: Sequence[Decoded]) -> list[Record]:
    ours = {tuple(run.prompt_ids): run for run in predicted}
    rows = []
    for wave in level.chosen.waves:
        run = ours.get(wave.prompts[0])
        same = {"predicted_rounds": run and len(run.rounds), "same_output": run and run.output_ids == wave.outputs[0]}
        rows.append({"tokens": wave.tokens, "rounds": wave.rounds} | same)
    return rows


def samples_of(result: Result) -> Iterator[Record]:
    """Yield the lines of samples.jsonl: our loop's replies, or else the replayed ones, or else the engine's."""
    for index, row in enumerate(_replies_of(result)):
        yield row | {"replayed_rounds": result.diagnosis.counts[index].rounds} if result.diagnosis else row


def _replies_of(result: Result) -> Iterator[Record]:
    if result.loop:
        comparison = result.loop.comparison
        for index, (run, plain) in enumerate(zip(comparison.runs[comparison.winner], comparison.baseline, strict=True)):
            row = asdict(run) | prompt_record(run.prompt_ids, "prompt_ids")
            if index in result.loop.images:
                row |= {"prompt_ids": strip_marks(run.prompt_ids), "images": result.loop.images[index]}
            row |= {"baseline_seconds": plain.seconds, "baseline_prefill_seconds": plain.prefill_seconds}
            yield row | {"baseline_tokens": len(plain.output_ids)}
    elif result.replay:
        for run in result.replay.runs[result.replay.depth]:
            keys = "output_ids", "rounds", "conversation", "category", "source", "weight", "prefix_tokens"
            yield prompt_record(run.prompt_ids, "prompt_ids") | {key: getattr(run, key) for key in keys}
    elif result.engine:
        level = result.engine.headline
        for (request,), wave in zip(level.requests, level.chosen.waves, strict=True):
            row = prompt_record(request.prompt, "prompt_ids")
            row |= {"output_ids": wave.outputs[0], "rounds": None}  # Engines give sums.
            row |= {"verifications": wave.rounds, "engine": wave.counters._asdict(), "seconds": wave.seconds}
            yield row | {"conversation": request.group, "weight": request.weight, "prefix_tokens": request.prefix}
