"""Adapts LiteLLM's standard logging payload and the spend logs of its proxy."""

from distill.data.values import BadRow, pick, unpack
from distill.data.vendors.base import Fields, Vendor, Words, pick_settings


class LiteLlm(Vendor):
    rank = 10
    words = Words(
        envelopes=("proxy_server_request",),
        thread_holders=("litellm_params",),
        settings=("model_parameters",),
        reasoning_blocks=("thinking_blocks",),
    )

    def request(self, fields: Fields) -> Fields:
        # Its spend logs hold {} where they hold nothing.
        empty = {key: None for key in ("messages", "response") if "call_type" in fields and fields.get(key) == "{}"}
        return pick_settings(pick(fields, "model_parameters")) | empty

    def fault(self, fields: Fields) -> BadRow | None:
        if fields.keys().isdisjoint(("call_type", "proxy_server_request", "model_parameters")):
            return None
        if "embedding" in str(fields.get("call_type")):
            return BadRow("a request for an embedding")
        text = str([unpack(fields.get(key)) for key in ("messages", "input", "prompt", "response")])
        if "redacted-by-litellm" in text:
            return BadRow("LiteLLM redacted its text", "Log with turn_off_message_logging=false.")
        if "(litellm_truncated skipped" in text:
            return BadRow("LiteLLM shortened its text", "Raise MAX_STRING_LENGTH_PROMPT_IN_DB, or log to a callback.")
        return None
