"""Adapts OpenAI's chat, completions and Responses APIs, which most servers also speak."""

from typing import Any

from distill.data.conversation import MISSING
from distill.data.values import BadRow, as_list, pick
from distill.data.vendors.base import (
    EARLIER_TURNS,
    HIDDEN_REASONING,
    IMAGE,
    Fields,
    Vendor,
    Words,
    is_function,
    pick_fields,
)

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_PARTS = ("image_url", "input_image")
_OTHER_MEDIA = ("input_audio", "video_url", "file", "input_file")


class OpenAiChat(Vendor):
    rank = 30
    words = Words(
        envelopes=("body", "request", "params", "kwargs"),
        response_ids=("chatcmpl", "cmpl", "req"),
        request_marks=("model", "max_tokens", "custom_id"),
        settings=("extra_body",),
        constraints={
            "response_format": (),
            "tool_choice": ("function_call",),
            "parallel_tool_calls": (),
            "stop": (),
            "max_tokens": ("max_completion_tokens", "max_output_tokens"),
            "logit_bias": (),
            "suffix": (),
        },
        neutral={"tool_choice": ("auto",), "parallel_tool_calls": ("true", "1")},
        everyday=("suffix",),
        roles={"tool": ("function",)},
        image_holders=("image_url",),
        endings=("finish_reason",),
        unfinished=("length", "content_filter"),
        speaker_keys=("role",),
        speakers=("assistant",),
        message_keys=("content", "tool_calls", "function_call"),
        part_keys=("type", "text"),
    )

    def part(self, part: Fields) -> Fields | None:
        if part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str) and not part.get("thought"):
            return {"content": part["text"]}
        if part.get("type") in _IMAGE_PARTS:
            return {IMAGE: part}
        return pick_fields(part, content="refusal") if part.get("type") == "refusal" else None

    def is_content(self, part: Fields) -> bool:
        return part.get("type") in (*_TEXT_PARTS, *_IMAGE_PARTS, *_OTHER_MEDIA)

    def defines_tool(self, value: Fields) -> bool:
        return is_function(pick(value, "function") or value)

    def response(self, body: Fields) -> list[Any] | None:
        choices = body.get("choices")
        marks = ("message", "delta", "text", "finish_reason")  # A quiz has choices too.
        if not isinstance(choices, list) or not all(isinstance(c, dict) and c.keys() & marks for c in choices):
            return None
        return [choice_entry(choice) for choice in choices[:1]]


class OpenAiResponses(Vendor):
    rank = 40
    words = Words(
        response_ids=("resp", "msg"),
        constraints={"response_format": ("text.format",)},
        prefill_statuses=("in_progress", "incomplete"),  # vLLM continues such an item.
        unfinished=("incomplete", "in_progress", "cancelled", "max_output_tokens"),
        stream_starts=("response.created",),
        part_keys=("annotations", "logprobs"),
    )

    def request(self, fields: Fields) -> Fields:
        if "input" not in fields:
            return {}
        stored = fields.get("conversation")
        is_stored = pick(stored, "id") or (isinstance(stored, str) and stored.startswith("conv_"))
        has_history = "previous_response_id" in fields or is_stored
        found = pick_fields(fields.get("reasoning"), reasoning_effort="effort")
        if fields.get("status") == "incomplete":
            found["finish_reason"] = "incomplete"
        if has_history:
            found |= {MISSING: EARLIER_TURNS, "conversation": None}
        return found

    def entry(self, entry: Fields) -> Fields | None:
        kind = str(entry.get("type"))
        ending = pick_fields(entry, finish_reason="status") if "type" in entry else {}
        if "role" in entry:
            return entry | ending if kind == "message" else None
        if kind in ("function_call", "custom_tool_call"):
            call = pick_fields(entry, "name", id="call_id") | {"arguments": entry.get("arguments", entry.get("input"))}
            return {"role": "assistant", "tool_calls": [call]} | ending
        if kind in ("function_call_output", "custom_tool_call_output"):
            return {"role": "tool"} | pick_fields(entry, content="output", tool_call_id="call_id")
        if kind == "reasoning" and "value" not in entry:
            text = entry.get("content") or entry.get("summary")
            return {"role": "assistant"} | ({"reasoning": text} if text else {MISSING: HIDDEN_REASONING}) | ending
        if kind == "item_reference" or (kind.endswith("_call") and "_" in str(entry.get("id"))):
            raise BadRow("a Responses item that only OpenAI's server can read, such as a built-in tool's call")
        return None

    def response(self, body: Fields) -> list[Any] | None:
        items = as_list(body.get("output"))
        are_items = all(isinstance(item, dict) and "type" in item and self.entry(item) for item in items)
        if not are_items or not (items or body.get("object") == "response"):
            return None
        if body.get("incomplete_details") or body.get("status") in self.words.unfinished:
            return [*items, {"role": "assistant", "finish_reason": "incomplete"}]
        return items


def choice_entry(choice: Any) -> Fields:
    """Translate a choice of a chat or completion response to an entry."""
    message = choice.get("message", {"content": choice.get("text")}) if isinstance(choice, dict) else None
    if not isinstance(message, dict):
        raise BadRow("the response holds no message")
    return message | {"role": "assistant", "finish_reason": choice.get("finish_reason")}


def has_text_choice(body: Fields) -> bool:
    """Return whether a body has a choice as the completions API writes them: with a text, and no message."""
    return any(pick(c, "text") is not None and not pick(c, "message") for c in as_list(body.get("choices")))
