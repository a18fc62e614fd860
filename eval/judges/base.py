"""Defines a judge, which ranks a run's checkpoints, chooses a draft and its shape, and tests the choice.

Every rank must make the same calls to a judge.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from conf.overrides import public_overrides
from conf.runs import decoding_settings
from conf.schema import Config
from distill import Document, Prompt
from distill.data import Conversation, Splits
from distill.drafters import LOOKUP, Drafter
from distill.drafters.checkpoint import have_same_shape
from distill.engines import engines
from distill.run import ranks
from distill.run.folder import PROBE
from distill.run.leaks import drop_seen_prompts
from distill.run.origin import name_drafts
from distill.targets import Features
from eval.diagnosis import diagnose
from eval.inputs import Inputs
from eval.likelihood import Scorer
from eval.result import INCUMBENT, Diagnosis, Result
from eval.rivals import find_rivals

FeaturesOf = Callable[[Sequence[Document]], Features]


@dataclass(frozen=True)
class Choice:
    """Names the draft that a judge has chosen, and the shape of its proposals."""

    draft: str
    depth: int
    nodes: int = 0
    table: list[dict[str, Any]] = field(default_factory=list)  # The candidates, as our loop ranked them.
    tuning: list[dict[str, Any]] = field(default_factory=list)  # An engine's best setting at each concurrency.
    probe: str | None = None  # The same draft after less training, which the test replays too.


class Judge(ABC):
    """Declares what the commands ask of a judge. The methods with a body are those that only an engine needs."""

    inputs: Inputs
    engine_key: str | None = None  # A hash of the engine and its settings.

    @abstractmethod
    def load(self) -> None:
        """Load the target, or connect to its server, so that a fault there stops the job at once."""

    @abstractmethod
    def preview(self, prompts: Sequence[Conversation]) -> None:
        """Log what a round of the run's draft will cost, if it can be timed here."""

    @abstractmethod
    def accept_length(
        self, saved: str, drafter: Drafter, *, prompts: Sequence[Conversation], features: FeaturesOf
    ) -> tuple[float, float | None]:
        """Return a saved checkpoint's accept length, and if it was decoded, what the training code predicts."""

    @abstractmethod
    def select(self, drafts: Mapping[str, str], prompts: Sequence[Conversation], timed_limit: int) -> Choice:
        """Choose the fastest of some drafts, given as their folders by name, and its shape."""

    @abstractmethod
    def test(self, choice: Choice, splits: Splits) -> Result:
        """Measure a choice and its rivals on the test prompts."""

    @abstractmethod
    def compare(self, drafts: Sequence[str], splits: Splits) -> Result:
        """Measure stored drafts, each in its best shape, and return a result about the fastest."""

    def connect(self) -> None:  # noqa: B027
        """Let all ranks get the target's features from now on, and not only the first."""

    def require_servable(self, drafts: Sequence[str]) -> None:  # noqa: B027
        """Refuse a stored draft that cannot be measured."""

    def rehearse(self, prompts: Sequence[Conversation]) -> None:  # noqa: B027
        """Try an untrained draft, so that what could not be tested is not trained."""

    def extra_seconds(self, config: Config) -> float:
        """Estimate, after `rehearse`, the seconds that these sizes take besides those of our own loop."""
        return 0.0

    def plan(self, prompts: Sequence[Conversation], tokens: int) -> dict[str, Any]:
        """Return what this judge adds to plan.json, for replies of so many `tokens`."""
        return {}

    def restore_files(self, report: dict[str, Any], draft: str) -> None:  # noqa: B027
        """Write again any file that is gone, and that the commands in a report on `draft` name."""

    @property
    def conditions(self) -> dict[str, Any]:
        """Describe what timings hold for. On a GPU, omit the thread count, which launchers vary."""
        runtime = self.inputs.runtime
        threads = {"threads": None} if runtime.device.type == "cuda" else {}
        return runtime.describe() | decoding_settings(self.inputs.config) | threads

    def rivals(self, drafts: Sequence[str]) -> dict[str, str]:
        """Return the drafts that these are held against, by their role."""
        inputs = self.inputs
        return ranks.on_main(lambda: find_rivals(drafts, inputs.config.eval, inputs.pretrained, native=inputs.native))


