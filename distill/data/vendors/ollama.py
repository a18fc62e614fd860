"""Adapts Ollama's /api/chat and /api/generate."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.values import pick, unpack
from distill.data.vendors.base import MEDIA, RAW, Fields, Vendor, Words, pick_fields, pick_settings


class Ollama(Vendor):
    rank = 80
    words = Words(settings=("options",), endings=("done_reason",), response_marks=("done",))

    def request(self, fields: Fields) -> Fields:
        options = fields.get("options")
        think = fields.get("think")
        found = pick_settings(options) | pick_fields(options, repetition_penalty="repeat_penalty")
        is_ollama = "model" in fields and not fields.keys().isdisjoint(("options", "keep_alive", "think", "system"))
        schema = pick_fields(fields, response_format="format") if _is_format(fields) else {}
        if not (is_ollama or "done" in fields or pick(fields.get("response"), "done") is not None):
            return schema
        found |= schema | pick_fields(fields, chat_template="template")
        if think is not None:
            found["enable_thinking" if isinstance(think, bool) else "reasoning_effort"] = think
        return found | {RAW: fields.get("raw") is True}  # Unlike a completion request, its prompt gets the template.

    def entry(self, entry: Fields) -> Fields | None:
        if "role" not in entry or not (entry.get("tool_name") or entry.get("images")):
            return None
        return entry | pick_fields(entry, name="tool_name") | ({MISSING: MEDIA} if entry.get("images") else {})

    def response(self, body: Fields) -> list[Any] | None:
        ending = {"done_reason": "length" if body.get("done") is False else body.get("done_reason")}
        if isinstance(message := pick(body, "message"), dict) and pick(message, "role") == "assistant":
            return [message | pick_fields(ending, "done_reason") | pick_fields(body, "finish_reason")]
        if isinstance(body.get("done"), bool) and "model" in body and isinstance(body.get("response", ""), str):
            return [{"role": "assistant"} | pick_fields(body, "thinking", content="response") | ending]
        return None


def _is_format(fields: Fields) -> bool:
    """Return whether `format` asks a model for JSON. A data set may have a column of that name too."""
    return "model" in fields and (fields.get("format") == "json" or isinstance(unpack(fields.get("format")), dict))
