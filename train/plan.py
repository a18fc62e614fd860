"""`draftsmith plan` forecasts, before training, a draft's speedup on this target and device, and the run's cost."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config
from conf.sources import local_files
from distill import Document, UserError, first_line, log, require
from distill.data import Conversation, mean_prefix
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
from eval.prompts import known_findings
from eval.report.plan import paper_lines, plan_lines, plan_tables, run_tables
from eval.report.tables import print_tables
from eval.report.verdict import exit_code
from eval.select import Lineup, compare
from eval.typical import build_untrained, typical_documents
from train.build import engine_findings, require_trainable
from train.derive import with_placement, with_recipe
from train.forecast import forecast_run
from train.paper.job import plan_on_paper
from train.rehearsal import rehearse_step
from train.sizes import RunSizes, read_sizes
from train.timing import TypicalWork, held_bytes, job_costs, step_cost

REPEATS = 15  # Of each timed round.
_FREE_PROMPTS = 4
_ON_PAPER = "To plan on paper, set: dry_run=true plan.device=h100 plan.devices=<count>"


def run_plan(config: Config) -> dict[str, Any]:
    """Make the plan, write and print it, and return it.

    A dry run plans on paper, for the GPUs that `plan.device` names. Without that key it only checks the inputs.
    """
    require(ranks.replicas() == 1, "The plan times one copy of the target. Start as many ranks as target.shards.")
    run = RunFolder(run_folder(config, "plan"))
    with as_private_as(local_files(config)):
        if config.plan.device or config.plan.devices:
            return _run_on_paper(config, run)
        inputs = with_placement(Inputs(config, ends_only=config.has_remote_layers))
        fault = (
            f"The plan times the target here, and features.mode={inputs.config.features.mode} leaves it to a server."
        )
        require(not inputs.ends_only, f"{fault} {_ON_PAPER}")
        require_trainable(inputs)
        sizes = read_sizes(inputs)
        inputs = with_recipe(inputs.with_traffic(sizes.summary), sizes.summary)
        announce([*known_findings(inputs, sizes.summary), *engine_findings(inputs)])
        judge = open_judge(inputs, run.path)
        if config.dry_run:
            log.info("The config and the prompts are sound. %s", _ON_PAPER)
            return {}
        with run.locked():
            judge.rehearse(sizes.sample)
            plan = measure_plan(judge, sizes)
            plan |= judge.plan(sizes.sample, plan["reply_tokens"])
            if ranks.is_main():
                run.write("plan.json", plan)
                print_tables(plan_tables(plan), plan_lines(plan, run.path))
            return plan


def _run_on_paper(config: Config, run: RunFolder) -> dict[str, Any]:
    require(config.dry_run, "plan.device and plan.devices are for a plan on paper. Add dry_run=true, or unset them.")
    require(ranks.count() == 1, "A plan on paper needs one process. Start it without torchrun.")
    plan = plan_on_paper(config)
    with run.locked():
        run.write("plan.json", plan)
    print_tables(run_tables(plan), paper_lines(plan, run.path))
    return plan


def measure_plan(judge: Judge, sizes: RunSizes) -> dict[str, Any]:
    """Time each part of decoding and training on a sample of the prompts, and forecast the whole run."""
    inputs = judge.inputs
    config = inputs.config
    conversations = sizes.sample
    bench = inputs.bench
    target_bytes = held_bytes(bench.target.runtime.device)
    room = target_bytes + bench.target.runtime.free_memory()
    log.info("Writing a few replies, to see how long they are.")
    tested, trained = typical_documents(bench, conversations, config.reply_tokens, batch_size=config.replies.batch_size)
    tokens = len(tested.reply)
    log.info("Timing a training step, each family's rounds, and the target's passes.")
    rehearse_step(inputs, sizes.summary)  # On a GPU, the peak of memory is then that of the run's worst step.
    step = step_cost(inputs, [trained])
    prefix = mean_prefix(conversations)
    costs, refused = _family_costs(config.drafter, bench, config.eval.depths, document=tested, prefix=prefix)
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
        "prefix_tokens": prefix,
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
    longest = max(len(each.prompt) for each in conversations)
    work = TypicalWork(trained, tested, sizes.count * config.replies_per_prompt, step=step, rounds=costs[chosen])
    work = replace(work, target_bytes=target_bytes, longest_prompt=longest, prefix=prefix)
    run_costs = job_costs(config, bench.target, work)
    return plan | forecast_run(sizes.apply(config), run_costs, sizes.count, engine=judge.extra_seconds, room_bytes=room)


def _free_drafts(bench: Bench, head: str, depths: Sequence[int], prompts: Sequence[Conversation]) -> list[Any]:
    """Measure what a trained draft has to beat: the target's own head at its best depth, and prompt lookup."""
    log.info("Decoding a few prompts with the target's native head, and with prompt lookup.")
    head_alone = {NATIVE: load_draft(head, bench.target)}
    comparison = compare(bench, Lineup(head_alone, depths, lookup=True), prompts[:_FREE_PROMPTS], label="Decoding")
    return [comparison.ranking()[0], comparison.lookup_row()]


def _family_costs(
    chosen: Recipe, bench: Bench, depths: Sequence[int], *, document: Document, prefix: int
) -> tuple[dict[str, RoundCosts], dict[str, str]]:
    """Time the run's draft, then the other families at their defaults. Return the costs, and why any was left out."""

    def time_rounds(recipe: Recipe) -> RoundCosts:
        gc.collect()  # Frees the previous draft, so that only one is in memory.
        draft = build_untrained(recipe, bench.target, document).prepare_for_inference()
        return loop_costs(bench, draft, depths, document=document, repeats=REPEATS, prefix=prefix)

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


def main() -> None:
    run_command(lambda config: exit_code(run_plan(config)))


if __name__ == "__main__":
    main()
