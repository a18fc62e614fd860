"""Adapts Ollama's /api/chat and /api/generate."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.rows import pick, unpacked
from distill.data.vendors.base import MEDIA, Fields, Vendor, fields_of, settings_in


class Ollama(Vendor):
    def request(self, fields: Fields) -> Fields:
        options = fields.get("options")
        think = fields.get("think")
        found = settings_in(options) | fields_of(options, repetition_penalty="repeat_penalty")
        is_ollama = "model" in fields and not fields.keys().isdisjoint(("options", "keep_alive", "think", "system"))
        schema = fields_of(fields, response_format="format") if _is_format(fields) else {}
        if not (is_ollama or "done" in fields or pick(fields.get("response"), "done") is not None):
            return schema
        found |= schema | fields_of(fields, chat_template="template")
        if think is not None:
            found["enable_thinking" if isinstance(think, bool) else "reasoning_effort"] = think
        return found | {"_raw": fields.get("raw") is True}  # Unlike a completion request, its prompt gets the template.

    def entry(self, entry: Fields) -> Fields | None:
        if "role" not in entry or not (entry.get("tool_name") or entry.get("images")):
            return None
        return entry | fields_of(entry, name="tool_name") | ({MISSING: MEDIA} if entry.get("images") else {})

    def response(self, body: Fields) -> list[Any] | None:
        ending = {"done_reason": "length" if body.get("done") is False else body.get("done_reason")}
        if isinstance(message := pick(body, "message"), dict) and pick(message, "role") == "assistant":
            return [message | fields_of(ending, "done_reason") | fields_of(body, "finish_reason")]
        if isinstance(body.get("done"), bool) and "model" in body and isinstance(body.get("response", ""), str):
            return [{"role": "assistant"} | fields_of(body, "thinking", content="response") | ending]
        return None


def _is_format(fields: Fields) -> bool:
    """Return whether `format` asks a model for JSON. A data set may have a column of that name too."""
    return "model" in fields and (fields.get("format") == "json" or isinstance(unpacked(fields.get("format")), dict))
