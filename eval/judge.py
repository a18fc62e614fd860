"""Tests drafts on held-out prompts and returns one result: from our loop or a replay, and from an engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from conf.schema import EvalConfig
from distill import Finding, image_key
from distill.data import Conversation, Splits
from distill.drafters import LOOKUP, Drafter, Proposer, load_draft
from distill.engines.launcher import Speculation
from distill.findings import ROUNDING
from distill.run import ranks
from distill.run.leaks import without_seen
from distill.run.origin import names_of, origin_of
from eval.conditions import conditions_of, draft_findings
from eval.decode import Decoded
from eval.inputs import Inputs
from eval.measure import Bench
from eval.outputs import Pair, check_outputs
from eval.report import figures
from eval.result import ByReplay, InLoop, Result
from eval.rivals import rivals_of
from eval.select import Candidate, Comparison, candidates_of, paired_chains
from eval.served.findings import count_findings, load_findings, output_findings
from eval.served.replay import replay
from eval.served.session import Session
from eval.served.tune import Tuned
from eval.stats import speedup
from eval.with_lookup import with_lookup


@dataclass(frozen=True)
class Contenders:
    """Names the drafts to test, the shapes to test them in, and the rivals by their role."""

    drafts: Sequence[str]
    depths: Sequence[int]
    nodes: Sequence[int] = (0,)
    rivals: Mapping[str, str] = field(default_factory=dict)


def judge(inputs: Inputs, contenders: Contenders, prompts: Sequence[Conversation]) -> Result:
    """Test drafts and their rivals in our loop, or by replay if a server has the target. Call it on all ranks."""
    rivals = ranks.on_main(lambda: rivals_of(contenders.drafts, inputs.config.eval, inputs.pretrained, inputs.native))
    contenders = replace(contenders, rivals=rivals)
    return _here(inputs, inputs.config.eval, contenders, prompts, others=rivals)


def judge_in_engine(session: Session, tuned: Mapping[int, Tuned], splits: Splits) -> Result:
    """Test a tuned draft here and then in the engine, whose figures head the result. Call it on all ranks."""
    inputs = session.inputs
    best = tuned[max(tuned)].setting
    settings = inputs.config.eval
    draft = str(best.draft)
    rivals = {LOOKUP: LOOKUP} if settings.lookup and draft != LOOKUP else {}
    rivals |= ranks.on_main(lambda: rivals_of([draft], settings, inputs.pretrained, inputs.native))
    alone = replace(settings, lookup=False, with_lookup=False)
    result = _here(inputs, alone, Contenders([draft], [best.speculation.depth]), splits.test, others=rivals)
    measured = session.test(tuned, rivals, [each.prompt for each in splits.selection], result.prompts)
    result = replace(result, engine=measured)
    found = ranks.on_first_replica(lambda: output_findings(measured, inputs.config.sampling, lambda: inputs.target))
    return result.noting(*found, *load_findings(measured, inputs.pretrained), *count_findings(result))


def _here(
    inputs: Inputs,
    settings: EvalConfig,
    contenders: Contenders,
    prompts: Sequence[Conversation],
    *,
    others: Mapping[str, str],
) -> Result:
    """Measure on the first replica, on the prompts that neither the drafts nor the `others` have trained on."""

    def measure() -> Result:
        unseen = without_seen(prompts, [*contenders.drafts, *others.values()], inputs.renderer)
        if inputs.target.has_layers:
            result = _in_loop(inputs.bench, settings, contenders, unseen.prompts)
        else:
            result = _by_replay(inputs, contenders.drafts[0], contenders.depths[0], unseen.prompts)
        trained_on = unseen.trained_on[str(result.conditions.draft)]
        return replace(result, prompts_trained_on=trained_on, names=names_of(contenders.drafts)).noting(
            *unseen.findings
        )

    return ranks.on_first_replica(measure)


def _in_loop(bench: Bench, settings: EvalConfig, contenders: Contenders, prompts: Sequence[Conversation]) -> Result:
    depths = contenders.depths
    nodes = contenders.nodes
    target = bench.target

    def paired(name: str, draft: Proposer) -> Proposer:
        if settings.with_lookup and isinstance(draft, Drafter):
            return with_lookup(bench, name, draft, max(*depths, *settings.depths))
        return draft

    def rival_candidates(name: str) -> dict[Candidate, Proposer]:
        """Time a rival at the drafts' depths and its selected one, or all of `eval.depths` if it has none."""
        own = (origin_of(name) or {}).get("selected", {}).get("depth")
        tried = sorted({*depths, *([own] if own else settings.depths)})
        draft = load_draft(name, target)
        alone = dict.fromkeys(candidates_of(name, tried, nodes), draft)
        if (pair := paired(name, draft)) is draft:
            return alone
        trees = {shape: draft for shape in alone if shape.nodes}
        return dict.fromkeys(paired_chains(name, tried, max(settings.depths)), pair) | trees

    loaded = {name: load_draft(name, target) for name in contenders.drafts}
    pairs: dict[str, Any] = {name: both for name, draft in loaded.items() if (both := paired(name, draft)) is not draft}
    comparison = Comparison.run(
        bench,
        loaded,
        depths,
        prompts=prompts,
        label="Testing",
        nodes=nodes,
        lookup=settings.lookup,
        pairs=pairs,
        rivals={role: rival_candidates(name) for role, name in contenders.rivals.items()},
        lookup_depth=max(settings.depths),
    )
    runs = comparison.runs[comparison.winner]
    outputs = [
        Pair(tuple(run.prompt_ids), tuple(plain.output_ids), tuple(run.output_ids))
        for plain, run in zip(comparison.baseline, runs, strict=True)
    ]
    rounding = ROUNDING[str(target.runtime.describe()["precision"])]
    checked = check_outputs(target, bench.sampling, outputs, rounding, "Draftsmith's own loop")
    pair = next((pairs[row["draft"]] for row in comparison.ranking() if row["draft"] in pairs), None)
    with_images = {index: run for index, run in enumerate(runs) if image_key(run.prompt_ids) is not None}
    measured = InLoop(
        comparison=comparison,
        differences=checked.differences if bench.sampling.greedy else None,
        examples=figures.examples(target.pretrained.tokenizer, runs),
        images={index: target.images.paths(run.prompt_ids) for index, run in with_images.items() if target.images},
        with_lookup=pair and {"costs": asdict(pair.costs), "calibrated": bool(pair.weights)},
    )
    longest = max(len(run.prompt_ids) + len(run.output_ids) for run in comparison.baseline)
    findings = [*checked.findings, *draft_findings(bench, contenders.drafts, longest), *_pair_findings(comparison)]
    return Result(conditions_of(bench, comparison.winner.draft), prompts, findings, loop=measured)


