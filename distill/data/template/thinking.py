"""Finds how a chat template marks reasoning, and separates a reply's reasoning from its answer."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from distill import shared_length
from distill.data.conversation import CUT_OFF, REASONING, Message
from distill.data.template.forms import mark, marked_call
from distill.data.values import BadRow

_NAMED_TAG = re.compile(r"(?i)</?((?:\w+[:|])?(?:think|thinking|reasoning|thought))>|\[/(think)\]")
_LAST_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])\s*$")


class Tags(NamedTuple):
    """Holds the text before and after reasoning, with the white space that goes with it."""

    open: str
    close: str


_USUAL = Tags("<think>", "</think>")  # Logs use these whatever the template does.


def common_start(first: str, second: str) -> int:
    """Return the length of the start that two texts share, without ending inside a tag."""
    length = shared_length(first, second)
    partial = re.search(r"(<[^<>\s]*|\[[^\[\]\s]*)$", first[max(0, length - 40) : length])
    return length - len(partial[0]) if partial and length < min(len(first), len(second)) else length


def find_tags(jinja: str, render: Callable[[list[Message]], str]) -> Tags | None:
    """Return a template's tags: those that it names, those around reasoning that it renders, or one that it opens."""
    names = sorted(_NAMED_TAG.findall(jinja), key=lambda found: found[0] != "think" and not found[1])
    if names:
        angled, square = names[0]
        return Tags(f"<{angled}>\n", f"\n</{angled}>\n\n") if angled else Tags(f"[{square}]", f"[/{square}]")
    user = {"role": "user", "content": mark(0)}
    answer = {"role": "assistant", "content": mark(1)}
    for reply in (answer, answer | {"tool_calls": [marked_call(mark(3))]}):  # Some show reasoning only beside a call.
        with suppress(BadRow):
            plain = render([user, reply])
            before, found, after = render([user, reply | dict.fromkeys(REASONING, mark(2))]).partition(mark(2))
            start = common_start(before, plain)
            last = _LAST_TAG.search(before)
            close = after.removesuffix(plain[start:]) if after != plain[start:] else after
            opening = before[start:] if before[start:].strip() else last[0] if last else ""
            close = close.partition(mark(1))[0]
            tags = Tags(opening, re.split(r"(?<=[>\]])", close)[0] if mark(3) in close else close)
            if found:
                return tags if all(map(str.strip, tags)) else None
    with suppress(BadRow):
        if last := _LAST_TAG.search(render([user])):
            opening = last[1]
            close = f"{last[1][0]}/{last[1][1:]}"
            if close in jinja and close not in render([user, answer]):
                return Tags(f"{opening}\n", f"\n{close}\n\n")
    return None


def has_reasoning(start: Message, tags: Tags) -> bool:
    """Return whether a prefill holds reasoning or its tags."""
    return "reasoning" in start or any(tag.strip() in start["content"] for tag in tags)


def rest_of_reasoning(start: Message, reply: Message, tags: Tags) -> str:
    """Return the text of a reply that continues a prefill, which may have left the reasoning open."""
    opening, close = map(str.strip, tags)
    reasoning = reply.get("reasoning", "")
    content = reply["content"]
    is_open = (opening in start["content"] or not start["content"]) and close not in start["content"]
    if not is_open:  # A server that sees no closing tag may take the whole answer for reasoning.
        return content or reasoning
    if close in content or (reply.get(CUT_OFF) and not (reasoning and content)):
        return reasoning + content
    return reasoning.rstrip("\n") + tags.close + content.lstrip("\n")


@dataclass(frozen=True)
class Thinking:
    """Describes the reasoning of the reply that follows `prompt`."""

    tags: Tags
    prompt: str

    @property
    def is_off(self) -> bool:
        """Return whether the prompt closes the reasoning, so that the model writes none."""
        opening, close = map(str.strip, self.tags)
        before = self.prompt.rstrip().removesuffix(close).rstrip()
        ending = self.prompt.rstrip()
        # Where reasoning is a message of its own, the text that follows it also ends every prompt.
        return ending.endswith(close) and (close[1:2] == "/" or before.endswith(opening))

    @property
    def is_open(self) -> bool:
        return not self.is_off and self.prompt.rstrip().endswith(self.tags.open.strip())

    def split(self, message: Message) -> tuple[str, str]:
        """Return a message's reasoning and its answer, whether the reasoning has a field or stands in the content."""
        content = message["content"]
        field = message.get("reasoning", "")
        pairs = [Tags(*map(str.strip, self.tags)), _USUAL]
        for opening, close in sorted(pairs, key=lambda tags: (tags.close not in content, tags.open not in content)):
            before, closed, after = content.partition(close)
            began = before.lstrip().startswith(opening) or (not field and (self.is_open or (self.is_off and closed)))
            began = began or (bool(closed) and _lacks_opening(before, opening, field))
            if began and (closed or message.get(CUT_OFF)):
                inline = before.lstrip().removeprefix(opening).lstrip("\n")
                pieces = [inline] if field.strip() in inline else [field, inline]
                return "\n".join(filter(None, pieces)), after.lstrip("\n")
        return field, content

    def prefill_text(self, start: Message) -> str:
        """Return the text that a prefill adds to the prompt."""
        if "reasoning" not in start:
            return self.drop_prompt_tags(start["content"])
        reasoning = ("" if self.is_open else self.tags.open) + start["reasoning"]
        return reasoning.rstrip("\n") + self.tags.close + start["content"] if start["content"] else reasoning

    def drop_prompt_tags(self, written: str) -> str:
        """Remove from a finished turn's text the tags that the prompt has already written."""
        if self.is_off:
            return self._drop_empty_block(written)
        if self.is_open and (self.prompt.endswith("\n") or written.lstrip().startswith(self.tags.open.strip())):
            return written.lstrip().removeprefix(self.tags.open.strip()).lstrip("\n")
        return written

    def has_one_block(self, written: str, said: str) -> bool:
        """Return whether reasoning opens and closes once, not counting tags that the reply has `said`."""
        opened, closed = (written.count(tag) - said.count(tag) for tag in map(str.strip, self.tags))
        return opened + self.is_open == 1 == closed

    def restore_reasoning(self, reasoning: str, written: str) -> str:
        """Put reasoning before the text of a turn, where the template strips it from finished turns."""
        opening, close = self.tags
        if self.prompt.endswith(opening.strip()) or opening.strip() + close.strip() in written:
            opening = opening.strip()  # This template puts no line breaks there.
            close = close.strip()
        answer = self._drop_empty_block(written).lstrip()
        return ("" if self.is_open else opening) + reasoning.strip() + close + answer

    def _drop_empty_block(self, written: str) -> str:
        opening, close = (re.escape(tag.strip()) for tag in self.tags)
        return re.sub(rf"^\s*({opening})?\s*{close}\n*", "", written)


def _lacks_opening(before: str, opening: str, field: str) -> bool:
    """Return whether the text before a closing tag is reasoning, which the logging server's prompt had opened."""
    if field:
        return before.strip() in ("", field.strip())
    return opening not in before and not before.endswith(("`", " '", ' "'))  # An answer may talk about the tags.
