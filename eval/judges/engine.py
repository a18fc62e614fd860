"""Judges drafts in the engine of `serve.launch`: it tunes them there, and tests them at the user's concurrency.

In each method, the work that needs the target comes first. Then all ranks unload it, since the engine needs their
devices, and rank 0 drives the engine.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from conf.schema import Config
from distill import Document, Finding, Prompt, UserError, atomic, log
from distill.data import Conversation, Splits, with_prefixes
from distill.drafters import LOOKUP, Corpus, Drafter, untrained_sibling
from distill.engines.launch import Speculation
from distill.engines.process import private_log
from distill.marks import terms_of, unconstrained
from distill.run import ranks
from distill.run.origin import name_drafts
from eval.findings import count_findings, output_findings, repetition_findings
from eval.judges.base import Choice, Contenders, FeaturesOf, Judge, LocalJudge
from eval.replay import Replay, load_for_replay, replay
from eval.result import INCUMBENT, InEngine, Result
from eval.served.bench import QUICK_START, EngineBench, Load
from eval.served.commands import PLAIN, Commands, Setting
from eval.served.costs import engine_costs, is_close_call, level_plan, require_drafting, round_seconds
from eval.served.levels import FILL, shared_prefixes
from eval.served.measure import measure_tuned
from eval.served.tune import TIMED_TOKENS, Tuned, Tuner
from eval.typical import typical_document

T = TypeVar("T")

_REHEARSAL_TOKENS = 12
_TUNED_SETTINGS = 8  # About as many as are timed at each concurrency, their rounds and repeats included.


class Pace(NamedTuple):
    """Holds the seconds that the engine takes to start, to prefill a prompt, and to write a token with no draft."""

    start: float = 0.0
    prefill: float = 0.0
    token: float = 0.0
    tests: int = 1  # With warm prefixes, the test is served again with cold ones.


class EngineJudge(Judge):
    """Starts the user's engine, and keeps its files in the folder `engine` of the run."""

    def __init__(self, local: LocalJudge, folder: Path) -> None:
        self.local = local
        self.inputs = inputs = local.inputs
        config = inputs.config
        self.commands = Commands(inputs.serve, inputs.pretrained, folder / "engine", dtype=config.export.dtype)
        self.levels = sorted(set(config.serve.concurrency))
        # An experiment's depths were chosen for our loop. An engine is often fastest at a shallower one.
        every_depth = list(range(1, max(config.eval.depths) + 1))
        self.depths = config.eval.depths if config.is_given("eval.depths") else every_depth
        self.engine_key = ranks.on_main(lambda: f"{self.commands.key} {self.depths}")  # Other nodes need no engine.
        self._pace = Pace()

    def load(self) -> None:
        self.local.load()

    def connect(self) -> None:
        self.local.connect()

    def preview(self, prompts: Sequence[Conversation]) -> None:
        self.local.preview(prompts)

    def accept_length(
        self, saved: str, drafter: Drafter, *, prompts: Sequence[Conversation], features: FeaturesOf
    ) -> tuple[float, float | None]:
        return self.local.accept_length(saved, drafter, prompts=prompts, features=features)

    def require_servable(self, drafts: Sequence[str]) -> None:
        for draft in drafts:
            self.commands.require_servable(draft, self.depths[-1])

    def rehearse(self, prompts: Sequence[Conversation]) -> None:
        ids = _ids(prompts)
        draft = self._save_untrained(ids)

        def work(bench: EngineBench) -> Pace:
            log.info("Checking that %s serves this kind of draft.", self.commands.engine.title)
            load = Load(list(map(unconstrained, ids[:2])), 1, _REHEARSAL_TOKENS)
            start = bench.start_seconds
            by_kind = {terms.grammar.kind: prompt for prompt in ids if (terms := terms_of(prompt)).grammar}
            if by_kind:  # An engine that takes no such grammar then fails before the training.
                bench.serve(PLAIN, [Load(list(by_kind.values()), 1, 1)], "check")
            first, whole = bench.serve(PLAIN, [load._replace(tokens=1), load], "check")
            setting = Setting(draft, Speculation(self.depths[-1], dtype=self.commands.dtypes[0]))
            require_drafting(bench, setting, bench.serve(setting, [load], "check"))
            return Pace(
                start,
                first.seconds / len(first.outputs),
                round_seconds([first, whole]),
                tests=2 if bench.prefixes else 1,
            )

        self._pace = self._run_in_engine([draft], prompts, work)

    def extra_seconds(self, config: Config) -> float:
        return engine_seconds(config, self._pace)

    def plan(self, prompts: Sequence[Conversation], tokens: int, trained: str | None = None) -> dict[str, Any]:
        """Forecast the speedup of replies of so many `tokens`, from the rounds of an untrained or a `trained` draft."""
        ids = _ids(prompts)
        draft = trained or self._save_untrained(ids)
        acceptance = self.inputs.config.plan.acceptance

        def work(bench: EngineBench) -> dict[str, Any]:
            is_close = partial(is_close_call, acceptance=acceptance, tokens=tokens)
            costs = engine_costs(bench, [draft], depths=self.depths, levels=self.levels, prompts=ids, is_close=is_close)
            self.commands.remove_unused([])
            rows = [level_plan(level, costs[draft, level], acceptance, tokens=tokens) for level in self.levels]
            return {"engine": self.commands.engine.name, "acceptance": acceptance, "concurrency": rows}

        return {"served": self._run_in_engine([draft], with_prefixes(prompts), work)}

    def select(self, drafts: Mapping[str, str], prompts: Sequence[Conversation], timed_limit: int) -> Choice:
        ids = _ids(prompts)
        replays = ranks.on_first_replica(lambda: self._replays(drafts.values(), ids))

        def work(bench: EngineBench) -> dict[int, Tuned]:
            tuned = self._tuner(bench, ids, timed_limit).tune(replays, self.levels)
            return self._tuner(bench, ids[::-1], timed_limit).confirm(tuned)  # The last have not been timed.

        tuned = self._run_in_engine(drafts.values(), prompts, work)
        best = tuned[max(tuned)].setting
        name = next(name for name, path in drafts.items() if path == best.draft)
        tuning = [{"concurrency": level} | each.record() for level, each in tuned.items()]
        return Choice(name, best.speculation.depth, tuning=tuning)

    def test(self, choice: Choice, splits: Splits) -> Result:
        """Test a tuned draft here and then in the engine, whose figures head the result."""
        config = self.inputs.config
        rivals = {LOOKUP: LOOKUP} if config.eval.lookup and choice.draft != LOOKUP else {}
        rivals |= self.rivals([choice.draft])
        contenders = Contenders([choice.draft], [choice.depth], rivals=rivals, alone=True, probe=choice.probe)
        result = self.local.measure_unseen(contenders, splits.test)
        measured = self.measure(choice, rivals, replace(splits, test=result.prompts))
        result = replace(result, engine=measured)
        changes = ranks.on_first_replica(lambda: output_findings(measured, config.sampling, self.local.scorer))
        return result.add_findings(
            *changes, *repetition_findings(measured, self.inputs.pretrained), *count_findings(result)
        )

    def compare(self, drafts: Sequence[str], splits: Splits) -> Result:
        select = self.inputs.config.select
        prompts = splits.selection or splits.test[: select.limit]
        choice = self.select({draft: draft for draft in drafts}, prompts, select.timed_limit)
        result = replace(self.test(choice, replace(splits, selection=prompts)), names=name_drafts(drafts))
        if splits.selection:
            return result
        text = "The settings were tuned on the test prompts, as there were no others, which flatters them a little."
        return replace(result, tuned_on_test=True).add_findings(Finding("tuned_on_test", text))

    def measure(self, choice: Choice, rivals: Mapping[str, str], splits: Splits, *, fill: int = FILL) -> InEngine:
        """Tune the rivals at the highest concurrency, and measure them and the tuned draft on the test prompts."""
        tuned = {row["concurrency"]: Tuned.from_record(choice.draft, row) for row in choice.tuning}
        top = self.levels[-1]
        ids = _ids(splits.selection)
        replays = ranks.on_first_replica(lambda: self._replays(rivals.values(), ids))

        def work(bench: EngineBench) -> InEngine:
            tuner = partial(self._tuner, bench, ids, self.inputs.config.select.timed_limit)
            settings = {}
            for role, name in rivals.items():
                try:
                    self.require_servable([name])
                    settings[role] = tuner().tune({name: replays[name]}, [top])[top].setting
                except UserError as error:
                    if role == INCUMBENT:
                        raise
                    log.warning("Warning: %s is not compared. %s", name, error)
            chosen = tuner().settings_to_serve(tuned)
            tokens = self.inputs.config.eval.max_new_tokens
            levels = measure_tuned(bench, tuned, chosen, rivals=settings, prompts=splits.test, tokens=tokens, fill=fill)
            served = (each for level in levels for each in (level.chosen, level.best, *level.rivals.values()))
            self.commands.remove_unused(str(each.command) for each in served)
            return InEngine(self.commands.engine.name, levels, choice.tuning)

        return self._run_in_engine([choice.draft], [*splits.selection, *splits.test], work)

    def restore_files(self, report: dict[str, Any], draft: str) -> None:
        rows = [row["best_draft"] for row in report["concurrency"]]
        self.commands.export(draft, {row["speculation"]["dtype"] for row in rows})

    def _tuner(self, bench: EngineBench, prompts: Sequence[Prompt], limit: int) -> Tuner:
        return Tuner(
            bench,
            prompts[:limit],
            self.depths,
            max_new_tokens=self.inputs.config.eval.max_new_tokens,
            spare=prompts[limit:],
        )

    def _replays(self, drafts: Iterable[str], prompts: Sequence[Prompt]) -> dict[str, list[Replay]]:
        """Replay each draft along the target's replies. Lookup, which has no weights, gets an empty list."""
        replays = {draft: list[Replay]() for draft in drafts}
        trained = [name for name in replays if name != LOOKUP]
        documents = self.local.replies_to(prompts) if trained else []
        for name in trained:
            draft = load_for_replay(name, self.inputs.ends)
            replays[name] = replay(draft, documents, self.local.features(draft.feature_layers), depth=self.depths[-1])
        return replays

    def _save_untrained(self, prompts: Sequence[Prompt]) -> str:
        """Save a draft of the run's shape, which costs what the trained one will."""
        path = self.commands.folder / "draft-untrained"
        recipe = self.inputs.config.drafter

        def save() -> None:
            torch.manual_seed(self.inputs.config.seed)
            document = typical_document([Document(prompt, prompt) for prompt in prompts], _REHEARSAL_TOKENS)
            features = self.local.features(recipe.feature_layers(self.inputs.pretrained))
            draft = recipe.build(self.inputs.ends, Corpus([document], features))
            if ranks.is_main():
                with atomic(path, is_model=True) as scratch:
                    scratch.mkdir()
                    draft.save(scratch)
                    self.inputs.pretrained.copy_tokenizer(scratch)

        ranks.on_first_replica(save)
        return str(path)

    def _run_in_engine(
        self, drafts: Iterable[str], prompts: Sequence[Conversation], work: Callable[[EngineBench], T]
    ) -> T:
        """Free the devices, and do some work on rank 0 with servers that are sized for these drafts and prompts."""
        config = self.inputs.config
        self.local.free_devices()

        def drive() -> T:
            traits = [self.commands.traits(draft) for draft in drafts if draft != LOOKUP]
            longest = max(len(each.prompt) for each in prompts)
            self.commands.size_servers(traits, longest + config.eval.max_new_tokens + self.depths[-1])
            hardware = str(self.inputs.runtime.describe()["device"])
            with (
                private_log(self.commands.folder / "server.log"),
                EngineBench(
                    self.commands, sampling=config.sampling, seed=config.seed, client=config.server, hardware=hardware
                ) as bench,
            ):
                bench.prefixes = shared_prefixes(prompts) if config.eval.prefix_cache else ()
                return work(bench)

        return ranks.on_main(drive)


def engine_seconds(config: Config, pace: Pace) -> float:
    """Estimate the seconds that tuning and testing take in an engine of this pace."""
    settings = config.eval
    levels = sorted(set(config.serve.concurrency))
    limit = settings.limit or 0
    rivals = sum(
        map(bool, (settings.lookup, settings.incumbent, settings.sibling or untrained_sibling(config.drafter)))
    )
    seconds = 0.0
    for level in levels:
        others = rivals if level == levels[-1] else 0
        tuning = (_TUNED_SETTINGS + 3 * others) * max(config.select.timed_limit, 2 * level)
        tests = (2 * pace.tests + others) * (limit if level == 1 else max(limit, 8 * level))
        tokens = tuning * min(TIMED_TOKENS, settings.max_new_tokens) + tests * settings.max_new_tokens
        # A batch shares its steps, but hardly its prefills.
        seconds += (tuning + tests) * pace.prefill + tokens * pace.token / level**0.5
    starts = 40 * len(levels) + 2 * limit if pace.start < QUICK_START else 15 + 5 * rivals
    return starts * pace.start + seconds


def _ids(prompts: Sequence[Conversation]) -> list[Prompt]:
    return [each.prompt for each in prompts]