def _pair_findings(comparison: Comparison) -> Iterator[Finding]:
    if comparison.alone and (row := comparison.alone_row()):
        alone = speedup(comparison.baseline, comparison.alone.runs[Candidate(row["draft"], row["depth"], row["nodes"])])
        fault = "With eval.with_lookup, the verdict is for the draft together with lookup, which no engine serves."
        yield Finding("with_lookup", f"{fault} Alone, it has accept length {row['accept_length']:.2f} and {alone}.")


def _by_replay(inputs: Inputs, draft: str, depth: int, prompts: Sequence[Conversation]) -> Result:
    """Replay a draft, and the target's own head, along a server's replies."""
    depths = sorted({depth, *inputs.config.eval.depths})
    documents = inputs.replies_to([each.prompt for each in prompts])
    asked = {each.prompt: each for each in prompts}

    def runs_of(name: str) -> dict[int, list[Decoded]]:
        replays = replay(inputs.target, name, documents, depths[-1])
        return {
            size: [
                Decoded(
                    prompt_ids=list(each.document.prompt),
                    output_ids=list(each.document.reply),
                    rounds=[one.emitted for one in each.rounds(Speculation(size))],
                    conversation=asked[each.document.prompt].group,
                    weight=asked[each.document.prompt].weight,
                )
                for each in replays
            ]
            for size in depths
        }

    measured = ByReplay(depth, runs_of(draft), runs_of(inputs.native) if inputs.native else {})
    return Result(conditions_of(inputs.bench, draft), prompts, replay=measured)
