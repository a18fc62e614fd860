"""Plans, tunes and tests a draft in the engine of `serve.launch`, for each of several files of one target.

It does what `eval.plan` and `eval.run` do in the engine, and leaves out their measurements in our own loop. The plan
and the tuning share the first timing of the draft's rounds. `--fill 1` halves the test's waves above concurrency 1.
"""

import argparse
from dataclasses import replace

from bench.common import run_benchmark, show
from conf.runs import run_folder
from conf.schema import Config
from distill import digest, require, write_json
from eval.inputs import Inputs, open_drafts
from eval.report.record import engine_fields
from eval.served.levels import FILL
from eval.served.session import Session
from eval.stats import Estimate
from eval.verdict import describe_speculation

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
    splits = Inputs(config).read_test_data().splits
    tuning = [each.prompt for each in splits.selection]
    for model in options.models.split() or [config.serve.model]:
        own = folder / digest(model)[:10]
        session = Session(Inputs(replace(config, serve=replace(config.serve, model=model))), own)
        plan = session.plan(tuning[: config.select.timed_limit], config.eval.max_new_tokens, drafts[0])
        found = engine_fields(session.test(session.tune(drafts, tuning), {}, tuning, splits.test, options.fill))
        write_json(own / "result.json", found | {"plan": plan})
        rows = [
            [
                *(row["concurrency"], row["baseline"]["tokens_per_second"], describe_speculation(best)),
                *(best["accept_length"], Estimate(**best["speedup"]), "That" if row["draft"] else "No draft"),
                f"{'Yes' if forecast['can_pay'] else 'No'}, {forecast['best']['speedup']:.2f}x",
            ]
            for row, forecast in zip(found["concurrency"], plan["concurrency"], strict=True)
            for best in [row["best_draft"]]
        ]
        show(model or session.inputs.pretrained.name, _COLUMNS, rows)


if __name__ == "__main__":
    run_benchmark(measure, models="", fill=FILL)
