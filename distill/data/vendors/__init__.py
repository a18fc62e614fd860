"""Holds an adapter for each vendor's logs. docs/data.md lists what each was checked against."""

from collections.abc import Callable
from typing import TypeVar

from distill.data.vendors.anthropic import Anthropic
from distill.data.vendors.base import Vendor
from distill.data.vendors.bedrock import Bedrock
from distill.data.vendors.gemini import Gemini
from distill.data.vendors.langfuse import Langfuse
from distill.data.vendors.litellm import LiteLlm
from distill.data.vendors.ollama import Ollama
from distill.data.vendors.openai import OpenAiChat, OpenAiResponses
from distill.data.vendors.sharegpt import LlamaFactory, ShareGpt

T = TypeVar("T")

VENDORS = (
    *(LiteLlm(), Langfuse()),  # Gateways go first, since they wrap the others' shapes.
    *(OpenAiChat(), OpenAiResponses(), Anthropic(), Gemini(), Bedrock(), Ollama(), ShareGpt(), LlamaFactory()),
)


def translated(ask: Callable[[Vendor], T | None]) -> T | None:
    """Return the answer of the first vendor that knows the shape in question, or None if none does."""
    return next((answer for vendor in VENDORS if (answer := ask(vendor)) is not None), None)
