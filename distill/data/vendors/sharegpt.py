"""Adapts ShareGPT's conversations, and LLaMA-Factory's additions to them."""

import re

from distill.data.conversation import MISSING
from distill.data.values import as_list, field_name, normal_fields
from distill.data.vendors.base import MEDIA, Fields, Vendor, Words, pick_fields


class ShareGpt(Vendor):
    rank = 90
    words = Words(
        threads=("message_tree",),  # OpenAssistant's.
        roles={
            "user": ("human",),
            "assistant": ("gpt", "chatgpt", "bing", "bard", "ai", "bot"),
            "tool": ("observation",),
        },
        speaker_keys=("from",),
        speakers=("gpt", "ai"),
        message_keys=("value",),
    )

    def entry(self, entry: Fields) -> Fields | None:
        fields = normal_fields(entry)
        speaker = fields.get("role", fields.get("from"))
        text = fields.get("content", fields.get("value"))
        if field_name(speaker) in ("function_call", "tool_call"):
            thought = re.match(r"(?s)\s*<think>(.*?)</think>(.*)", text) if isinstance(text, str) else None
            calls = {"reasoning": thought[1].strip(), "tool_calls": thought[2]} if thought else {"tool_calls": text}
            return fields | {"role": "assistant", "content": None} | calls
        is_turn = speaker and ("value" in entry or ("from" in entry and entry.keys() & {"content", "tool_calls"}))
        return fields | {"role": speaker, "content": text} if is_turn else None


class LlamaFactory(Vendor):
    rank = 100

    def request(self, fields: Fields) -> Fields:
        return {MISSING: MEDIA} if any(as_list(fields.get(key)) for key in ("images", "videos", "audios")) else {}

    def part(self, part: Fields) -> Fields | None:
        names = {"text": "content", "reasoning": "reasoning", "tool_call": "tool_calls"}
        name = names.get(str(part.get("type")))
        return (pick_fields(part, **{name: "value"}) or None) if name else None
