"""HANDOVER: delete this file."""

from typing import Any

from eval import replay as new
from eval.stats import pooled_accept_length as pooled

__all__ = ["Replay", "expected_rounds", "pooled"]


class Replay:
    def __init__(self, target: Any, sampling: Any) -> None:
        self.options = {"sampling": sampling, "target_logits": target.logits}

    def counts(self, drafter: Any, corpus: Any, depth: int) -> list[tuple[int, float]]:
        replays = new.replay(drafter, corpus.documents, corpus.features, depth, **self.options)
        return [each.count(depth) for each in replays]

    def chances(self, drafter: Any, document: Any, features: Any, depth: int) -> Any:
        import torch

        return torch.tensor(new.replay(drafter, [document], lambda _: features, depth, **self.options)[0].chances)


def expected_rounds(chances: Any) -> float:
    from distill import Document

    return new.Replay(Document((), ()), chances, chances).count(len(chances[0]) if chances else 0)[1]
