"""Judges drafts by replaying them along a server's replies, where nothing can be decoded. Nothing is timed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from distill import Document, Prompt
from distill.data import Conversation
from distill.drafters import Drafter
from distill.run import ranks
from distill.targets import Features
from eval.conditions import describe_conditions
from eval.decode import Decoded
from eval.inputs import Inputs
from eval.judges.base import Choice, Contenders, FeaturesOf, LocalJudge
from eval.replay import load_for_replay, replay
from eval.result import ByReplay, Result
from eval.stats import pooled_accept_length


class Remote(Protocol):
    """Declares what a replay needs of the server that has the target's layers."""

    def check(self) -> None: ...

    def connect(self) -> None: ...

    def release(self) -> None: ...

    def replies_to(self, prompts: Sequence[Prompt]) -> list[Document]: ...

    def features(self, documents: Sequence[Document], taps: tuple[int, ...]) -> Features: ...


@dataclass
class ReplayJudge(LocalJudge):
    """Counts the rounds that a draft would take, which gives its accept length but no speedup."""

    inputs: Inputs
    remote: Remote

    def load(self) -> None:
        self.remote.check()

    def connect(self) -> None:
        self.remote.connect()

    def rehearse(self, prompts: Sequence[Conversation]) -> None:
        self.connect()  # A server that cannot hand over states then fails before the replies, and not hours later.

    def free_devices(self) -> None:
        self.remote.release()
        super().free_devices()

    def replies_to(self, prompts: Sequence[Prompt]) -> list[Document]:
        return self.remote.replies_to(prompts)

    def features(self, taps: tuple[int, ...]) -> FeaturesOf:
        return lambda documents: self.remote.features(documents, taps)

    def preview(self, prompts: Sequence[Conversation]) -> None:
        """Log nothing, since no round can be timed here."""

    def accept_length(
        self, saved: str, drafter: Drafter, *, prompts: Sequence[Conversation], features: FeaturesOf
    ) -> tuple[float, float | None]:
        config = self.inputs.config
        ends = self.inputs.ends
        depth = max(config.eval.depths)
        documents = ranks.share(ranks.on_main(lambda: self.replies_to([each.prompt for each in prompts])))
        draft = load_for_replay(saved, ends)
        replays = replay(draft, documents, features, depth=depth, sampling=config.sampling, target=ends)
        return pooled_accept_length(ranks.concatenate([each.count(depth) for each in replays])), None

    def select(self, drafts: Mapping[str, str], prompts: Sequence[Conversation], timed_limit: int) -> Choice:
        """Take the first draft, which has the highest accept length, at the first depth."""
        return Choice(next(iter(drafts)), self.inputs.config.eval.depths[0])

    def measure(self, contenders: Contenders, prompts: Sequence[Conversation]) -> Result:
        return ranks.on_first_replica(lambda: measure_by_replay(self, contenders, prompts))


def measure_by_replay(judge: LocalJudge, contenders: Contenders, prompts: Sequence[Conversation]) -> Result:
    """Replay the first draft along the judge's replies, and the target's own head if it has one."""
    inputs = judge.inputs
    draft = contenders.drafts[0]
    depth = contenders.depths[0]
    depths = sorted({depth, *inputs.config.eval.depths})
    asked = {each.prompt: each for each in prompts}
    documents = judge.replies_to([each.prompt for each in prompts])

    def runs_by_depth(name: str) -> dict[int, list[Decoded]]:
        loaded = load_for_replay(name, inputs.ends)
        replays = replay(loaded, documents, judge.features(loaded.feature_layers), depth=depths[-1])
        return {
            size: [
                Decoded(
                    prompt_ids=list(each.document.prompt),
                    output_ids=list(each.document.reply),
                    rounds=[one.emitted for one in each.rounds(size)],
                    conversation=asked[each.document.prompt].group,
                    category=asked[each.document.prompt].category,
                    source=asked[each.document.prompt].source,
                    weight=asked[each.document.prompt].weight,
                    prefix_tokens=asked[each.document.prompt].prefix,
                )
                for each in replays
            ]
            for size in depths
        }

    measured = ByReplay(depth, runs_by_depth(draft), runs_by_depth(inputs.native) if inputs.native else {})
    return Result(describe_conditions(inputs, draft), prompts, replay=measured)
