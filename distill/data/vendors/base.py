"""Defines an adapter, which translates one vendor's shapes into the common form: that of OpenAI's chat API."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distill.data.values import BadRow, pick

Fields = dict[str, Any]
Names = tuple[str, ...]

# Fields that only an adapter gives.
IMAGE = "_image"  # In a part: a path, a URL or base64, or an object with one of those in it.
RAW = "_raw"  # In a request: whether its prompt goes to the model without the chat template.
# What a log may refer to without holding it. These go under `MISSING`.
HIDDEN_REASONING = "reasoning that the vendor hides"
EARLIER_TURNS = "earlier turns that stayed on the server"
MEDIA = "images and other media"

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# The fields that requests have across APIs. An object with others may be a prompt that happens to be JSON.
REQUEST_KEYS = {
    *("input", "prompt", "model", "tools", "tool_choice", "parallel_tool_calls", "instructions", "system", "options"),
    *("max_tokens", "max_output_tokens", "stream", "stop", "seed", "n", "store", "metadata", "reasoning", "text"),
    *SAMPLING,
}
UNSET = ("", "none", "null", "false", "0", "0.0", "auto", "text", "text/plain")  # Values that ask for nothing.


@dataclass(frozen=True)
class Words:
    """Lists a vendor's names for things that all logs have. Each is optional, and all vendors' count in every row.

    Write them in lower case. A dict goes from our name to the vendor's.
    """

    # The row.
    envelopes: Names = ()  # Paths at which it may hold the request.
    conversations: Names = ()  # Fields that hold the messages, which `Vendor.request` then gives as `messages`.
    threads: Names = ()  # Words for a conversation, as `thread` is in `thread_id`.
    thread_holders: Names = ()  # Objects, besides envelopes and metadata, that may hold such an id.
    response_ids: Names = ()  # How the id of a single response begins. Such an id names no conversation.
    # The request.
    request_marks: Names = ()  # Fields which show that an envelope's content was sent to a server.
    request_options: Names = ()  # Further fields of a request that has no envelope, besides `REQUEST_KEYS`.
    sampling: dict[str, Names] = field(default_factory=dict)
    settings: Names = ()  # Objects that hold its settings.
    constraints: dict[str, Names] = field(default_factory=dict)  # Paths that shape the reply.
    neutral: dict[str, Names] = field(default_factory=dict)  # A constraint's idle values, if those are not `UNSET`.
    everyday: Names = ()  # Constraints that count only in a request, as a data set may have a column of that name.
    # A message.
    roles: dict[str, Names] = field(default_factory=dict)
    reasoning_blocks: Names = ()  # Fields that hold its reasoning as a list of objects.
    cache_markers: Names = ()  # Blocks that may stand among those of the system text, and hold none.
    image_holders: Names = ()  # Fields that lead from an image part towards the picture.
    prefill_flags: Names = ()  # Flags by which the assistant's message calls itself a prefill.
    prefill_statuses: Names = ()  # Values of `status` that do so in the last item of `input`.
    # The response.
    endings: Names = ()  # Fields that say why a reply ended.
    ending_holders: Names = ()  # Objects that hold those.
    unfinished: Names = ()  # Reasons for ending a reply that the model had not ended.
    response_marks: Names = ()  # Fields which show that the reply's text beside them is part of a whole response.
    stream_starts: Names = ()  # The `type` of a stream's first event.
    # A reply that is stored as JSON text. These tell a logged message from a model's answer in JSON.
    speaker_keys: Names = ()
    speakers: Names = ()
    message_keys: Names = ()  # Fields of which a message has at least one.
    part_keys: Names = ()  # All the fields that a part may have.


class Vendor:
    """Translates one element of a log at a time, because gateways mix the vendors' shapes within a row.

    Each method returns None, or nothing, for an element that is not in this vendor's shape.
    """

    rank = 1000  # Adapters are asked from the lowest rank up. Gateways go first, since they wrap the others' shapes.
    words = Words()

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
        """Translate a part of a message to the fields that it adds: `content`, `reasoning`, `tool_calls` or `IMAGE`.

        A tool's result is a message, and has a `role`. Where no images are read, an image part costs its row, unless
        it has other fields to stand in for the image.
        """
        return None

    def is_content(self, part: Fields) -> bool:
        """Return whether an object in a tool's result is a part, rather than data to be shown as JSON."""
        return False

    def tools(self, tool: Fields) -> list[Any] | None:
        """Translate an entry of the tool list to functions, each with its `name`, `description` and `parameters`."""
        return None

    def defines_tool(self, value: Fields) -> bool:
        """Return whether an object is clearly an entry of a tool list, even if that list has an unusual name."""
        return False

    def response(self, body: Fields) -> list[Any] | None:
        """Return the entries of a response, the last of which says how it ended."""
        return None


def merge_words(all_words: Sequence[Words]) -> Words:
    merged = Words()
    for words in all_words:
        merged = Words(**{name: _join(vars(merged)[name], own) for name, own in vars(words).items()})
    return merged


def _join(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {name: _join(first.get(name, ()), second.get(name, ())) for name in first | second}
    return tuple(dict.fromkeys((*first, *second)))


def pick_fields(holder: Any, *names: str, **paths: str) -> Fields:
    """Return those of the named fields that `holder` has. A keyword gives another name to the field at its path."""
    found = {name: pick(holder, path) for name, path in ({name: name for name in names} | paths).items()}
    return {name: value for name, value in found.items() if value is not None}


def pick_settings(holder: Any) -> Fields:
    """Return the sampling settings, tools and template arguments from an object of a request's parameters."""
    others = ("tools", "functions", "extra_body", "chat_template_kwargs", "reasoning_effort", "enable_thinking")
    return pick_fields(holder, *SAMPLING, *others) if holder else {}


def is_function(value: Any) -> bool:
    """Return whether a value names and describes a function, as OpenAI or the Model Context Protocol do."""
    if not pick(value, "name") or all(pick(value, key) is None for key in ("parameters", "input_schema")):
        return False
    return bool(pick(value, "description")) or pick(value, "parameters.properties") is not None
