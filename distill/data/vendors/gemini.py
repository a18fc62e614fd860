"""Adapts Gemini's generateContent, as its REST API and its SDK spell it."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.values import as_list, pick
from distill.data.vendors.base import EARLIER_TURNS, IMAGE, Fields, Vendor, Words, pick_fields, pick_settings


class Gemini(Vendor):
    rank = 60
    words = Words(
        conversations=("contents",),
        request_marks=("generationconfig",),
        settings=("generation_config", "config"),
        constraints={
            "response_format": ("response_schema", "response_json_schema", "response_mime_type"),
            "tool_choice": ("tool_config.function_calling_config.mode",),
            "stop": ("stop_sequences",),
            "thinking_budget": ("thinking_config.thinking_level", "thinking_config.thinking_budget"),
        },
        neutral={"tool_choice": ("auto", "mode_unspecified"), "thinking_budget": ("-1",)},
        roles={"assistant": ("model",), "tool": ("function_response",)},
        image_holders=("inline_data", "file_data", "file_uri"),
        unfinished=("safety", "recitation", "blocklist", "prohibited_content", "spii", "malformed_function_call"),
        speakers=("model",),
        message_keys=("parts",),
    )

    def request(self, fields: Fields) -> Fields:
        contents = as_list(fields.get("contents"))
        has_turns = any(pick(entry, "parts") for entry in contents)
        is_prompt = "model" in fields and fields.keys().isdisjoint(("prompt", "question", "instruction", "messages"))
        if not has_turns and not (contents and is_prompt):
            return {}
        found: Fields = {"messages": contents if has_turns else [{"parts": contents}]}
        for holder in (pick(fields, "generationConfig"), fields.get("config"), fields):
            found |= pick_settings(holder)
            if system := pick(holder, "systemInstruction"):
                found["system"] = pick(system, "parts") or system
            if pick(holder, "cachedContent"):
                found[MISSING] = EARLIER_TURNS
        return found

    def entry(self, entry: Fields) -> Fields | None:
        if "parts" not in entry or entry.get("content"):
            return None
        return entry | {"role": entry.get("role") or "user", "content": entry["parts"]}

    def part(self, part: Fields) -> Fields | None:
        media = pick(part, "inlineData") or pick(part, "fileData")
        if str(pick(media, "mimeType")).startswith("image/"):
            # An image among the thoughts can be left out.
            return {IMAGE: part, "reasoning": part.get("text")} if part.get("thought") else {IMAGE: part}
        if part.get("thought"):
            return pick_fields(part, reasoning="text")
        if call := pick(part, "functionCall"):
            return {"tool_calls": [pick_fields(call, "id", "name", arguments="args")]}
        if result := pick(part, "functionResponse"):
            return {"role": "tool"} | pick_fields(result, "name", content="response", tool_call_id="id")
        return {} if len(part) == 1 and pick(part, "thoughtSignature") else None

    def is_content(self, part: Fields) -> bool:
        return bool(pick(part, "functionResponse"))

    def defines_tool(self, value: Fields) -> bool:
        return bool(pick(value, "functionDeclarations"))

    def tools(self, tool: Fields) -> list[Any] | None:
        declared = as_list(pick(tool, "functionDeclarations"))
        functions = [pick_fields(each, "name", "description", "parameters") for each in declared]
        schemas = [pick_fields(each, parameters="parametersJsonSchema") for each in declared]
        return [_json_schema(function) | schema for function, schema in zip(functions, schemas, strict=True)] or None

    def response(self, body: Fields) -> list[Any] | None:
        candidate = next(iter(as_list(body.get("candidates"))), None)
        parts = pick(candidate, "content.parts")
        ending = pick(candidate, "finishReason")
        if not parts and not ending:
            return [] if pick(body, "promptFeedback.blockReason") else None
        is_whole = str(ending or "STOP").upper().endswith("STOP")  # It has some twenty other reasons.
        return [{"role": "assistant", "content": parts, "finish_reason": "stop" if is_whole else "length"}]


def _json_schema(value: Any) -> Any:
    """Write the names of types in lower case, where Gemini's schemas have capitals."""
    if isinstance(value, dict):
        return {k: v.lower() if k == "type" and isinstance(v, str) else _json_schema(v) for k, v in value.items()}
    return list(map(_json_schema, value)) if isinstance(value, list) else value
