"""Runs the steps of `serve.launch` for a command: the check, the tuning, the test and the plan.

Every rank calls each method. The work that needs the target comes first. Then all ranks unload it, since the engine
needs their devices, and rank 0 drives the engine.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from conf.runs import public
from conf.schema import Config
from distill import Document, Prompt, UserError, atomic, log, write_text
from distill.data import Conversation
from distill.drafters import LOOKUP
from distill.engines import engines
from distill.engines.launcher import Speculation
from distill.run import ranks
from distill.runtime import Runtime
from eval.costs import typical, untrained
from eval.inputs import Inputs
from eval.result import InEngine
from eval.served.bench import QUICK_START, EngineBench, Load
from eval.served.commands import PLAIN, Commands, Setting
from eval.served.costs import require_drafting, round_seconds, time_rounds
from eval.served.levels import FILL
from eval.served.measure import measure_tuned
from eval.served.plan import is_close_call, level_plan
from eval.served.replay import Replay, replay
from eval.served.tune import Tuned, Tuner
from eval.verdict import INCUMBENT

T = TypeVar("T")

_CHECK_TOKENS = 12
_TUNED_SETTINGS = 8  # About as many as are timed at each concurrency, their rounds and repeats included.


class Session:
    """Drives the engine of `serve.launch` for one job, and keeps its files in the folder `engine` of the run."""

    def __init__(self, inputs: Inputs, folder: Path) -> None:
        self.inputs = inputs
        config = inputs.config
        self.commands = Commands(config.serve, inputs.pretrained, folder / "engine", config.export.dtype)
        self._start = self._prefill = self._token = 0.0
        self.levels = sorted(set(config.serve.concurrency))
        # An experiment's depths were chosen for our loop. An engine is often fastest at a shallower one.
        is_chosen = config.is_given("eval.depths")
        self.depths = config.eval.depths if is_chosen else list(range(1, max(config.eval.depths) + 1))
        # What the tuning depends on, besides the drafts and the prompts. Only rank 0's node needs the engine.
        self.key = ranks.on_main(lambda: f"{self.commands.key} {self.depths}")

    def require_servable(self, drafts: Iterable[str]) -> None:
        for draft in drafts:
            self.commands.require_servable(draft, self.depths[-1])

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Serve an untrained draft, and note the engine's seconds for a start, a prefill and a plain token."""
        draft = self._untrained(prompts)

        def work(bench: EngineBench) -> tuple[float, float, float]:
            log.info("Checking that %s serves this kind of draft.", self.commands.engine.title)
            loads = [Load(prompts[:2], 1, _CHECK_TOKENS)]
            start = bench.start_seconds
            first, whole = bench.serve(PLAIN, [loads[0]._replace(tokens=1), *loads], "check")
            setting = Setting(draft, Speculation(self.depths[-1], dtype=self.commands.dtypes[0]))
            require_drafting(bench, setting, bench.serve(setting, loads, "check"))
            return start, first.seconds / len(first.outputs), round_seconds([first, whole])

        self._start, self._prefill, self._token = self._in_engine([draft], prompts, work)

    def forecast(self, config: Config) -> float:
        """Estimate roughly, after `check`, the seconds that the tuning and the test will take with these sizes."""
        settings = config.eval
        seconds = 0.0
        rivals = settings.lookup + sum(map(bool, (settings.incumbent, settings.sibling or config.drafter.sibling)))
        for level in self.levels:
            others = rivals * (level == self.levels[-1])
            requests = (settings.limit or 0) if level == 1 else max(settings.limit or 0, 8 * level)
            tuning = (_TUNED_SETTINGS + 3 * others) * max(config.select.timed_limit, 2 * level)
            tests = (2 + others) * requests
            tokens = tuning * min(96, settings.max_new_tokens) + tests * settings.max_new_tokens
            # A batch shares its steps, but hardly its prefills.
            seconds += (tuning + tests) * self._prefill + tokens * self._token / level**0.5
        starts = (40 * len(self.levels) + 2 * (settings.limit or 0)) if self._start < QUICK_START else 15 + 5 * rivals
        return starts * self._start + seconds

    def plan(self, prompts: Sequence[Prompt], tokens: int, trained: str | None = None) -> dict[str, Any]:
        """Forecast the speedup of replies of so many `tokens`, from the rounds of an untrained or a `trained` draft."""
        draft = trained or self._untrained(prompts)
        acceptance = self.inputs.config.plan.acceptance

        def work(bench: EngineBench) -> dict[str, Any]:
            is_close = partial(is_close_call, acceptance=acceptance, tokens=tokens)
            costs = time_rounds(bench, [draft], self.depths, self.levels, prompts, is_close)
            self.commands.remove_unused([])
            rows = [level_plan(level, costs[draft, level], acceptance, tokens) for level in self.levels]
            return {"engine": self.commands.engine.name, "acceptance": acceptance, "concurrency": rows}

        return self._in_engine([draft], prompts, work)

    def tune(self, drafts: Sequence[str], prompts: Sequence[Prompt]) -> dict[int, Tuned]:
        """Choose the fastest of the drafts, and return its best setting at each concurrency."""
        replays = ranks.on_first_replica(lambda: self._replays(drafts, prompts))

        def work(bench: EngineBench) -> dict[int, Tuned]:
            tuned = self._tuner(bench, prompts).tune(replays, self.levels)
            return self._tuner(bench, prompts[::-1]).confirmed(tuned)  # The last prompts have not been timed.

        return self._in_engine(drafts, prompts, work)

    def test(
        self,
        tuned: Mapping[int, Tuned],
        rivals: Mapping[str, str],
        tuning: Sequence[Prompt],
        test: Sequence[Conversation],
        fill: int = FILL,
    ) -> InEngine:
        """Tune the rivals at the highest concurrency, and measure them and the tuned draft on the `test` prompts."""
        top = self.levels[-1]
        replays = ranks.on_first_replica(lambda: self._replays(rivals.values(), tuning))

        def work(bench: EngineBench) -> InEngine:
            settings = {}
            for role, name in rivals.items():
                try:
                    self.commands.require_servable(name, self.depths[-1])
                    settings[role] = self._tuner(bench, tuning).tune({name: replays[name]}, [top])[top].setting
                except UserError as error:
                    if role == INCUMBENT:
                        raise
                    log.warning("Warning: %s is not compared. %s", name, error)
            chosen = self._tuner(bench, tuning).to_serve(tuned)
            tokens = self.inputs.config.eval.max_new_tokens
            levels = measure_tuned(bench, tuned, chosen, rivals=settings, prompts=test, tokens=tokens, fill=fill)
            served = (each for level in levels for each in (level.chosen, level.best, *level.rivals.values()))
            self.commands.remove_unused(str(each.command) for each in served)
            return InEngine(self.commands.engine.name, levels, records(tuned))

        return self._in_engine([str(tuned[top].setting.draft)], [*tuning, *(each.prompt for each in test)], work)

    def restore_files(self, report: dict[str, Any], draft: str) -> None:
        """Export again any file that is gone, and that the commands in a report on `draft` name."""
        rows = [row["best_draft"] for row in report["concurrency"]]
        self.commands.export(draft, {row["speculation"]["dtype"] for row in rows})

    def _tuner(self, bench: EngineBench, prompts: Sequence[Prompt]) -> Tuner:
        config = self.inputs.config
        limit = config.select.timed_limit
        return Tuner(bench, prompts[:limit], self.depths, config.eval.max_new_tokens, spare=prompts[limit:])

    def _replays(self, drafts: Iterable[str], prompts: Sequence[Prompt]) -> dict[str, list[Replay]]:
        replays = {draft: list[Replay]() for draft in drafts}
        if trained := [draft for draft in replays if draft != LOOKUP]:
            documents = self.inputs.replies_to(prompts)
            replays |= {draft: replay(self.inputs.target, draft, documents, self.depths[-1]) for draft in trained}
        return replays

    def _untrained(self, prompts: Sequence[Prompt]) -> str:
        """Save a draft of the run's shape, which costs what the trained one will."""
        path = self.commands.folder / "draft-untrained"
        inputs = self.inputs

        def save() -> None:
            torch.manual_seed(inputs.config.seed)
            document = typical([Document(prompt, prompt) for prompt in prompts], _CHECK_TOKENS)
            draft = untrained(inputs.config.drafter, inputs.target, document)
            if ranks.is_main():
                with atomic(path, is_model=True) as scratch:
                    scratch.mkdir()
                    draft.save(scratch)
                    inputs.pretrained.copy_tokenizer(scratch)

        ranks.on_first_replica(save)
        return str(path)

    def _in_engine(self, drafts: Iterable[str], prompts: Sequence[Prompt], work: Callable[[EngineBench], T]) -> T:
        config = self.inputs.config
        self.inputs.unload()
        ranks.gather(None)  # Every rank has freed its device.

        def drive() -> T:
            traits = [self.commands.traits(draft) for draft in drafts if draft != LOOKUP]
            self.commands.prepare_for(traits, max(map(len, prompts)) + config.eval.max_new_tokens + self.depths[-1])
            hardware = str(Runtime.choose(**vars(config.runtime)).describe()["device"])
            with (
                _guarded(self.commands.folder / "server.log"),
                EngineBench(self.commands, config.sampling, config.seed, config.server, hardware) as bench,
            ):
                return work(bench)

        return ranks.on_main(drive)


