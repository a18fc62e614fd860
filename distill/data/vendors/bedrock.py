"""Adapts Amazon Bedrock's Converse API, its invocation logs and its batch files."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.rows import as_json, listed, pick
from distill.data.vendors.base import HIDDEN_REASONING, Fields, Vendor, fields_of, settings_in


class Bedrock(Vendor):
    envelopes = ("input.inputBodyJson", "modelInput")
    unfinished = ("guardrail_intervened", "content_filtered", "malformed_model_output", "malformed_tool_use")

    def request(self, fields: Fields) -> Fields:
        found = settings_in(pick(fields, "inferenceConfig")) | settings_in(pick(fields, "additionalModelRequestFields"))
        logged = fields_of(fields, response="output.outputBodyJson") | fields_of(fields, response="modelOutput")
        return found | logged | fields_of(fields, tools="toolConfig.tools")

    def part(self, part: Fields) -> Fields | None:
        if call := pick(part, "toolUse"):
            return {"tool_calls": [fields_of(call, "name", id="toolUseId", arguments="input")]}
        if result := pick(part, "toolResult"):
            blocks = [_typed(block) for block in listed(pick(result, "content"))]
            return {"role": "tool", "content": blocks or None} | fields_of(result, tool_call_id="toolUseId")
        if reasoning := pick(part, "reasoningContent"):
            return fields_of(reasoning, reasoning="reasoningText.text") or {MISSING: HIDDEN_REASONING}
        if pick(part, "cachePoint"):
            return {}
        guarded, cited = (fields_of(part, content=at) for at in ("guardContent.text.text", "citationsContent.content"))
        return guarded or cited or None

    def tools(self, tool: Fields) -> list[Any] | None:
        if function := fields_of(pick(tool, "toolSpec"), "name", "description", parameters="inputSchema.json"):
            return [function]
        return [] if pick(tool, "cachePoint") else None

    def response(self, body: Fields) -> list[Any] | None:
        ending = fields_of(body, "stop_reason")
        if isinstance(message := pick(body, "output.message"), dict) and "role" in message:
            return [message | ending]
        if ending and "generation" in body:  # InvokeModel returns each model's own body, and this is Llama's.
            return [{"role": "assistant", "content": body["generation"]} | ending]
        return None


def _typed(block: Any) -> Fields:
    """Convert a block of a tool's result to a part. One that is neither text nor JSON counts as a file."""
    text = pick(block, "text") if pick(block, "json") is None else as_json(pick(block, "json"))
    return {"type": "file"} if text is None else {"type": "text", "text": text}
