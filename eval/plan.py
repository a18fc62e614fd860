"""`python -m eval.plan` forecasts, before training, a draft's speedup on this target and device, and the run's cost."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config
from conf.sources import SELF, local_files
from distill import Document, UserError, first_line, log, require, write_json
from distill.data import Conversation
from distill.data.splits import Limits, only_test
from distill.drafters import Recipe, shipped_families
from distill.drafters.loading import NATIVE, load_draft
from distill.files import as_private_as
from distill.findings import announce
from distill.run import locked, ranks
from eval.conditions import setting
from eval.costs import RoundCost, pass_costs, round_costs, stops_paying, typical_documents, untrained
from eval.inputs import Inputs
from eval.measure import Bench
from eval.report.display import print_tables
from eval.report.words import plan_lines, plan_tables
from eval.select import Comparison
from eval.served.session import Session
from eval.verdict import exit_code
from train.forecast import no_engine, run_budget, step_cost
from train.inputs import TrainingInputs

FORMAT_VERSION = 1
REPEATS = 15  # Of each timed round.
_FREE_PROMPTS = 4


def measure_plan(
    inputs: TrainingInputs,
    conversations: Sequence[Conversation],
    count: int,
    engine: Callable[[Config], float] = no_engine,
) -> dict[str, Any]:
    """Time each part of decoding and training on some conversations, and forecast a run on `count` prompts."""
    config = inputs.config
    bench = inputs.bench
    target = inputs.target
    log.info("Writing a few replies, to see how long they are.")
    tested, trained = typical_documents(bench, conversations, config.reply_tokens, config.replies.batch_size)
    log.info("Timing a training step, each family's rounds, and the target's passes.")
    step = step_cost(inputs, [trained])
    costs, refused = _family_costs(config.drafter, bench, config.eval.depths, tested)
    batches = [1 << power for power in range(config.plan.max_batch.bit_length())]
    widths = sorted({1, 16, *(depth + 1 for depth in config.eval.depths)})
    passes = pass_costs(target, widths, batches, len(tested.prompt) + len(tested.reply) // 2)

    def row(name: str, cost: RoundCost) -> dict[str, Any]:
        batch = {n: stops_paying(cost, n, passes) for n in config.plan.accept_lengths if n <= cost.depth + 1}
        return {
            "drafter": name,
            "depth": cost.depth,
            "seconds": {part: getattr(cost, part) for part in ("round", "draft", "start", "plain", "prefill")},
            "break_even": cost.break_even,
            "at": [{"accept_length": n, "speedup": cost.speedup(n), "stops_paying": b} for n, b in batch.items()],
        }

    chosen = next(iter(costs))
    return {
        "format_version": FORMAT_VERSION,
        **setting(bench),
        "prompt_tokens": len(tested.prompt),
        "reply_tokens": len(tested.reply),
        "min_confidence": bench.min_confidence,
        "drafter": chosen,
        "accept_lengths": config.plan.accept_lengths,
        "passes": [{"batch": b, "width": w, "seconds": s} for b in passes for w, s in passes[b].items()],
        "drafts": [row(name, cost) for name, own in costs.items() for cost in own],
        "refused": refused,
        **({"free": _free_drafts(bench, inputs.native, config.eval.depths, conversations)} if inputs.native else {}),
        "run": run_budget(config, target, trained, count, step, costs[chosen], engine),
    }


def _free_drafts(bench: Bench, head: str, depths: Sequence[int], prompts: Sequence[Conversation]) -> list[Any]:
    """Measure what a trained draft has to beat: the target's own head at its best depth, and prompt lookup."""
    log.info("Decoding a few prompts with the target's native head, and with prompt lookup.")
    head_alone = {NATIVE: load_draft(head, bench.target)}
    comparison = Comparison.run(bench, head_alone, depths, prompts[:_FREE_PROMPTS], "Decoding", lookup=True)
    return [comparison.ranking()[0], comparison.lookup_row()]


def _family_costs(
    chosen: Recipe, bench: Bench, depths: Sequence[int], document: Document
) -> tuple[dict[str, list[RoundCost]], dict[str, str]]:
    """Time the run's draft, then the other families at their defaults. Return the costs, and why any was left out."""

    def measured(recipe: Recipe) -> list[RoundCost]:
        gc.collect()  # Frees the previous draft, so that only one is in memory.
        draft = untrained(recipe, bench.target, document).prepare_for_inference()
        return round_costs(bench, draft, depths, document, REPEATS)

    traits = vars(type(chosen)).get("family_traits")  # A subclass that only inherits traits goes by its own name.
    own = traits.family if traits else type(chosen).__name__
    costs = {own: measured(chosen)}
    refused = {}
    for name, (family, kind) in shipped_families().items():
        try:
            if name != own and (not kind.native or family.ships_with(bench.target.pretrained)):
                costs[name] = measured(family())
        except (UserError, torch.OutOfMemoryError) as error:
            refused[name] = first_line(error)
    return costs, refused


def _sample(inputs: TrainingInputs) -> tuple[list[Conversation], int]:
    """Return a sample of the prompts, and an estimate of how many the run would train on."""
    config = inputs.config
    require(config.data.path or config.eval.path, "No prompts are set. Pass a few as data.path=<file or hub data set>.")
    data = config.data
    if data.path == SELF:  # Bundled short requests stand in for the prompts that the target would write.
        data = replace(data, path="bundled:python_tasks")
    reader = inputs if data is config.data else Inputs(replace(config, data=data))
    reading = reader.read_section("data" if data.path else "eval")
    sample = only_test(reading, Limits(test=1))
    inputs.expect(sample)
    inputs.follow_traffic(sample.summary)
    announce(inputs.findings(sample.summary))
    everything = reading.conversations
    available = len(everything) - min(2000, len(everything) // 10)
    count = data.limit if config.data.path == SELF else min(available, data.limit or available)
    return list(everything[:: max(1, len(everything) // 64)]), config.plan.prompts or count or available


def run_plan(config: Config) -> dict[str, Any]:
    """Make the plan, write and print it, and return it. A dry run only checks the inputs, and returns no figures."""
    require(ranks.replicas() == 1, "The plan times one copy of the target. Start as many ranks as target.shards.")
    require(config.features.mode != "server", "The plan times the target here. Unset features.mode=server.")
    with as_private_as(local_files(config)):
        return _plan(TrainingInputs(config))


def _plan(inputs: TrainingInputs) -> dict[str, Any]:
    config = inputs.config
    inputs.check()
    session = Session(inputs, run_folder(config, "plan")) if config.serve.launch else None
    conversations, count = _sample(inputs)
    if config.dry_run:
        return {}
    with locked(run_folder(config, "plan")) as folder:
        prompts = [conversation.prompt for conversation in conversations]
        if session:
            session.check(prompts)
        result = measure_plan(inputs, conversations, count, session.forecast if session else no_engine)
        if session:
            result["served"] = session.plan(prompts, result["reply_tokens"])
        if ranks.is_main():
            write_json(folder / "plan.json", result)
            print_tables(plan_tables(result), plan_lines(result, folder))
        return result


def main() -> None:
    run_command(lambda config: exit_code(run_plan(config)))


if __name__ == "__main__":
    main()
