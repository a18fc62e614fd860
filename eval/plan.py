"""`python -m eval.plan`: before training, whether a draft can pay on this target and device, and what the run costs."""

import gc
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from conf import ranks
from conf.entry import run_command
from conf.runs import open_run
from conf.schema import Config
from conf.sources import SELF
from distill.batch import Document
from distill.data.conversation import Conversation
from distill.drafters.block_recipes import DflashRecipe, DsparkRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.drafters.lm import LmRecipe
from distill.drafters.recipe import Recipe
from distill.errors import UserError, first_line, require
from distill.files import write_json
from distill.generation import ReplyWriter
from distill.pretrained import Pretrained
from eval.budget import run_budget, training_cost
from eval.costs import RoundCost, pass_costs, round_costs, stops_paying, untrained
from eval.inputs import load_bench, open_target, read_section
from eval.measure import Bench
from eval.report.plan import CANNOT_PAY, plan_lines, plan_tables
from eval.report.provenance import setting
from eval.report.terminal import print_tables
from eval.serving.limits import require_servable

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
REPEATS = 15  # Of each timed round.
_FAMILIES = {"eagle3": Eagle3Recipe, "dflash": DflashRecipe, "dspark": DsparkRecipe, "lm": LmRecipe}
_REPLIES = 8


def preflight(config: Config, bench: Bench, conversations: Sequence[Conversation]) -> None:
    """The short form: the run's own draft at batch size 1, on a reply of the greatest length."""
    document = typical([Document(c.prompt, c.prompt) for c in conversations[:64]], config.eval.max_new_tokens)
    draft = untrained(config.drafter, bench.target, document).tuned()
    costs = round_costs(bench, draft, config.eval.depths, document, 3)
    log.info("Plan: a plain step takes %.1f ms.", 1e3 * costs[0].plain)
    for cost in costs:
        speedups = (f"{cost.speedup(n):.2f}x at {n:g}" for n in config.plan.accept_lengths if n <= cost.depth + 1)
        even = "never breaks even" if cost.break_even is None else f"breaks even at accept length {cost.break_even:.2f}"
        log.info(
            "  Depth %d: a whole round takes %.1f ms and %s; %s.",
            cost.depth,
            1e3 * cost.round,
            even,
            ", ".join(speedups),
        )
    if all(cost.break_even is None for cost in costs):
        log.warning("Warning: %s", CANNOT_PAY)


def typical(documents: Sequence[Document], reply_tokens: float) -> Document:
    """A document with a prompt of the mean length. Its content does not change what it costs."""
    lengths = round(fmean(len(document.prompt) for document in documents)), max(2, round(reply_tokens))
    tokens = itertools.cycle(token for document in documents for token in document.prompt + document.reply)
    return Document(*(tuple(itertools.islice(tokens, length)) for length in lengths))


def make_plan(config: Config, bench: Bench, conversations: Sequence[Conversation], count: int) -> dict[str, Any]:
    target = bench.target
    log.info("Writing a few replies, to see how long they are.")
    tested, trained = _typical_documents(config, bench, conversations)
    log.info("Timing a training step, each family's rounds, and the target's passes.")
    step = training_cost(config, target, [trained])
    costs, refused = _family_costs(config, bench, tested)
    batches = [1 << power for power in range(config.plan.max_batch.bit_length())]
    widths = sorted({1, 16, *(depth + 1 for depth in config.eval.depths)})
    passes = pass_costs(target, widths, batches, len(tested.prompt) + len(tested.reply) // 2)

    def row(name: str, cost: RoundCost) -> dict[str, Any]:
        lengths = [length for length in config.plan.accept_lengths if length <= cost.depth + 1]
        return {
            "drafter": name,
            "depth": cost.depth,
            "seconds": {part: getattr(cost, part) for part in ("round", "draft", "start", "plain", "prefill")},
            "break_even": cost.break_even,
            "at": [
                {"accept_length": n, "speedup": cost.speedup(n), "stops_paying": stops_paying(cost, n, passes)}
                for n in lengths
            ],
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
        "run": run_budget(config, target, trained, count, step, costs[chosen]),
    }


def _typical_documents(config: Config, bench: Bench, conversations: Sequence[Conversation]) -> list[Document]:
    """Of the test and of training, whose replies have limits of their own."""
    prompts, limits = [c.prompt for c in conversations], (config.eval.max_new_tokens, config.reply_tokens)
    writer = ReplyWriter(bench.target, config.sampling, max(limits), config.seed, config.replies.batch_size)
    lengths = [len(document.reply) for document, _ in writer.write(prompts[:_REPLIES])]
    bare = [Document(prompt, ()) for prompt in prompts]
    return [typical(bare, fmean(min(length, limit) for length in lengths)) for limit in limits]


def _family_costs(
    config: Config, bench: Bench, document: Document
) -> tuple[dict[str, list[RoundCost]], dict[str, str]]:
    """The run's own draft first, then the other families at their defaults; and why some of those were left out."""

    def measured(recipe: Recipe) -> list[RoundCost]:
        gc.collect()  # One draft at a time.
        return round_costs(
            bench, untrained(recipe, bench.target, document).tuned(), config.eval.depths, document, REPEATS
        )

    kind = type(config.drafter)
    own = next((name for name, family in _FAMILIES.items() if family is kind), kind.__name__)
    costs, refused = {own: measured(config.drafter)}, {}
    for name, family in _FAMILIES.items():
        try:
            if name != own:
                costs[name] = measured(family())
        except (UserError, torch.OutOfMemoryError) as error:
            refused[name] = first_line(error)
    return costs, refused


def _sample(config: Config, source: Pretrained) -> tuple[list[Conversation], int]:
    """Some of the prompts, and about how many would be trained on."""
    require(config.data.path or config.eval.path, "No prompts are set. Pass a few as data.path=<file or hub data set>.")
    data = config.data
    if data.path == SELF:  # Short requests stand in for the target's own.
        data = replace(data, path="bundled:python_tasks")
    everything = read_section(replace(config, data=data), source, "data" if data.path else "eval").conversations
    available = len(everything) - min(2000, len(everything) // 10)
    count = data.limit if config.data.path == SELF else min(available, data.limit or available)
    return list(everything[:: max(1, len(everything) // 64)]), config.plan.prompts or count or available


def plan(config: Config) -> None:
    require(ranks.replicas() == 1, "The plan times one copy of the target. Start as many ranks as target.shards.")
    source = open_target(config)
    config.drafter.feature_layers(source)
    require_servable(config, source)
    conversations, count = _sample(config, source)
    if not config.dry_run:
        with open_run(config, "plan") as folder:
            result = make_plan(config, load_bench(config, source), conversations, count)
            if ranks.is_main():
                write_json(folder / "plan.json", result)
                print_tables(plan_tables(result), plan_lines(result, folder))


def main() -> None:
    run_command(plan)


if __name__ == "__main__":
    main()
