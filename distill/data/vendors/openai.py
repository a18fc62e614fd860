"""Adapts OpenAI's chat, completions and Responses APIs, which most servers also speak."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.rows import BadRow, listed, pick
from distill.data.vendors.base import EARLIER_TURNS, HIDDEN_REASONING, Fields, Vendor, fields_of

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class OpenAiChat(Vendor):
    envelopes = ("body", "request", "params", "kwargs")
    unfinished = ("length", "model_length", "content_filter", "abort", "error")

    def part(self, part: Fields) -> Fields | None:
        if part.get("type", "text") in TEXT_PARTS and isinstance(part.get("text"), str) and not part.get("thought"):
            return {"content": part["text"]}
        return fields_of(part, content="refusal") if part.get("type") == "refusal" else None

    def response(self, body: Fields) -> list[Any] | None:
        choices = body.get("choices")
        marks = ("message", "delta", "text", "finish_reason")  # A quiz has choices too.
        if not isinstance(choices, list) or not all(isinstance(c, dict) and c.keys() & marks for c in choices):
            return None
        return [self.choice(choice) for choice in choices[:1]]

    def choice(self, choice: Any) -> Fields:
        message = choice.get("message", {"content": choice.get("text")}) if isinstance(choice, dict) else None
        if not isinstance(message, dict):
            raise BadRow("the response holds no message")
        return message | {"role": "assistant", "finish_reason": choice.get("finish_reason")}


class OpenAiResponses(Vendor):
    unfinished = ("incomplete", "in_progress", "cancelled", "max_output_tokens")

    def request(self, fields: Fields) -> Fields:
        if "input" not in fields:
            return {}
        stored = fields.get("conversation")
        is_stored = pick(stored, "id") or (isinstance(stored, str) and stored.startswith("conv_"))
        has_history = "previous_response_id" in fields or is_stored
        found = fields_of(fields.get("reasoning"), reasoning_effort="effort")
        found |= {"finish_reason": "incomplete"} if fields.get("status") == "incomplete" else {}
        return found | ({MISSING: EARLIER_TURNS, "conversation": None} if has_history else {})

    def entry(self, entry: Fields) -> Fields | None:
        kind = str(entry.get("type"))
        ending = fields_of(entry, finish_reason="status") if "type" in entry else {}
        if "role" in entry:
            return entry | ending if kind == "message" else None
        if kind in ("function_call", "custom_tool_call"):
            call = fields_of(entry, "name", id="call_id") | {"arguments": entry.get("arguments", entry.get("input"))}
            return {"role": "assistant", "tool_calls": [call]} | ending
        if kind in ("function_call_output", "custom_tool_call_output"):
            return {"role": "tool"} | fields_of(entry, content="output", tool_call_id="call_id")
        if kind == "reasoning" and "value" not in entry:
            text = entry.get("content") or entry.get("summary")
            return {"role": "assistant"} | ({"reasoning": text} if text else {MISSING: HIDDEN_REASONING}) | ending
        if kind == "item_reference" or (kind.endswith("_call") and "_" in str(entry.get("id"))):
            raise BadRow("a Responses item that only OpenAI's server can read, such as a built-in tool's call")
        return None

    def response(self, body: Fields) -> list[Any] | None:
        items = listed(body.get("output"))
        are_items = all(isinstance(item, dict) and "type" in item and self.entry(item) for item in items)
        if not are_items or not (items or body.get("object") == "response"):
            return None
        is_cut = body.get("incomplete_details") or body.get("status") in self.unfinished
        return [*items, *[{"role": "assistant", "finish_reason": "incomplete"}] * bool(is_cut)]