@contextmanager
def _guarded(log_file: Path) -> Iterator[None]:
    """Keep an engine's log to its owner while it is written, and then free it of secrets. Engines log their flags."""
    log_file.parent.mkdir(parents=True, exist_ok=True)
    log_file.touch()
    log_file.chmod(0o600)
    try:
        yield
    finally:
        write_text(log_file, log_file.read_text(errors="replace"))


def confirming(config: Config, with_overrides: bool = False) -> list[str]:
    """Return the overrides with which `eval.run` would repeat this measurement in an engine.

    A training run keeps its own prompts and settings. For another command, they come `with_overrides`.
    """
    serve = config.serve
    replaced = ("draft=", "run.dir=", "serve.launch=", "serve.engine=", "serve.concurrency=")
    kept = [each for each in public(config.overrides) if not each.lstrip("+").startswith(replaced)]
    usual = "vllm" if torch.cuda.is_available() else "llama.cpp"
    engine = serve.engine if serve.engine and engines()[serve.engine].launcher else usual
    load = f"serve.concurrency=[{','.join(map(str, serve.concurrency))}]"
    needed = "serve.", "target.trust_remote_code=", "target.shards="  # No stored run may decide these.
    return [f"serve.engine={engine}", load, *(each for each in kept if with_overrides or each.startswith(needed))]


def records(tuned: Mapping[int, Tuned]) -> list[dict[str, Any]]:
    return [{"concurrency": level} | each.record() for level, each in tuned.items()]
