"""Adapts Amazon Bedrock's Converse API, its invocation logs and its batch files."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.values import as_json, as_list, pick
from distill.data.vendors.base import (
    HIDDEN_REASONING,
    IMAGE,
    Fields,
    Vendor,
    Words,
    is_function,
    pick_fields,
    pick_settings,
)


class Bedrock(Vendor):
    rank = 70
    words = Words(
        envelopes=("input.inputbodyjson", "modelinput"),
        request_marks=("modelid", "inferenceconfig", "recordid"),
        settings=("inference_config", "additional_model_request_fields"),
        constraints={
            "response_format": ("output_config.text_format",),
            "tool_choice": ("tool_config.tool_choice",),
            "stop": ("stop_sequences",),
        },
        cache_markers=("cache_point",),
        image_holders=("image", "source"),
        endings=("stop_reason",),
        unfinished=("guardrail_intervened", "content_filtered", "malformed_model_output", "malformed_tool_use"),
    )

    def request(self, fields: Fields) -> Fields:
        found = pick_settings(pick(fields, "inferenceConfig")) | pick_settings(
            pick(fields, "additionalModelRequestFields")
        )
        logged = pick_fields(fields, response="output.outputBodyJson") | pick_fields(fields, response="modelOutput")
        return found | logged | pick_fields(fields, tools="toolConfig.tools")

    def part(self, part: Fields) -> Fields | None:
        if call := pick(part, "toolUse"):
            return {"tool_calls": [pick_fields(call, "name", id="toolUseId", arguments="input")]}
        if result := pick(part, "toolResult"):
            blocks = [_result_part(block) for block in as_list(pick(result, "content"))]
            return {"role": "tool", "content": blocks or None} | pick_fields(result, tool_call_id="toolUseId")
        if reasoning := pick(part, "reasoningContent"):
            return pick_fields(reasoning, reasoning="reasoningText.text") or {MISSING: HIDDEN_REASONING}
        if pick(part, "cachePoint"):
            return {}
        if len(part) == 1 and pick(part, "image.source"):
            return {IMAGE: part}
        guarded = pick_fields(part, content="guardContent.text.text")
        return guarded or pick_fields(part, content="citationsContent.content") or None

    def defines_tool(self, value: Fields) -> bool:
        return is_function(pick(value, "toolSpec"))

    def tools(self, tool: Fields) -> list[Any] | None:
        if function := pick_fields(pick(tool, "toolSpec"), "name", "description", parameters="inputSchema.json"):
            return [function]
        return [] if pick(tool, "cachePoint") else None

    def response(self, body: Fields) -> list[Any] | None:
        ending = pick_fields(body, "stop_reason")
        if isinstance(message := pick(body, "output.message"), dict) and "role" in message:
            return [message | ending]
        if ending and "generation" in body:  # InvokeModel returns each model's own body, and this is Llama's.
            return [{"role": "assistant", "content": body["generation"]} | ending]
        return None


def _result_part(block: Any) -> Fields:
    """Convert a block of a tool's result to a part. One that is neither text nor JSON counts as a file."""
    text = pick(block, "text") if pick(block, "json") is None else as_json(pick(block, "json"))
    return {"type": "file"} if text is None else {"type": "text", "text": text}
