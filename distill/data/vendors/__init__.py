"""Holds an adapter for each format of logs. A new one is a file in this folder with a subclass of `base.Vendor`.

The shapes were checked against openai 3.76, anthropic 2.25, google-genai 3.12, botocore 1.45 (for Converse),
ollama 0.6, litellm 1.115, langfuse 5.3 and LLaMA-Factory's source.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import TypeVar

from distill.data.vendors.base import Vendor, merge_words

T = TypeVar("T")


def _find_vendors() -> list[Vendor]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted((adapter() for adapter in Vendor.__subclasses__()), key=lambda vendor: vendor.rank)


VENDORS = _find_vendors()
WORDS = merge_words([vendor.words for vendor in VENDORS])


def ask_vendors(ask: Callable[[Vendor], T | None]) -> T | None:
    """Return the answer of the first vendor that knows the shape in question, or None if none does."""
    for vendor in VENDORS:
        answer = ask(vendor)
        if answer is not None:
            return answer
    return None
