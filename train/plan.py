"""`draftsmith plan` forecasts, before training, a draft's speedup on this target and device, and the run's cost."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config
from conf.sources import SELF, local_files
from distill import Document, UserError, first_line, log, require
from distill.data import Conversation, Limits, held_out_count, only_test
from distill.drafters import Recipe, shipped_families
from distill.drafters.loading import NATIVE, has_native, load_draft
from distill.files import FORMAT_VERSION, as_private_as
from distill.findings import announce
from distill.run import RunFolder, ranks
from eval.conditions import describe_setting
from eval.costs import RoundCosts, loop_costs, pass_costs
from eval.inputs import Inputs
from eval.judges import Judge, open_judge
from eval.measure import Bench
from eval.prompts import known_findings, read_section
from eval.report.plan import plan_lines, plan_tables
from eval.report.tables import print_tables
from eval.report.verdict import exit_code
from eval.select import Lineup, compare
from eval.typical import build_untrained, typical_documents
from train.build import engine_findings, require_trainable
from train.forecast import TypicalWork, forecast_run, sample_prompts, step_cost

REPEATS = 15  # Of each timed round.
_FREE_PROMPTS = 4


def run_plan(config: Config) -> dict[str, Any]:
    """Make the plan, write and print it, and return it. A dry run only checks the inputs, and returns no figures."""
    require(ranks.replicas() == 1, "The plan times one copy of the target. Start as many ranks as target.shards.")
    require(config.features.mode != "server", "The plan times the target here. Unset features.mode=server.")
    run = RunFolder(run_folder(config, "plan"))
    with as_private_as(local_files(config)):
        inputs = Inputs(config)
        require_trainable(inputs)
        inputs, conversations, count = _read_sample(inputs)
        judge = open_judge(inputs, run.path)
        if config.dry_run:
            return {}
        with run.locked():
            judge.rehearse(conversations)
            plan = measure_plan(judge, conversations, count)
            plan |= judge.plan(conversations, plan["reply_tokens"])
            if ranks.is_main():
                run.write("plan.json", plan)
                print_tables(plan_tables(plan), plan_lines(plan, run.path))
            return plan


def measure_plan(judge: Judge, conversations: Sequence[Conversation], count: int) -> dict[str, Any]:
    """Time each part of decoding and training on some conversations, and forecast a run on `count` prompts."""
    inputs = judge.inputs
    config = inputs.config
    bench = inputs.bench
    log.info("Writing a few replies, to see how long they are.")
    tested, trained = typical_documents(bench, conversations, config.reply_tokens, batch_size=config.replies.batch_size)
    tokens = len(tested.reply)
    log.info("Timing a training step, each family's rounds, and the target's passes.")
    step = step_cost(inputs, [trained])
    costs, refused = _family_costs(config.drafter, bench, config.eval.depths, document=tested)
    batches = [1 << power for power in range(config.plan.max_batch.bit_length())]
    widths = sorted({1, 16, *(depth + 1 for depth in config.eval.depths)})
    passes = pass_costs(bench.target, widths, batches, context=len(tested.prompt) + tokens // 2)

    def row(name: str, depth: int) -> dict[str, Any]:
        own = costs[name]
        forecasts = [
            {
                "accept_length": length,
                "speedup": own.speedup(depth, length, tokens),
                "stops_paying": own.stops_paying(depth, length, passes),
            }
            for length in dict.fromkeys(config.plan.accept_lengths)
            if length <= depth + 1
        ]
        break_even = own.break_even(depth, tokens)
        return {
            "drafter": name,
            "depth": depth,
            "seconds": own.record(depth),
            "break_even": break_even,
            "at": forecasts,
        }

    chosen = next(iter(costs))
    plan = {
        "format_version": FORMAT_VERSION,
        **describe_setting(inputs),
        "prompt_tokens": len(tested.prompt),
        "reply_tokens": tokens,
        "min_confidence": bench.min_confidence,
        "drafter": chosen,
        "accept_lengths": config.plan.accept_lengths,
        "passes": [{"batch": b, "width": w, "seconds": s} for b in passes for w, s in passes[b].items()],
        "drafts": [row(name, depth) for name in costs for depth in config.eval.depths],
        "refused": refused,
    }
    if inputs.native:
        plan["free"] = _free_drafts(bench, inputs.native, config.eval.depths, prompts=conversations)
    work = TypicalWork(trained, count, step=step, costs=costs[chosen], tested_tokens=tokens)
    return plan | {"run": forecast_run(judge, work)}


def _free_drafts(bench: Bench, head: str, depths: Sequence[int], prompts: Sequence[Conversation]) -> list[Any]:
    """Measure what a trained draft has to beat: the target's own head at its best depth, and prompt lookup."""
    log.info("Decoding a few prompts with the target's native head, and with prompt lookup.")
    head_alone = {NATIVE: load_draft(head, bench.target)}
    comparison = compare(bench, Lineup(head_alone, depths, lookup=True), prompts[:_FREE_PROMPTS], label="Decoding")
    return [comparison.ranking()[0], comparison.lookup_row()]


def _family_costs(
    chosen: Recipe, bench: Bench, depths: Sequence[int], document: Document
) -> tuple[dict[str, RoundCosts], dict[str, str]]:
    """Time the run's draft, then the other families at their defaults. Return the costs, and why any was left out."""

    def time_rounds(recipe: Recipe) -> RoundCosts:
        gc.collect()  # Frees the previous draft, so that only one is in memory.
        draft = build_untrained(recipe, bench.target, document).prepare_for_inference()
        return loop_costs(bench, draft, depths, document=document, repeats=REPEATS)

    traits = vars(type(chosen)).get("family_traits")  # A subclass that only inherits traits goes by its own name.
    own = traits.family if traits else type(chosen).__name__
    costs = {own: time_rounds(chosen)}
    refused = {}
    for name, (family, kind) in shipped_families().items():
        try:
            if name != own and (not kind.native or has_native(bench.target.pretrained)):
                costs[name] = time_rounds(family())
        except (UserError, torch.OutOfMemoryError) as error:
            refused[name] = first_line(error)
    return costs, refused


def _read_sample(inputs: Inputs) -> tuple[Inputs, list[Conversation], int]:
    """Return the inputs with the traffic's sampling, a sample of the prompts, and how many the run would train on."""
    config = inputs.config
    require(config.data.path or config.eval.path, "No prompts are set. Pass a few as data.path=<file or hub data set>.")
    if config.data.path == SELF:  # Bundled short requests stand in for the prompts that the target would write.
        reading = read_section(Inputs(replace(config, data=replace(config.data, path="bundled:python_tasks"))), "data")
    else:
        reading = read_section(inputs, "data" if config.data.path else "eval")
    data = only_test(reading, Limits(test=1))
    inputs.enable_vision_if_needed(data)
    inputs = inputs.with_traffic(data.summary)
    announce([*known_findings(inputs, data.summary), *engine_findings(inputs)])
    conversations = reading.conversations
    available = len(conversations) - 2 * held_out_count(len(conversations))
    count = config.data.limit if config.data.path == SELF else min(available, config.data.limit or available)
    return inputs, sample_prompts(conversations), config.plan.prompts or count or available


def main() -> None:
    run_command(lambda config: exit_code(run_plan(config)))


if __name__ == "__main__":
    main()
