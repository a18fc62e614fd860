"""Judges drafts by decoding with them in our own loop, at batch size 1."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from conf.sweeps import is_trial
from distill import Document, Finding, Prompt, digest, image_key, log
from distill.data import Conversation, mean_prefix
from distill.drafters import Drafter, Proposer, load_draft
from distill.findings import ROUNDING
from distill.run import ranks
from distill.run.origin import fingerprint_of, origin_of
from distill.targets import Features, ReplyWriter
from distill.targets.support import FAST, GENERAL
from eval.conditions import describe_conditions, describe_setting, draft_findings
from eval.costs import loop_costs
from eval.inputs import Inputs
from eval.judges.base import Choice, Contenders, FeaturesOf, LocalJudge
from eval.judges.shared_test import SharedTest, timing_replicas
from eval.measure import Timed, join_runs
from eval.outputs import Pair, check_outputs
from eval.replay import replay
from eval.report import figures
from eval.report.plan import CANNOT_PAY
from eval.result import InLoop, Result
from eval.select import Candidate, Comparison, Lineup, compare, comparison_of, list_candidates, paired_chains
from eval.stats import accept_length, pooled_accept_length, speedup
from eval.typical import build_untrained, typical_document
from eval.with_lookup import WithLookup, pair_with_lookup
from eval.with_lookup.prices import Prices

Pairings = dict[str, dict[str, Any]]  # By draft: the prices and the weights with which it is paired with lookup.

_PREVIEW_PROMPTS = 64
_PREVIEW_REPEATS = 3


@dataclass
class LoopJudge(LocalJudge):
    """Decodes for real, and times each draft against plain decoding."""

    inputs: Inputs
    folder: Path | None = None  # The run's, where a test stores each prompt's runs so that it can resume.

    def load(self) -> None:
        self.inputs.target  # noqa: B018

    def replies_to(self, prompts: Sequence[Prompt]) -> list[Document]:
        config = self.inputs.config
        writer = ReplyWriter(self.inputs.training_target, config.sampling, config.eval.max_new_tokens, seed=config.seed)
        return [document for document, _ in writer.write(prompts)]

    def features(self, taps: tuple[int, ...]) -> FeaturesOf:
        def read(documents: Sequence[Document]) -> Features:
            inputs = self.inputs
            parts = (inputs.prefixes.features_of(inputs.target.new_cache(), each, taps) for each in documents)
            return Features(*map(torch.cat, zip(*parts, strict=True)))

        return read

    def preview(self, prompts: Sequence[Conversation]) -> None:
        ranks.on_first_replica(lambda: self._log_round_costs(prompts[:_PREVIEW_PROMPTS]))

    def _log_round_costs(self, prompts: Sequence[Conversation]) -> None:
        config = self.inputs.config
        document = typical_document(
            [Document(each.prompt, each.prompt) for each in prompts], config.eval.max_new_tokens
        )
        draft = build_untrained(config.drafter, self.inputs.target, document).prepare_for_inference()
        prefix = mean_prefix(prompts)
        costs = loop_costs(
            self.inputs.bench, draft, config.eval.depths, document=document, repeats=_PREVIEW_REPEATS, prefix=prefix
        )
        tokens = len(document.reply)
        log.info("Plan: a plain step takes %.1f ms.", 1e3 * costs.plain)
        break_even = {depth: costs.break_even(depth, tokens) for depth in config.eval.depths}
        for depth, needed in break_even.items():
            lengths = [length for length in config.plan.accept_lengths if length <= depth + 1]
            speedups = ", ".join(f"{costs.speedup(depth, length, tokens):.2f}x at {length:g}" for length in lengths)
            even = "never breaks even" if needed is None else f"breaks even at accept length {needed:.2f}"
            took = 1e3 * costs.rounds[depth]
            log.info("  Depth %d: a whole round takes %.1f ms and %s; %s.", depth, took, even, speedups)
        if all(needed is None for needed in break_even.values()):
            log.warning("Warning: %s", CANNOT_PAY)

    def accept_length(
        self, saved: str, drafter: Drafter, *, prompts: Sequence[Conversation], features: FeaturesOf
    ) -> tuple[float, float | None]:
        # Both are off: cut chains trade accept length for time, and the prediction verifies token by token.
        bench = replace(self.inputs.bench, min_confidence=0.0, block_verification=False)
        depth = max(self.inputs.config.eval.depths)
        runs = bench.count(bench.decoder(load_draft(saved, bench.target), depth), ranks.share(prompts), "Decoding")
        documents = [Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in runs]
        target = None if bench.sampling.greedy else bench.target  # Its logits take as long as the draft's replay.
        replays = replay(drafter, documents, features, depth=depth, sampling=bench.sampling, target=target)
        predicted = pooled_accept_length(ranks.concatenate([each.count(depth) for each in replays]))
        return accept_length(ranks.concatenate(runs)), predicted

    def select(self, drafts: Mapping[str, str], prompts: Sequence[Conversation], timed_limit: int) -> Choice:
        settings = self.inputs.config.eval
        has_no_choice = len(drafts) == 1 and len(settings.depths) == 1 and not settings.tree_nodes
        if has_no_choice and not is_trial(self.inputs.config):  # A sweep needs the speedup even so.
            return Choice(next(iter(drafts)), settings.depths[0])

        def time_candidates() -> Choice:
            bench = self.inputs.bench
            loaded = {name: load_draft(path, bench.target) for name, path in drafts.items()}
            lineup = Lineup(loaded, settings.depths, nodes=[0, *settings.tree_nodes])
            timed = compare(bench, lineup, prompts[:timed_limit], label="Selecting")
            ranked = self._rank(timed, loaded)
            winner = ranked.winner
            return Choice(winner.draft, winner.depth, nodes=winner.nodes, table=ranked.table())

        return ranks.on_first_replica(time_candidates)

    def _rank(self, timed: Comparison, drafts: Mapping[str, Proposer]) -> Comparison:
        return timed.rank_by_round_costs(self.inputs.bench, next(iter(drafts.values())))

    def measure(self, contenders: Contenders, prompts: Sequence[Conversation]) -> Result:
        """Time the contenders on each device that has a replica to itself, and go on where a killed job stopped."""
        test = SharedTest(self.folder, ranks.on_first_replica(lambda: self._test_key(contenders, prompts)))
        pairings = self._pairings(contenders, prompts, test)

        @functools.cache
        def lineup() -> Lineup:
            return self._lineup(contenders, pairings)

        def time_own(own: Mapping[int, Conversation]) -> Iterator[tuple[int, Timed]]:
            bench = self.inputs.bench
            return bench.time_each(list(lineup().decoders(bench).values()), own, "Testing")

        def conclude() -> Result:
            runs = join_runs(list(lineup().decoders(self.inputs.bench)), timed)
            return self._result(contenders, prompts, lineup(), comparison_of(lineup(), runs))

        timed = test.run(prompts, time_own, timing_replicas(self.inputs.runtime))
        return ranks.on_first_replica(conclude)

    def _test_key(self, contenders: Contenders, prompts: Sequence[Conversation]) -> str:
        """Hash all that a prompt's runs depend on."""
        config = self.inputs.config
        settings = config.eval
        drafts = [fingerprint_of(name) for name in (*contenders.drafts, *contenders.rivals.values())]
        loaded = {
            key: value for key, value in asdict(config.target).items() if key != "adapters"
        }  # Prompts name those.
        target = describe_setting(self.inputs) | {"runtime": self.conditions, "loaded": loaded}
        decoding = config.seed, settings.max_new_tokens, settings.min_confidence
        timed = {key: value for key, value in asdict(contenders).items() if key != "probe"}
        lineup = timed, drafts, settings.depths, settings.lookup, settings.with_lookup
        return digest([list(map(ascii, prompts)), target, decoding, lineup])

    def _pairings(self, contenders: Contenders, prompts: Sequence[Conversation], test: SharedTest) -> Pairings:
        """Pair each draft with lookup, if `eval.with_lookup` asks. That takes timings, so a test does it only once."""
        settings = self.inputs.config.eval
        if contenders.alone or not settings.with_lookup:
            return {}

        def measure() -> Pairings:
            bench = self.inputs.bench
            depth = max(*contenders.depths, *settings.depths)
            pairings = {}
            for name in dict.fromkeys([*contenders.drafts, *contenders.rivals.values()]):
                if isinstance(draft := load_draft(name, bench.target), Drafter):
                    pair = pair_with_lookup(bench, name, draft, depth=depth, tested=[each.prompt for each in prompts])
                    pairings[name] = {"prices": asdict(pair.prices), "weights": pair.weights}
            return pairings

        return test.once("pairings", measure)

    def _result(
        self, contenders: Contenders, prompts: Sequence[Conversation], lineup: Lineup, comparison: Comparison
    ) -> Result:
        bench = self.inputs.bench
        target = bench.target
        runs = comparison.runs[comparison.winner]
        outputs = [
            Pair(tuple(run.prompt_ids), tuple(plain.output_ids), tuple(run.output_ids))
            for plain, run in zip(comparison.baseline, runs, strict=True)
        ]
        rounding = ROUNDING[str(target.runtime.describe()["precision"])]
        checked = check_outputs(
            self.scorer(), bench.sampling, outputs, rounding=rounding, where="Draftsmith's own loop"
        )
        best_pair = next(filter(None, (lineup.pairs.get(row["draft"]) for row in comparison.ranking())), None)
        with_images = {index: run for index, run in enumerate(runs) if image_key(run.prompt_ids) is not None}
        measured = InLoop(
            comparison=comparison,
            differences=checked.differences if bench.sampling.greedy else None,
            examples=figures.examples(target.pretrained.tokenizer, runs),
            images={index: target.images.paths(run.prompt_ids) for index, run in with_images.items() if target.images},
            with_lookup=best_pair.record() if isinstance(best_pair, WithLookup) else None,
        )
        longest = max(len(run.prompt_ids) + len(run.output_ids) for run in comparison.baseline)
        mismatches = draft_findings(self.inputs, contenders.drafts, longest)
        conditions = replace(
            describe_conditions(self.inputs, comparison.winner.draft),
            target_path=GENERAL if target.is_general else FAST,
            with_images=bool(target.images),
        )
        return Result(conditions, prompts, [*checked.findings, *mismatches, *_pair_findings(comparison)], loop=measured)

    def _lineup(self, contenders: Contenders, pairings: Pairings) -> Lineup:
        """Load the drafts and their rivals, and pair those with lookup that have a pairing."""
        bench = self.inputs.bench
        settings = self.inputs.config.eval
        deepest = max(settings.depths)
        drafts = {name: load_draft(name, bench.target) for name in contenders.drafts}
        if contenders.alone:
            return Lineup(drafts, contenders.depths, nodes=contenders.nodes)

        def pair(name: str, draft: Proposer) -> WithLookup | None:
            if name not in pairings or not isinstance(draft, Drafter):
                return None
            return WithLookup(draft, Prices(**pairings[name]["prices"]), pairings[name]["weights"])

        def rival_candidates(name: str) -> dict[Candidate, Proposer]:
            """Time a rival at our depths plus its selected depth, or plus `eval.depths` if it has none."""
            selected = (origin_of(name) or {}).get("selected", {}).get("depth")
            depths = sorted({*contenders.depths, *([selected] if selected else settings.depths)})
            draft = load_draft(name, bench.target)
            alone = dict.fromkeys(list_candidates(name, depths, contenders.nodes), draft)
            paired = pair(name, draft)
            if paired is None:
                return alone
            trees = {shape: draft for shape in alone if shape.nodes}
            return dict.fromkeys(paired_chains(name, depths, deepest), paired) | trees

        return Lineup(
            drafts,
            contenders.depths,
            nodes=contenders.nodes,
            lookup=settings.lookup,
            lookup_depth=deepest,
            pairs={name: paired for name, draft in drafts.items() if (paired := pair(name, draft))},
            rivals={role: rival_candidates(name) for role, name in contenders.rivals.items()},
        )


def _pair_findings(comparison: Comparison) -> Iterator[Finding]:
    if comparison.alone and (row := comparison.alone_row()):
        alone = speedup(comparison.baseline, comparison.alone.runs[Candidate(row["draft"], row["depth"], row["nodes"])])
        fault = "With eval.with_lookup, the verdict is for the draft together with lookup, which no engine serves."
        yield Finding("with_lookup", f"{fault} Alone, it has accept length {row['accept_length']:.2f} and {alone}.")
