"""Defines the one form in which training and evaluation see a row of data, whatever shape it came in."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from distill import Prompt

# A message is in the form that chat templates take: `role`, `content` as text, and any `name`, `tool_call_id`,
# `tool_calls` with parsed arguments, and reasoning. The reasoning stands under all its names, as a template knows one.
Message = dict[str, Any]
REASONING = ("reasoning_content", "reasoning", "thinking")
# Our own marks on a message, which no template sees. MISSING names what the log refers to but does not hold.
CUT_OFF = "_cut_off"
UNSUPERVISED = "_unsupervised"
MISSING = "_missing"
# On a last reply: the message that the request began it with. The reply then holds only what the model added.
PREFILL = "_prefill"
# An image stands in a message's text as its name between two private characters. Lines join it to other parts.
IMAGE_MARK = re.compile("\n?\ue001([0-9a-f]{64})\ue001\n?")


def image_mark(name: str) -> str:
    return f"\ue001{name}\ue001"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    pending: tuple[str, ...] = ()  # Later user turns, each of which waits for the model's own reply.
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # Arguments of the template.
    raw: bool = False  # A completion request: its text goes to the model as it is.

    def images(self, count: int | None = None) -> list[str]:
        """Return the names of the images in the first `count` messages."""
        texts = (message["content"] for message in self.messages[:count])
        return [name for text in texts if "\ue001" in text for name in IMAGE_MARK.findall(text)]  # `in` is far faster.

    def prefill(self, count: int) -> Message | None:
        """Return the start that the request gave to the reply after `count` messages, if it gave one."""
        return self.messages[count].get(PREFILL) if 0 <= count < len(self.messages) else None

    def request(self, count: int) -> "Chat":
        """Return the chat as it was when the reply after `count` messages was asked for."""
        start = self.prefill(count)
        begun = [{"role": "assistant", "content": "", PREFILL: start}] if start else []
        return replace(self, messages=[*self.messages[:count], *begun], pending=())

    @property
    def has_pending_images(self) -> bool:
        return any(map(IMAGE_MARK.search, self.pending))

    @property
    def openings(self) -> list[int]:
        """Return where each reply begins, as the number of messages after which a server was, or would be, asked."""
        roles = [*(message["role"] for message in self.messages), "assistant"]
        first = roles.index("user") if "user" in roles else len(roles)
        return [i for i in range(first + 1, len(roles)) if roles[i] == "assistant" != roles[i - 1]]


class Turn(NamedTuple):
    prompt: Prompt
    reply: tuple[int, ...] | None = None  # As logged.
    chat: Chat | None = None  # The chat that the prompt was rendered from.


Content = Chat | tuple[Turn, ...]  # Turns, if the row held token ids.


@dataclass(frozen=True)
class Conversation:
    prompt: Prompt  # That of the last turn whose context is known. Evaluation starts here.
    content: Content = ()
    category: str | None = None
    source: str | None = None
    # The rest is set for held-out prompts. It is no part of the repr, whose hash names a stored run's test.
    group: int | None = field(default=None, repr=False, compare=False)  # Rows of one real conversation share it.
    weight: float = field(default=1.0, repr=False, compare=False)  # The traffic that it stands for; 1 on average.
    prefix: int = field(default=0, repr=False, compare=False)  # The first tokens, which other conversations have too.
