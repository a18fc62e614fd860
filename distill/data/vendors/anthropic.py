"""Adapts Anthropic's Messages API and its batches."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.values import pick
from distill.data.vendors.base import HIDDEN_REASONING, IMAGE, Fields, Vendor, Words, pick_fields


class Anthropic(Vendor):
    rank = 50
    words = Words(
        response_ids=("msg",),
        request_options=("stop_sequences", "thinking", "anthropic_version"),
        constraints={
            "response_format": ("output_format", "output_config.format"),
            "stop": ("stop_sequences",),
            "thinking_budget": ("thinking.type",),
        },
        neutral={"tool_choice": ("auto", "false"), "thinking_budget": ("adaptive",)},
        everyday=("output_format",),
        image_holders=("image", "source"),
        endings=("stop_reason",),
        unfinished=(
            "max_tokens",
            "stop_sequence",
            "pause_turn",
            "refusal",
            "model_context_window_exceeded",
            "schema_enforcement_failed",
        ),
        stream_starts=("message_start",),
        part_keys=("thinking", "signature", "id", "name", "input", "citations"),
    )

    def request(self, fields: Fields) -> Fields:
        is_batch_result = pick(fields.get("result"), "type") == "succeeded"
        return pick_fields(fields, response="result.message") if is_batch_result else {}

    def part(self, part: Fields) -> Fields | None:
        match part.get("type"):
            case "thinking" | "redacted_thinking":
                return {"reasoning": part["thinking"]} if part.get("thinking") else {MISSING: HIDDEN_REASONING}
            case "tool_use":
                return {"tool_calls": [pick_fields(part, "id", "name", arguments="input")]}
            case "tool_result":
                return {"role": "tool"} | pick_fields(part, "content", tool_call_id="tool_use_id")
            case "image":  # transformers' chats have this type too.
                return {IMAGE: part}
        return None

    def is_content(self, part: Fields) -> bool:
        return part.get("type") == "image" or (pick(part, "type") == "document" and bool(pick(part, "source")))

    def tools(self, tool: Fields) -> list[Any] | None:
        # The Model Context Protocol lists tools in the same way.
        function = pick_fields(tool, "name", "description", parameters="input_schema")
        return [function] if "parameters" in function else None
