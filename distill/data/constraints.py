"""Finds the fields of a logged request that shape its reply, and that Draftsmith does not apply."""

import functools
from collections.abc import Iterator
from typing import Any

from distill.data.fields import Found
from distill.data.rows import field_name, is_null, listed, pick, spelling, unpacked

# Our name for a field, and its other names among the vendors and engines. A dotted path leads into an object.
_FIELDS = {
    "response_format": (
        *("text.format", "output_format", "output_config.format", "output_config.text_format", "json_schema"),
        *("guided_json", "response_schema", "response_json_schema", "response_mime_type"),
    ),
    "structured_outputs": ("guided_decoding", "structural_tag"),
    "grammar": ("guided_grammar", "ebnf"),
    "regex": ("guided_regex",),
    "guided_choice": (),
    "tool_choice": ("function_call", "tool_config.tool_choice", "tool_config.function_calling_config.mode"),
    "parallel_tool_calls": (),
    "stop": ("stop_sequences", "stop_strings", "stop_token_ids", "stop_regex"),
    "logit_bias": (),
    "allowed_token_ids": (),
    "bad_words": (),
    "logits_processors": ("custom_logit_processor",),
    "min_tokens": ("min_new_tokens",),
    "ignore_eos": (),
    "use_beam_search": (),
    "typical_p": (),
    "top_n_sigma": (),
    "mirostat": (),
    "dry_multiplier": (),
    "xtc_probability": (),
    "dynatemp_range": (),
    "no_repeat_ngram_size": (),
    "thinking_budget": (
        *("thinking.type", "thinking_config.thinking_level", "thinking_config.thinking_budget"),
        *("thinking_token_budget", "reasoning_budget_tokens", "reasoning.max_tokens"),
    ),
    "truncate_prompt_tokens": (),
    "chat_template": (),
    "lora_path": ("lora",),
    "suffix": ("input_suffix",),
}
_HOLDERS = (
    *("generation_config", "config", "inference_config", "additional_model_request_fields", "options"),
    *("model_parameters", "sampling_params", "parameters", "extra_body"),
)
# A data set may well have a column of such a name, so these count only in a request.
_EVERYDAY = {"output_format", "regex", "grammar", "suffix", "lora"}
_UNSET = {"", "none", "null", "false", "0", "0.0", "auto", "text", "text/plain"}
# The values at which a field does nothing, for the fields where those are not `_UNSET`.
_NEUTRAL = {
    "parallel_tool_calls": {"true", "1"},
    "typical_p": {"1", "1.0"},
    "top_n_sigma": {*_UNSET, "-1", "-1.0"},
    "tool_choice": {"auto", "mode_unspecified", "false"},
    "thinking_budget": {"-1", "adaptive"},
}
_FOR_TOOLS = {"tool_choice", "parallel_tool_calls"}


def phrase(name: str) -> str:
    """Return the words under which data.json counts the loss of a request's field."""
    return f"the request's {name}"


def constraints_in(found: Found) -> set[str]:
    """Return our names for the fields of a row that would make a server's reply differ from ours."""
    is_request = found.is_request or "model" in found.all
    names = set(_set_in(found.all, is_request))
    tools = listed(found.ours.get("tools"))
    if not tools:
        return names - _FOR_TOOLS
    is_strict = any(pick(tool, "strict") or pick(tool, "function.strict") for tool in tools)
    return names | {"strict tools"} if is_strict else names


def _set_in(holder: Any, is_request: bool) -> Iterator[str]:
    for key, name, path in _places(tuple(holder), is_request) if isinstance(holder, dict) else ():
        value = unpacked(pick(holder[key], path) if path else holder[key])
        if name is None:
            yield from _set_in(value, is_request=True)
        elif not _is_neutral(name, value):
            yield name


@functools.lru_cache(maxsize=256)
def _places(keys: tuple[str, ...], is_request: bool) -> list[tuple[str, str | None, str]]:
    """List the keys to look at, each with our name and the path below it. An object of settings has no name."""
    places: list[tuple[str, str | None, str]] = []
    for key in keys:
        places += [(key, None, "") for holder in _HOLDERS if spelling(holder) == spelling(key)]
        for name, others in _FIELDS.items():
            for root, _, below in (path.partition(".") for path in (name, *others)):
                if spelling(root) == spelling(key) and (is_request or root not in _EVERYDAY):
                    places.append((key, name, below))
    return places


def _is_neutral(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return all(_is_neutral(name, part) if part != {} else _is_neutral(name, key) for key, part in value.items())
    if isinstance(value, list):
        return all(is_null(part) or part == "" for part in value)
    if is_null(value) or (name == "stop" and value is True):  # llama.cpp's response says so when it has ended.
        return True
    return not str(value).isspace() and field_name(value) in _NEUTRAL.get(name, _UNSET)
