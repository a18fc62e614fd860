"""Defines an adapter, which translates one vendor's shapes into those of OpenAI's chat API."""

from typing import Any

from distill.data.rows import BadRow, pick

Fields = dict[str, Any]

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
HIDDEN_REASONING = "reasoning that the vendor hides"
EARLIER_TURNS = "earlier turns that stayed on the server"
MEDIA = "images and other media"


class Vendor:
    """Translates one element of a log at a time, because gateways mix the vendors' shapes within a row.

    Each method returns None, or nothing, for an element that is not in this vendor's shape.
    """

    envelopes: tuple[str, ...] = ()  # The paths at which a row may hold the request.
    unfinished: tuple[str, ...] = ()  # Its reasons for ending a reply that the model had not ended.

    def request(self, fields: Fields) -> Fields:
        """Return fields to add to a row, such as `messages`, `system`, `tools`, `response` and sampling settings."""
        return {}

    def fault(self, fields: Fields) -> BadRow | None:
        """Return why a row that looks like a conversation is none."""
        return None

    def entry(self, entry: Fields) -> Fields | None:
        """Translate an entry of a conversation to a message, whose content may still be a list of parts."""
        return None

    def part(self, part: Fields) -> Fields | None:
        """Translate a part of a message to the fields that it adds. A tool's result is a message, and has a `role`."""
        return None

    def tools(self, tool: Fields) -> list[Any] | None:
        """Translate an entry of the tool list to functions, each with its `name`, `description` and `parameters`."""
        return None

    def response(self, body: Fields) -> list[Any] | None:
        """Return the entries of a response, the last of which says how it ended."""
        return None


def fields_of(holder: Any, *names: str, **paths: str) -> Fields:
    """Return those of the named fields that `holder` has. A keyword gives another name to the field at its path."""
    found = {name: pick(holder, path) for name, path in ({name: name for name in names} | paths).items()}
    return {name: value for name, value in found.items() if value is not None}


def settings_in(holder: Any) -> Fields:
    """Return the sampling settings, tools and template arguments from an object of a request's parameters."""
    others = ("tools", "functions", "extra_body", "chat_template_kwargs", "reasoning_effort", "enable_thinking")
    return fields_of(holder, *SAMPLING, *others) if holder else {}
