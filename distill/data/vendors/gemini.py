"""Adapts Gemini's generateContent, as its REST API and its SDK spell it."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.rows import listed, pick
from distill.data.vendors.base import EARLIER_TURNS, Fields, Vendor, fields_of, settings_in


class Gemini(Vendor):
    unfinished = ("safety", "recitation", "blocklist", "prohibited_content", "spii", "malformed_function_call")

    def request(self, fields: Fields) -> Fields:
        contents = listed(fields.get("contents"))
        has_turns = any(pick(entry, "parts") for entry in contents)
        is_prompt = "model" in fields and fields.keys().isdisjoint(("prompt", "question", "instruction", "messages"))
        if not has_turns and not (contents and is_prompt):
            return {}
        found: Fields = {"messages": contents if has_turns else [{"parts": contents}]}
        for holder in (pick(fields, "generationConfig"), fields.get("config"), fields):
            system = pick(holder, "systemInstruction")
            found |= settings_in(holder) | ({"system": pick(system, "parts") or system} if system else {})
            found |= {MISSING: EARLIER_TURNS} if pick(holder, "cachedContent") else {}
        return found

    def entry(self, entry: Fields) -> Fields | None:
        if "parts" not in entry or entry.get("content"):
            return None
        return entry | {"role": entry.get("role") or "user", "content": entry["parts"]}

    def part(self, part: Fields) -> Fields | None:
        if part.get("thought"):
            return fields_of(part, reasoning="text")
        if call := pick(part, "functionCall"):
            return {"tool_calls": [fields_of(call, "id", "name", arguments="args")]}
        if result := pick(part, "functionResponse"):
            return {"role": "tool"} | fields_of(result, "name", content="response", tool_call_id="id")
        return {} if len(part) == 1 and pick(part, "thoughtSignature") else None

    def tools(self, tool: Fields) -> list[Any] | None:
        declared = listed(pick(tool, "functionDeclarations"))
        functions = [fields_of(each, "name", "description", "parameters") for each in declared]
        schemas = [fields_of(each, parameters="parametersJsonSchema") for each in declared]
        return [_json_schema(function) | schema for function, schema in zip(functions, schemas, strict=True)] or None

    def response(self, body: Fields) -> list[Any] | None:
        candidate = next(iter(listed(body.get("candidates"))), None)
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
