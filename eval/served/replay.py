"""HANDOVER: delete this file."""

from collections.abc import Sequence
from typing import Any

from distill import Document
from distill.targets import Target
from eval import replay as new
from eval.costs import corpus_of


class Replay(new.Replay):
    def rounds(self, depth: Any, **options: Any) -> Any:
        return super().rounds(depth if isinstance(depth, int) else depth.depth, **options)


def replay(target: Target, name: str, documents: Sequence[Document], depth: int) -> list[Replay]:
    draft = new.load_for_replay(name, target)
    features = corpus_of(target, documents, draft.feature_layers).features
    return [Replay(**vars(each)) for each in new.replay(draft, documents, features, depth)]


Round = new.Round
