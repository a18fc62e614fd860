"""Adapts Anthropic's Messages API and its batches."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.rows import pick
from distill.data.vendors.base import HIDDEN_REASONING, Fields, Vendor, fields_of


class Anthropic(Vendor):
    unfinished = (
        *("max_tokens", "stop_sequence", "pause_turn", "refusal"),
        *("model_context_window_exceeded", "schema_enforcement_failed"),
    )

    def request(self, fields: Fields) -> Fields:
        return fields_of(fields, response="result.message") if pick(fields.get("result"), "type") == "succeeded" else {}

    def part(self, part: Fields) -> Fields | None:
        match part.get("type"):
            case "thinking" | "redacted_thinking":
                return {"reasoning": part["thinking"]} if part.get("thinking") else {MISSING: HIDDEN_REASONING}
            case "tool_use":
                return {"tool_calls": [fields_of(part, "id", "name", arguments="input")]}
            case "tool_result":
                return {"role": "tool"} | fields_of(part, "content", tool_call_id="tool_use_id")
        return None

    def tools(self, tool: Fields) -> list[Any] | None:
        # The Model Context Protocol lists tools in the same way.
        function = fields_of(tool, "name", "description", parameters="input_schema")
        return [function] if "parameters" in function else None
