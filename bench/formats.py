"""Plans, tunes and tests a draft in the engine of `serve.launch`, for each of several files of one target.

It does what the plan and `draftsmith eval` do in the engine, and leaves out their measurements in our loop. The plan
and the tuning share the first timing of the draft's rounds. `--fill 1` halves the test's waves above concurrency 1.
"""

import argparse
from dataclasses import replace
from typing import Any

from bench.common import run_benchmark, show
from conf.runs import run_folder
from conf.schema import Config
from distill import digest, require, write_json
from eval.inputs import Inputs, open_drafts
from eval.judges import EngineJudge, LoopJudge
from eval.prompts import read_test_data
from eval.report.record import engine_fields
from eval.report.tables import describe_speculation
from eval.served.levels import FILL
from eval.stats import Estimate

_COLUMNS = (
    "Concurrency",
    "Plain tokens/s",
    "The draft's best setting",
    "Accept length",
    "Its speedup",
    "Chosen",
    "The plan",
)


def measure(config: Config, options: argparse.Namespace) -> None:
    require(config.serve.launch, "This benchmark runs in an engine. Set serve.launch=true and serve.engine.")
    config, drafts = open_drafts(config)
    folder = run_folder(config, "eval")
    splits = read_test_data(Inputs(config)).splits
    limit = config.select.timed_limit
    for model in options.models.split() or [config.serve.model]:
        own = folder / digest(model)[:10]
        inputs = Inputs(replace(config, serve=replace(config.serve, model=model)))
        judge = EngineJudge(LoopJudge(inputs), own)
        plan = judge.plan(splits.selection[:limit], config.eval.max_new_tokens, drafts[0])["served"]
        choice = judge.select({draft: draft for draft in drafts}, splits.selection, limit)
        found = engine_fields(judge.measure(choice, {}, splits, fill=options.fill))
        write_json(own / "result.json", found | {"plan": plan})
        rows = list(map(_row, found["concurrency"], plan["concurrency"]))
        show(model or inputs.pretrained.name, _COLUMNS, rows)


def _row(level: dict[str, Any], forecast: dict[str, Any]) -> list[object]:
    best = level["best_draft"]
    return [
        level["concurrency"],
        level["baseline"]["tokens_per_second"],
        describe_speculation(best),
        best["accept_length"],
        Estimate(**best["speedup"]),
        "That" if level["draft"] else "No draft",
        f"{'Yes' if forecast['can_pay'] else 'No'}, {forecast['best']['speedup']:.2f}x",
    ]


if __name__ == "__main__":
    run_benchmark(measure, models="", fill=FILL)
