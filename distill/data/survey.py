"""Records what reading finds out about the rows that it keeps: their losses, lengths and sampling settings."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distill import digest
from distill.data.conversation import MISSING, Chat, Conversation
from distill.data.render import Renderer, replies_in
from distill.data.rows import BadRow
from distill.data.turns import MAX_TEXT

_SAMPLED_REPLIES = 1000  # Logged replies that are not trained on are tokenised only for their lengths.
_COMMON_VALUES = 8


@dataclass
class Survey:
    lost: dict[str, dict[str, Any]] = field(default_factory=dict)  # By kind: a count of rows, and the first's place.
    prompts: "array[int]" = field(default_factory=lambda: array("i"))
    replies: "array[int]" = field(default_factory=lambda: array("i"))
    sampling: dict[str, Counter[float]] = field(default_factory=lambda: defaultdict(Counter))
    _turns: dict[str, frozenset[str]] = field(default_factory=dict)  # Request logs repeat a turn in every later row.

    def add_prompt(self, conversation: Conversation, renderer: Renderer, sampling: dict[str, float]) -> set[str]:
        """Record a conversation's prompt, and return what it loses."""
        self.prompts.append(len(conversation.prompt))
        for name, value in sampling.items():
            self.sampling[name][round(value, 3)] += 1
        messages = conversation.content.messages if isinstance(conversation.content, Chat) else []
        return renderer.prompt_losses(conversation) | {f"{m[MISSING]} not in the log" for m in messages if MISSING in m}

    def add_unused_reply(self, conversation: Conversation, renderer: Renderer) -> None:
        chat = conversation.content
        if not isinstance(chat, Chat):
            self.replies.extend(len(turn.reply) for turn in chat[-1:] if turn.reply)
        elif len(self.replies) < _SAMPLED_REPLIES and (places := replies_in(chat)):
            message = chat.messages[places[-1]]
            text = (message.get("reasoning", "") + message["content"])[: MAX_TEXT // 32]
            ids = renderer.continuation((), text.encode(errors="replace").decode())
            self.replies.extend([len(ids)] * bool(ids))

    def earlier_losses(self, conversation: Conversation, renderer: Renderer) -> Iterator[str]:
        """Yield what the replies before the last one lose. Each is tried after a short prompt, to save time."""
        if not isinstance(chat := conversation.content, Chat):
            return
        for count in replies_in(chat)[:-1]:
            alone = replace(chat, messages=[{"role": "user", "content": "a"}, chat.messages[count]], pending=())
            if (key := digest(ascii(alone))) not in self._turns:
                try:
                    self._turns[key] = frozenset(renderer.audited_reply(alone, 1, renderer.prompt(alone, 1))[1])
                except BadRow as reason:
                    self._turns[key] = frozenset([f"a turn left out ({reason})"])
            yield from self._turns[key]

    def add_losses(self, place: str, losses: Iterable[str]) -> None:
        for kind in sorted(losses):
            self.lost.setdefault(kind, {"count": 0, "row": place})["count"] += 1

    def summary(self) -> dict[str, Any]:
        common = {name: counts.most_common(_COMMON_VALUES) for name, counts in sorted(self.sampling.items())}
        return {
            "lost": self.lost,
            "lengths": {"prompts": spread(self.prompts), "replies": spread(self.replies)},
            "sampling": {name: {f"{value:g}": rows for value, rows in values} for name, values in common.items()},
        }


def spread(lengths: Sequence[int]) -> dict[str, int] | None:
    """Summarise lengths in tokens, or return None if there are none."""
    if not lengths:
        return None
    values = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf").tolist()
    return {"count": len(lengths)} | dict(zip(("min", "median", "p95", "max"), values, strict=True))


def loss_warnings(summary: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence for each kind of loss in the content of a data.json."""
    for kind, found in summary.get("lost", {}).items():
        rows = "1 row" if found["count"] == 1 else f"{found['count']} rows"
        yield f"Not all of the data reaches the model: {kind}, in {rows}. The first is {found['row']}."
