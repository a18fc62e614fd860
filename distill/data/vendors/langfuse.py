"""Adapts the observations that Langfuse exports. Their `input` and `output` are in the shapes of the other vendors."""

from distill.data.values import BadRow, pick, unpack
from distill.data.vendors.base import Fields, Vendor, Words, pick_settings


class Langfuse(Vendor):
    rank = 20
    words = Words(thread_holders=("trace",), settings=("model_parameters",))

    def request(self, fields: Fields) -> Fields:
        if fields.get("type") != "GENERATION":
            return {}
        found = pick_settings(pick(fields, "modelParameters"))
        if fields.get("level") == "ERROR":
            found["status"] = "failure"
        entries = unpack(fields.get("input"))
        # Its LangChain handler appends the tools' definitions to the messages.
        if isinstance(entries, list) and (definitions := list(filter(_defines_tool, entries))):
            found["tools"] = [entry["content"] for entry in definitions]
            found["input"] = [entry for entry in entries if entry not in definitions]
        return found

    def fault(self, fields: Fields) -> BadRow | None:
        if fields.get("type", "GENERATION") != "GENERATION" and pick(fields, "traceId") and pick(fields, "startTime"):
            return BadRow("a Langfuse observation that is no generation", "Export only those of type GENERATION.")
        return None


def _defines_tool(entry: object) -> bool:
    is_tool = isinstance(entry, dict) and entry.get("role") == "tool" and isinstance(entry.get("content"), dict)
    return is_tool and bool(pick(entry, "content.function.name") or pick(entry, "content.input_schema"))
