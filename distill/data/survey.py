"""Records what reading finds out about the rows that it keeps: their losses, lengths and sampling settings."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distill import digest
from distill.data.conversation import MISSING, Chat, Conversation
from distill.data.template.renderer import Renderer, reply_places
from distill.data.template.turns import MAX_TEXT
from distill.data.values import BadRow

_SAMPLED_REPLIES = 1000  # Logged replies that are not trained on are tokenised only for their lengths.
_COMMON_VALUES = 8
_COMMON_SETTINGS = 32
_RANGES = {"temperature": (0, 2), "top_p": (1e-3, 1), "top_k": (-1, 1 << 20)}  # What servers accept.


@dataclass
class Survey:
    lost: dict[str, dict[str, Any]] = field(default_factory=dict)  # By kind: a count of rows, and the first's place.
    prompts: "array[int]" = field(default_factory=lambda: array("i"))
    replies: "array[int]" = field(default_factory=lambda: array("i"))
    sampling: dict[str, Counter[float]] = field(default_factory=lambda: defaultdict(Counter))
    settings: Counter[tuple[tuple[str, float], ...]] = field(default_factory=Counter)  # Those that we apply, jointly.
    _turns: dict[str, frozenset[str]] = field(default_factory=dict)  # Request logs repeat a turn in every later row.

    def add_request(self, sampling: dict[str, float]) -> None:
        """Record the sampling settings that a row states, even if it repeats an earlier row's prompt."""
        rounded = {name: round(value, 3) for name, value in sampling.items()}
        for name, value in rounded.items():
            self.sampling[name][value] += 1
        self.settings[tuple((name, rounded[name]) for name in _RANGES if name in rounded)] += 1

    def add_lengths(self, prompt: int, reply: int, is_sample: bool) -> None:
        """Record the tokens of a row's prompt, and of any reply. Of replies that are a sample, the first count."""
        self.prompts.append(prompt)
        if reply and not (is_sample and self._has_sample):
            self.replies.append(reply)

    @property
    def _has_sample(self) -> bool:
        return len(self.replies) >= _SAMPLED_REPLIES

    def measure_unused_reply(self, conversation: Conversation, renderer: Renderer) -> int:
        """Return the tokens of a last reply that is not trained on, or 0 if there is none or no more are wanted."""
        chat = conversation.content
        if not isinstance(chat, Chat):
            return sum(len(turn.reply or ()) for turn in chat[-1:])
        if self._has_sample or not (places := reply_places(chat)):
            return 0
        message = chat.messages[places[-1]]
        text = (message.get("reasoning", "") + message["content"])[: MAX_TEXT // 32]
        return len(renderer.continuation((), text.encode(errors="replace").decode()))

    def earlier_losses(self, conversation: Conversation, renderer: Renderer) -> Iterator[str]:
        """Yield what the replies before the last one lose. Each is tried after a short prompt, to save time."""
        chat = conversation.content
        if not isinstance(chat, Chat):
            return
        for count in reply_places(chat)[:-1]:
            alone = replace(chat, messages=[{"role": "user", "content": "a"}, chat.messages[count]], pending=())
            key = digest(ascii(alone))
            if key not in self._turns:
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
            "lengths": {"prompts": length_summary(self.prompts), "replies": length_summary(self.replies)},
            "sampling": {name: {f"{value:g}": rows for value, rows in values} for name, values in common.items()},
            "sampling_settings": [dict(each, rows=rows) for each, rows in self.settings.most_common(_COMMON_SETTINGS)],
        }


def prompt_losses(conversation: Conversation, renderer: Renderer) -> set[str]:
    """Return what a conversation's prompt loses, in the template or in the log."""
    messages = conversation.content.messages if isinstance(conversation.content, Chat) else []
    return renderer.prompt_losses(conversation) | {f"{m[MISSING]} not in the log" for m in messages if MISSING in m}


def length_summary(lengths: Sequence[int]) -> dict[str, int] | None:
    """Summarise lengths in tokens, or return None if there are none."""
    if not lengths:
        return None
    values = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf").tolist()
    return {"count": len(lengths)} | dict(zip(("min", "median", "p95", "max"), values, strict=True))


def logged_sampling(summary: dict[str, Any], default_temperature: float) -> dict[str, Any]:
    """Return the sampling keys that a typical request states, given the content of a data.json.

    That is the commonest request at the median temperature. One that states no temperature has the default.
    """
    candidates = [part.get("sampling_settings", []) for part in (summary.get("eval"), summary) if part]
    stating = next((rows for rows in candidates if any(row.keys() - {"rows"} for row in rows)), ())
    requests = [
        {name: row[name] for name, (low, high) in _RANGES.items() if low <= row.get(name, math.nan) <= high}
        for row in stating
    ]
    if not requests:
        return {}
    temperatures = [request.get("temperature", default_temperature) for request in requests]
    median = np.quantile(temperatures, 0.5, weights=[row["rows"] for row in stating], method="inverted_cdf")
    typical = requests[temperatures.index(median)]
    return typical | ({"top_k": max(0, int(typical["top_k"]))} if "top_k" in typical else {})
