"""Builds the report as a dictionary, and writes it as report.json and report.html, with samples.jsonl beside them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distill import atomic, image_key, unmarked, write_json, write_text
from distill.images import Images
from eval.measure import Bench
from eval.report import figures, provenance
from eval.report.display import render_page
from eval.select import Comparison
from eval.stats import acceptance, conversations, totals

FORMAT_VERSION = 1

DEFINITIONS = {
    "accept_length": "Tokens emitted per verification by the target, its own token included, pooled over all rounds. "
    "The prefill's token is in no round.",
    "accept_lengths.mean_of_prompts": "The mean of each reply's own accept length.",
    "accept_lengths.with_prefill_token": "All reply tokens over the rounds, as SGLang counts.",
    "acceptance_rate": "Accepted tokens over drafted tokens, as llama.cpp counts.",
    "positions.conditional": "Of the rounds that accepted all before this position and had a token for it, the share "
    "that accepted it too.",
    "positions.cumulative": "The share of all rounds that accepted this position, as vLLM counts.",
    "speedup": "Plain decoding's wall time per token over the draft's, prefill included, at batch size 1, with a "
    "paired 95% interval over conversations.",
    "decode_only_speedup": "The same without the prefill and its token.",
    "seconds": "prefill: the target's and the draft's reading of the prompt. draft: proposing. verify: the target's "
    "passes and head. rest: the acceptance rule, the cache's upkeep and the loop.",
    "loops": "Replies in which a span stands at least three times in a row, over at least 32 tokens.",
}


def build_report(bench: Bench, comparison: Comparison) -> dict[str, Any]:
    """Build the report on a comparison's winner. It lacks only the verdict, which `with_verdict` adds."""
    ranking, runs = comparison.ranking(), comparison.runs[comparison.winner]
    losslessness = figures.losslessness(bench.target, comparison.baseline, runs) if bench.sampling.greedy else None
    return {
        "format_version": FORMAT_VERSION,
        **{key: value for key, value in ranking[0].items() if key != "against_winner"},
        "prompts": len(runs),
        "conversations": len(conversations(runs)),
        "identical_outputs": losslessness and losslessness["identical"],
        **acceptance(runs, comparison.winner.depth),
        "baseline": totals(comparison.baseline),
        "test": comparison.table(),
        "ranking": ranking,
        "lookup": comparison.lookup_row(),
        **comparison.rival_rows(),
        **({"alone": alone} if (alone := comparison.alone_row()) else {}),
        "slices": figures.slices(comparison),
        "rounds_by_context": figures.by_context(runs),
        "loops": figures.looping(comparison),
        "losslessness": losslessness,
        "examples": figures.examples(bench.target.source.tokenizer, runs),
        **provenance.describe(bench, comparison),
        "definitions": DEFINITIONS,
    }


def write_samples(folder: Path, comparison: Comparison, images: Images | None = None) -> None:
    with atomic(folder / "samples.jsonl") as scratch, scratch.open("w") as samples:
        for run, plain in zip(comparison.runs[comparison.winner], comparison.baseline, strict=True):
            baseline = {f"baseline_{key}": getattr(plain, key) for key in ("seconds", "prefill_seconds")}
            row = asdict(run)
            if images and image_key(run.prompt_ids) is not None:
                row |= {"prompt_ids": unmarked(run.prompt_ids), "images": images.paths(run.prompt_ids)}
            samples.write(json.dumps(row | baseline | {"baseline_tokens": len(plain.output_ids)}) + "\n")


def write_report(folder: Path, report: dict[str, Any]) -> None:
    """Write report.html and then report.json, which goes last because it marks the run as finished."""
    write_text(folder / "report.html", render_page(report))
    write_json(folder / "report.json", report)