@dataclass(frozen=True)
class Contenders:
    """Names the drafts to test, the shapes to test them in, and their rivals by role."""

    drafts: Sequence[str]
    depths: Sequence[int]
    nodes: Sequence[int] = (0,)
    rivals: Mapping[str, str] = field(default_factory=dict)
    alone: bool = False  # Whether to leave out the rivals and lookup, because an engine measures those.
    probe: str | None = None


class LocalJudge(Judge):
    """Judges without an engine. An engine's judge has one too, for the work that needs the target here."""

    @abstractmethod
    def replies_to(self, prompts: Sequence[Prompt]) -> list[Document]:
        """Return the target's replies to held-out prompts, as long as those of a test."""

    @abstractmethod
    def features(self, taps: tuple[int, ...]) -> FeaturesOf:
        """Return a function that gives the target's features of documents, at these taps."""

    @abstractmethod
    def measure(self, contenders: Contenders, prompts: Sequence[Conversation]) -> Result:
        """Measure the contenders on these prompts."""

    def free_devices(self) -> None:
        """Return once every rank has freed its device for an engine. What is needed again is loaded again."""
        self.inputs.unload()
        ranks.gather(None)

    def scorer(self) -> Scorer:
        return Scorer(self.inputs.ends, self.features(()))

    def measure_unseen(self, contenders: Contenders, prompts: Sequence[Conversation]) -> Result:
        """Measure on the prompts that no draft and no rival has trained on."""
        drafts = [*contenders.drafts, *contenders.rivals.values()]
        unseen = ranks.on_main(lambda: drop_seen_prompts(prompts, drafts, self.inputs.renderer))
        result = self.measure(contenders, unseen.prompts).add_findings(*unseen.findings)
        trained_on = unseen.trained_on[str(result.conditions.draft)]
        names = ranks.on_main(lambda: name_drafts(contenders.drafts))
        diagnosis = ranks.on_first_replica(lambda: self._diagnose(result, contenders))
        return replace(result, prompts_trained_on=trained_on, names=names, diagnosis=diagnosis)

    def _diagnose(self, result: Result, contenders: Contenders) -> Diagnosis | None:
        """Replay the winner along its test replies, beside the probe and an incumbent whose rounds cost the same."""
        if not result.own_test:
            return None
        depth, runs = result.own_test
        draft = str(result.conditions.draft)
        others = {PROBE: contenders.probe} if contenders.probe else {}
        incumbent = contenders.rivals.get(INCUMBENT, LOOKUP)
        if incumbent != LOOKUP and have_same_shape(draft, incumbent):
            others[INCUMBENT] = incumbent
        return diagnose(self.inputs, runs, draft, others=others, depth=depth, features=self.features)

    def test(self, choice: Choice, splits: Splits) -> Result:
        drafts = [choice.draft]
        contenders = Contenders(drafts, [choice.depth], [choice.nodes], rivals=self.rivals(drafts), probe=choice.probe)
        result = self.measure_unseen(contenders, splits.test)
        return replace(result, confirm_with=engine_check_overrides(self.inputs.config))

    def compare(self, drafts: Sequence[str], splits: Splits) -> Result:
        config = self.inputs.config
        contenders = Contenders(drafts, config.eval.depths, [0, *config.eval.tree_nodes], rivals=self.rivals(drafts))
        result = self.measure_unseen(contenders, splits.test)
        return replace(result, confirm_with=engine_check_overrides(config, keep_all=True))


def engine_check_overrides(config: Config, *, keep_all: bool = False) -> list[str]:
    """Return the overrides with which `draftsmith eval` would repeat a measurement in an engine.

    A training run stores its own prompts and settings. Another command has to `keep_all` of its overrides.
    """
    serve = config.serve
    replaced = "draft=", "run.dir=", "serve.launch=", "serve.engine=", "serve.concurrency="
    needed = "serve.", "target.trust_remote_code=", "target.shards="  # No stored run may decide these.
    given = [*public_overrides(config.overrides), *config.search_flags]
    kept = [each for each in given if not each.lstrip("+").startswith(replaced)]
    usual = "vllm" if torch.cuda.is_available() else "llama.cpp"
    engine = serve.engine if serve.engine and engines()[serve.engine].has_server else usual
    load = f"serve.concurrency=[{','.join(map(str, serve.concurrency))}]"
    return [f"serve.engine={engine}", load, *(each for each in kept if keep_all or each.startswith(needed))]
